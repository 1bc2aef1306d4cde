"""Makes one call for each line of input, and answers each with a line: "ok", data or an errno.

usage: user.py DIR

A line is a verb, a file's name and the verb's arguments. A file stays open until it is closed.
"""

import errno
import fcntl
import mmap
import os
import sys


class User:
    def __init__(self) -> None:
        self.files: dict[str, int] = {}
        self.maps: dict[str, mmap.mmap] = {}

    def call(self, verb: str, name: str, *arguments: str) -> str:
        match verb, arguments:
            case "open", flags:
                extra = sum(getattr(os, flag) for flag in flags)
                self.files[name] = os.open(name, os.O_RDWR | os.O_CREAT | extra, 0o644)
            case "write", (letter, length):
                data = letter.encode() * int(length)
                assert os.pwrite(self.files[name], data, 0) == len(data)
            case "read", ():
                return runs(self.files[name])
            case "map", ():
                self.maps[name] = mmap.mmap(self.files[name], 0)
                self.maps[name].madvise(mmap.MADV_RANDOM)
            case "load", (offset,):
                return chr(self.maps[name][int(offset)])
            case "store", (offset, letter):
                self.maps[name][int(offset)] = ord(letter)
            case "fsync", ():
                os.fsync(self.files[name])
            case "close", ():
                os.close(self.files.pop(name))
            case "unlink", ():
                os.unlink(name)
            case "mkdir", ():
                os.mkdir(name)
            case "rename", (new_name,):
                os.rename(name, new_name)
            case "list", ():
                return " ".join(sorted(os.listdir(name)))
            case "lockf" | "flock", flags:
                extra = sum(getattr(fcntl, flag) for flag in flags)
                getattr(fcntl, verb)(self.files[name], fcntl.LOCK_EX | extra)
            case _:
                raise ValueError(f"no call {verb} {arguments}")
        return "ok"


def runs(file: int) -> str:
    """The content, like "a*100 b*28"."""
    data = b""
    found: list[str] = []
    while part := os.pread(file, 1 << 25, len(data)):
        data += part
    while data and len(found) < 20:
        rest = data.lstrip(data[:1])
        found.append(f"{repr(data[:1])[2:-1]}*{len(data) - len(rest)}")
        data = rest
    return " ".join(found)


def main() -> None:
    os.chdir(sys.argv[1])
    user = User()
    for line in sys.stdin:
        try:
            answer = user.call(*line.split())
        except OSError as error:
            answer = errno.errorcode[error.errno or 0]
        print(answer, flush=True)


if __name__ == "__main__":
    main()
