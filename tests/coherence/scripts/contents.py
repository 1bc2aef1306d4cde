"""The less common ways to read and write, across two mounts."""

import errno
import mmap
import os
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

from cases import (
    KIB,
    MIB,
    SIZES,
    SMALL_AND_LARGE,
    at_least,
    at_most,
    case,
    expect,
    fallocate,
    main,
    refused,
    ro,
    rw,
    shared_numbers,
    together,
)

KEEP_SIZE, PUNCH = 1, 3


@case
def allocating(a: Path, b: Path) -> None:
    for size in SMALL_AND_LARGE:
        writer, reader = rw(a / str(size)), ro(b / str(size))
        os.write(writer, b"start")
        fallocate(writer, 0, 2, size - 2)
        expect(os.pread(reader, 2 * size, 0), b"start" + bytes(size - 5), "after growing")
        fallocate(writer, 0, 0, 10)
        fallocate(writer, KEEP_SIZE, 0, 2 * size)
        expect(os.fstat(reader).st_size, size, "size")
        expect(os.pread(reader, 2 * size, 0), b"start" + bytes(size - 5), "after keeping the size")


@case
def punching_holes(a: Path, b: Path) -> None:
    for size in SMALL_AND_LARGE:
        for keep_open in False, True:
            wanted = bytearray(os.urandom(size))
            writer = rw(a / "f", os.O_TRUNC)
            reader = ro(b / "f") if keep_open else None
            os.write(writer, wanted)
            for start, end in (3, 9), (size // 5 + 1, size * 9 // 10), (size - 7, size + MIB):
                fallocate(writer, PUNCH, start, end - start)
                wanted[start:end] = bytes(len(wanted[start:end]))
                expect((b / "f").read_bytes(), bytes(wanted), f"hole from {start} of {size}")
            os.close(writer)
            if reader is not None:
                os.close(reader)
            if size > MIB:
                at_most((b / "f").stat().st_blocks * 512, size // 2, "space in use")
                at_least((b / "f").stat().st_blocks * 512, size // 4, "space in use")


@case
def seeking_holes_and_data(a: Path, b: Path) -> None:
    islands, size = [(0, 5000), (3 * MIB + 77, 200 * KIB), (40 * MIB, 3 * MIB)], 60 * MIB
    writer = rw(a / "f")
    for start, length in islands:
        os.pwrite(writer, b"x" * length, start)
    os.ftruncate(writer, size)
    # From the writer's own cache, beside the writer, and at rest.
    for mount, close_writer in (a, False), (b, False), (b, True):
        if close_writer:
            os.close(writer)
        fd, at = ro(mount / "f"), 0
        for start, length in islands:
            data = os.lseek(fd, at, os.SEEK_DATA)
            at_most(data, start, "start of data")
            at_least(data, start - MIB, "start of data")
            at = os.lseek(fd, start, os.SEEK_HOLE)
            at_least(at, start + length, "start of a hole")
            at_most(at, start + length + MIB, "start of a hole")
        expect(os.lseek(fd, size - 1, os.SEEK_HOLE), size - 1, "within the last hole")
        for offset, whence in (at, os.SEEK_DATA), (size, os.SEEK_DATA), (size, os.SEEK_HOLE):
            with refused(errno.ENXIO):
                os.lseek(fd, offset, whence)
        os.close(fd)
    (a / "small").write_bytes(b"x" * 100)
    fd = ro(b / "small")
    expect([os.lseek(fd, 5, os.SEEK_DATA), os.lseek(fd, 5, os.SEEK_HOLE)], [5, 100], "small file")


@case
def copying_in_the_kernel(a: Path, b: Path) -> None:
    def copy_range(source: int, target: int, offset: int) -> int:
        return os.copy_file_range(source, target, 4 * MIB, offset)

    def send(source: int, target: int, offset: int) -> int:
        return os.sendfile(target, source, offset, 4 * MIB)

    for copy in copy_range, send:
        for size in SIZES:
            # The same file each time, so that pages left from the last copy would show.
            data = os.urandom(size)
            (a / "from").write_bytes(data)
            source, target, done = ro(b / "from"), rw(b / "to", os.O_TRUNC), 0
            os.write(target, b"head")
            while step := copy(source, target, done):
                done += step
            expect((a / "to").read_bytes(), b"head" + data, f"{copy.__name__} of {size} bytes")
            os.close(source)
            os.close(target)


@case
def direct_io(a: Path, b: Path) -> None:
    writer, reader = rw(a / "f", os.O_DIRECT), os.open(b / "f", os.O_RDONLY | os.O_DIRECT)
    plain = rw(a / "f")
    for size in 4 * KIB, 64 * KIB, 3 * MIB:
        aligned, data = mmap.mmap(-1, size), os.urandom(size)
        aligned.write(data)
        expect(os.pwrite(writer, aligned, 4 * KIB), size, "bytes written")
        expect(os.pread(plain, size, 4 * KIB), data, "a plain read after a direct write")
        os.pwrite(plain, b"plain", 4 * KIB)
        for fd in writer, reader:
            back = mmap.mmap(-1, size + 4 * KIB)
            expect(os.preadv(fd, [back], 4 * KIB), size, "bytes read")
            expect(back[:size], b"plain" + data[5:], "a direct read after a plain write")


@case
def synchronous_and_vectored(a: Path, b: Path) -> None:
    for flag in os.O_SYNC, os.O_DSYNC:
        fd, parts = rw(a / "f", flag | os.O_TRUNC), [os.urandom(size) for size in SIZES[:6]]
        os.writev(fd, parts)
        expect((b / "f").read_bytes(), b"".join(parts), "content")


@case
def past_four_tebibytes(a: Path, b: Path) -> None:
    marks = [(1 << 32) - 3, (4 << 40) - 3, (5 << 40) + 12345]
    fd = rw(a / "f")
    for mark in marks:
        os.pwrite(fd, b"%020d" % mark, mark)
    os.close(fd)
    expect((b / "f").stat().st_size, marks[-1] + 20, "size")
    at_most((b / "f").stat().st_blocks * 512, 16 * MIB, "space in use")
    fd = rw(b / "f")
    for mark in marks:
        expect(os.pread(fd, 24, mark - 4), b"\0\0\0\0%020d" % mark, f"bytes at {mark}")
    at_least(os.lseek(fd, 1 << 40, os.SEEK_DATA), marks[1] - MIB, "the data after a long hole")
    os.ftruncate(fd, 4 << 40)
    os.ftruncate(fd, 6 << 40)
    expect(os.pread(ro(a / "f"), 6, marks[1]), b"000\0\0\0", "after cutting and growing")


STEP = 900 * KIB + 11


def follow_writers(a: Path, b: Path, follow: Callable[[int, int], int]) -> None:
    """`follow` takes a descriptor and how far it has come, and says how far it is then.

    Each write spans many stripes where they are 64 KiB, and the pieces land in any order.
    """

    def grow(path: Path, flags: int) -> None:
        fd = rw(path, flags)
        for _ in range(25):
            os.write(fd, b"x" * STEP)

    def trail(path: Path, total: int) -> None:
        fd, seen = ro(path), 0
        while seen < total:
            seen = follow(fd, seen)

    for name, writers in ("plain", [(a, 0)]), ("append", [(a, os.O_APPEND), (b, os.O_APPEND)]):
        (a / name).touch()
        together(
            *(partial(trail, mount / name, 25 * STEP * len(writers)) for mount in (a, b)),
            *(partial(grow, mount / name, flags) for mount, flags in writers),
        )


@case
def follower_sees_no_zeros(a: Path, b: Path) -> None:
    def read_on(fd: int, seen: int) -> int:
        data = os.read(fd, MIB)
        expect(data.count(0), 0, f"zeros after byte {seen}")
        return seen + len(data)

    follow_writers(a, b, read_on)


@case
def size_promises_its_bytes(a: Path, b: Path) -> None:
    def read_the_end(fd: int, _: int) -> int:
        size = os.fstat(fd).st_size
        length = min(size, STEP)
        expect(os.pread(fd, length, size - length), b"x" * length, f"the end at {size}")
        return size

    follow_writers(a, b, read_the_end)


@case
def appends_are_whole_and_in_order(a: Path, b: Path) -> None:
    """Four writers take the file over the small-file limit, some opening it for each line."""

    def log(mount: Path, me: int) -> None:
        fd = rw(mount / "log", os.O_APPEND)
        for n in range(150):
            os.write(fd, b"%d %d %s\n" % (me, n, b"." * 700))
            if me >= 2:
                os.close(fd)
                fd = rw(mount / "log", os.O_APPEND)

    together(*(partial(log, (a, b)[me % 2], me) for me in range(4)))
    lines = [line.split() for line in (b / "log").read_bytes().splitlines()]
    for me in range(4):
        wanted = [[b"%d" % me, b"%d" % n, b"." * 700] for n in range(150)]
        expect([line for line in lines if line[0] == b"%d" % me], wanted, f"lines of writer {me}")
    expect(len(lines), 600, "lines")


@case
def growing_by_truncate_loses_no_write(a: Path, b: Path) -> None:
    """What MPI ranks do: all set the same size while the quicker ones already write."""

    def rank(mount: Path, me: int) -> None:
        for turn in range(30):
            fd = rw(mount / str(turn))
            os.ftruncate(fd, 4 * 50_000)
            os.pwrite(fd, bytes([me + 1]) * 50_000, me * 50_000)
            os.close(fd)

    together(*(partial(rank, (a, b)[me % 2], me) for me in range(4)))
    wanted = b"".join(bytes([me + 1]) * 50_000 for me in range(4))
    for turn in range(30):
        expect((a / str(turn)).read_bytes(), wanted, f"file {turn}")


@case
def busy_readers_do_not_starve_a_writer(a: Path, b: Path) -> None:
    def read() -> None:
        while (floor := latest[0]) < 100:
            at_least(int((b / "f").read_bytes()), floor, "the version read")

    def write() -> None:
        for turn in range(1, 101):
            fd = rw(a / "f")
            os.pwrite(fd, b"%8d" % turn, 0)
            latest[0] = turn
            os.close(fd)

    latest = shared_numbers(1)
    (a / "f").write_bytes(b"%8d" % 0)
    together(read, read, write)


if __name__ == "__main__":
    sys.exit(main())
