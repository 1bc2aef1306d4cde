"""Two mounts behave like one local filesystem. A local directory given twice passes."""

import errno
import fcntl
import mmap
import os
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

from cases import MIB, SIZES, case, expect, main, refused, rw, together


@case
def overwrite_while_open(a: Path, b: Path) -> None:
    for size in SIZES:
        (a / str(size)).write_bytes(bytes(size))
        reader = os.open(b / str(size), os.O_RDONLY)
        expect(os.pread(reader, size, 0), bytes(size), f"first read of {size} bytes")
        writer = rw(a / str(size))
        for turn in range(1, 9):
            data = bytes([turn]) * size
            os.pwrite(writer, data, 0)
            expect(os.pread(reader, size, 0), data, f"{size} bytes, turn {turn}")


@case
def size_while_open(a: Path, b: Path) -> None:
    writer, reader, total = rw(a / "f"), os.open(b / "f", os.O_RDONLY), 0
    for size in SIZES:
        total += os.write(writer, b"x" * size)
        expect((b / "f").stat().st_size, total, "stat")
        expect(os.lseek(reader, 0, os.SEEK_END), total, "seek to the end")


@case
def size_seen_without_opening(a: Path, b: Path) -> None:
    writer, total = rw(a / "f"), 0
    for size in SIZES:
        total += os.write(writer, b"x" * size)
        expect((b / "f").stat().st_size, total, "stat")


@case
def truncate_and_holes(a: Path, b: Path) -> None:
    first, second = rw(a / "f"), rw(b / "f")
    for size in SIZES:
        os.pwrite(first, b"x" * (size + 100), 0)
        os.ftruncate(second, size)
        os.pwrite(second, b"y", size + 3 * MIB)
        expect(os.pread(first, 16 * MIB, 0), b"x" * size + bytes(3 * MIB) + b"y", f"cut at {size}")
        os.ftruncate(first, 0)
        expect(os.pread(second, 10, 0), b"", "read of an emptied file")


@case
def names(a: Path, b: Path) -> None:
    for turn in range(100):
        here, there = (a, b) if turn % 2 else (b, a)
        expect((there / "f").exists(), False, "before create")
        (here / "f").write_text(str(turn))
        expect((there / "f").read_text(), str(turn), "after create")
        (here / "f").chmod(0o600)
        expect((there / "f").stat().st_mode & 0o777, 0o600, "after chmod")
        (here / "f").rename(here / "g")
        expect((there / "f").exists(), False, "old name")
        expect(os.listdir(there), ["g"], "listing")
        (here / "g").unlink()
        expect((there / "g").exists(), False, "after unlink")


@case
def one_exclusive_create_wins(a: Path, b: Path) -> None:
    def race(mount: Path, me: str) -> None:
        for n in range(500):
            try:
                os.close(rw(mount / "race" / str(n), os.O_EXCL))
                (mount / "won" / f"{n}.{me}").touch()
            except FileExistsError:
                pass

    (a / "race").mkdir()
    (a / "won").mkdir()
    together(lambda: race(a, "a"), lambda: race(b, "b"))
    winners = sorted(int(name.split(".")[0]) for name in os.listdir(b / "won"))
    expect(winners, list(range(500)), "one winner for each name")


@case
def busy_shared_directory(a: Path, b: Path) -> None:
    def churn(mount: Path, me: int) -> None:
        for n in range(400):
            (mount / f"{me}.tmp").write_text("x")
            (mount / f"{me}.tmp").rename(mount / f"{me}.{n}")
            (mount / f"{(me + 1) % 4}.{n}").exists()
            if n % 2:
                (mount / f"{me}.{n}").unlink()

    together(lambda: churn(a, 0), lambda: churn(b, 1), lambda: churn(a, 2), lambda: churn(b, 3))
    wanted = sorted(f"{me}.{n}" for me in range(4) for n in range(0, 400, 2))
    for mount in a, b:
        expect(sorted(os.listdir(mount)), wanted, "listing")


@case
def delete_while_listing(a: Path, b: Path) -> None:
    (a / "d").mkdir()
    for n in range(5000):
        (a / "d" / f"file-{n}").touch()
    for entry in os.scandir(b / "d"):
        os.unlink(entry.path)
    (a / "d").rmdir()


@case
def replace_is_atomic(a: Path, b: Path) -> None:
    def publish() -> None:
        for turn in range(300):
            (a / "tmp").write_bytes(bytes([turn % 256]) * 100_000)
            (a / "tmp").rename(a / "latest")
        (a / "done").touch()

    def load() -> None:
        while not (b / "done").exists():
            data = (b / "latest").read_bytes()
            expect((len(data), len(set(data))), (100_000, 1), "a whole version")

    (a / "latest").write_bytes(bytes(100_000))
    together(publish, load)


@case
def unlinked_while_open(a: Path, b: Path) -> None:
    for size in SIZES:
        data = os.urandom(size)
        (a / "f").write_bytes(data)
        reader = os.open(b / "f", os.O_RDONLY)
        (a / "f").unlink()
        expect(os.fstat(reader).st_nlink, 0, "link count")
        expect(os.pread(reader, size, 0), data, f"{size} bytes")


@case
def append_from_both(a: Path, b: Path) -> None:
    def lines(me: str) -> list[bytes]:
        return [f"{me} {n} {'.' * (n % 200)}\n".encode() for n in range(1000)]

    def log(mount: Path, me: str) -> None:
        fd = rw(mount / "log", os.O_APPEND)
        for line in lines(me):
            os.write(fd, line)
        os.close(fd)

    together(lambda: log(a, "a"), lambda: log(b, "b"))
    found = (a / "log").read_bytes().splitlines(keepends=True)
    expect(len(found), 2000, "lines")
    expect(sorted(found), sorted(lines("a") + lines("b")), "content")


@case
def interleaved_records(a: Path, b: Path) -> None:
    def write(mount: Path, me: int, size: int) -> None:
        fd = rw(mount / str(size))
        for n in range(me, 1000, 2):
            os.pwrite(fd, bytes([n % 251 + 1]) * size, n * size)
        os.close(fd)

    for size in 1, 47008:
        together(partial(write, a, 0, size), partial(write, b, 1, size))
        wanted = b"".join(bytes([n % 251 + 1]) * size for n in range(1000))
        for mount in a, b:
            expect((mount / str(size)).read_bytes(), wanted, f"{size}-byte records")


@case
def follow_growing_file(a: Path, b: Path) -> None:
    total = 400 * 47008

    def grow() -> None:
        fd = rw(a / "f")
        for _ in range(400):
            os.write(fd, b"x" * 47008)
        os.close(fd)

    def follow() -> None:
        fd, seen = os.open(b / "f", os.O_RDONLY), 0
        while seen < total:
            data = os.read(fd, MIB)
            expect(data.count(0), 0, f"zeros after byte {seen}")
            seen += len(data)

    (a / "f").touch()
    together(grow, follow)


@case
def counter_under_fcntl_lock(a: Path, b: Path) -> None:
    def count(mount: Path) -> None:
        fd = rw(mount / "n")
        for _ in range(500):
            fcntl.lockf(fd, fcntl.LOCK_EX, 8)
            value = int.from_bytes(os.pread(fd, 8, 0), "little")
            os.pwrite(fd, (value + 1).to_bytes(8, "little"), 0)
            fcntl.lockf(fd, fcntl.LOCK_UN, 8)

    together(lambda: count(a), lambda: count(b))
    expect(int.from_bytes((a / "n").read_bytes(), "little"), 1000, "counter")


@case
def flock_excludes(a: Path, b: Path) -> None:
    holder, waiter = rw(a / "l"), rw(b / "l")
    fcntl.flock(holder, fcntl.LOCK_EX)
    with refused(errno.EAGAIN):
        fcntl.flock(waiter, fcntl.LOCK_SH | fcntl.LOCK_NB)
    os.close(holder)
    fcntl.flock(waiter, fcntl.LOCK_EX)


@case
def explicit_mtime_stays(a: Path, b: Path) -> None:
    stamp = 1_000_000_000_123_456_789
    for size in SIZES:
        fd = rw(a / str(size))
        os.write(fd, b"x" * size)
        os.utime(fd, ns=(stamp, stamp))
        os.close(fd)
        (b / str(size)).read_bytes()
        for mount in a, b:
            expect((mount / str(size)).stat().st_mtime_ns, stamp, f"mtime, {size} bytes")


@case
def map_and_execute(a: Path, b: Path) -> None:
    with open(a / "m", "w+b") as file:
        file.truncate(3 * MIB)
        with mmap.mmap(file.fileno(), 0) as view:
            view[2 * MIB : 2 * MIB + 5] = b"hello"
    with open(b / "m", "rb") as same, mmap.mmap(same.fileno(), 0, prot=mmap.PROT_READ) as view:
        expect(view[2 * MIB : 2 * MIB + 5], b"hello", "mapped bytes")
    shutil.copy("/bin/true", a / "program")
    subprocess.run([b / "program"], check=True)


if __name__ == "__main__":
    sys.exit(main())
