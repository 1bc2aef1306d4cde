"""Holds one descriptor for descriptor.rs: descriptor.py PATH FLAGS.

A request is a line `VERB OFFSET LENGTH`, and for a write its bytes. An answer is a line with a
count or a negated errno, and for a read its bytes. The first answer is that of the open.
"""

import mmap
import os
import sys

requests, answers = sys.stdin.buffer, sys.stdout.buffer


def answer(number: int, data: bytes = b"") -> None:
    answers.write(b"%d\n%b" % (number, data))
    answers.flush()


def perform(fd: int, verb: bytes, offset: int, length: int) -> tuple[int, bytes]:
    match verb:
        case b"read":
            data = os.pread(fd, length, offset)
            return len(data), data
        case b"write":
            # A mapping, because O_DIRECT wants whole pages.
            with mmap.mmap(-1, length) as aligned:
                aligned.write(requests.read(length))
                return os.pwrite(fd, aligned, offset), b""
        case b"store":
            data = requests.read(length)
            with mmap.mmap(fd, length, offset=offset) as mapping:
                mapping[:] = data
            return length, b""
        case b"allocate":
            os.posix_fallocate(fd, offset, length)
        case b"truncate":
            os.ftruncate(fd, offset)
        case b"fsync":
            os.fsync(fd)
        case b"close":
            os.close(fd)
        case _:
            raise ValueError(verb)
    return 0, b""


def main() -> None:
    try:
        fd = os.open(sys.argv[1], int(sys.argv[2]), 0o644)
    except OSError as error:
        return answer(-(error.errno or 0))
    answer(0)
    for line in requests:
        verb, offset, length = line.split()
        try:
            answer(*perform(fd, verb, int(offset), int(length)))
        except OSError as error:
            answer(-(error.errno or 0))


main()
