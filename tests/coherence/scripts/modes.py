"""A change of mode reaches a node whose kernel keeps dropping the replies that tell of it."""

import mmap
import os
import sys
from collections.abc import Callable
from pathlib import Path

from cases import case, eventually, expect, main, rw, shared_numbers, together

TURNS = int(os.environ.get("PLAIT_TEST_SIZE_TURNS", "600")) // 2


def check_beside(a: Path, b: Path, paths: list[Path], work: Callable[[], object]) -> None:
    (a / "f").write_bytes(bytes(mmap.PAGESIZE))
    has_begun, is_done = shared_numbers(1), shared_numbers(1)

    def keep_working() -> None:
        while not is_done[0]:
            work()
            has_begun[0] = 1

    def check() -> None:
        try:
            eventually(lambda: has_begun[0] == 1, "the first call")
            for turn in range(TURNS):
                mode, path = (0o755, 0o644)[turn % 2], paths[turn // 2 % len(paths)]
                (b / "f").chmod(mode)
                expect(os.access(path, os.X_OK), mode == 0o755, f"turn {turn}")
        finally:
            is_done[0] = 1

    together(keep_working, check)


def check_while_open(a: Path, b: Path, worker: Path, work: Callable[[int], object]) -> None:
    # A descriptor for appending keeps the first node listening to changes of size.
    paths = [Path(f"/proc/self/fd/{rw(a / 'f', os.O_APPEND)}"), a / "f"]
    fd = rw(worker / "f")
    check_beside(a, b, paths, lambda: work(fd))


def write_and_cut(fd: int) -> None:
    os.pwrite(fd, b"xx", 0)
    os.ftruncate(fd, 0)


@case
def beside_appends(a: Path, b: Path) -> None:
    check_while_open(a, b, a, lambda fd: os.write(fd, b"x" * 100))


@case
def beside_overwrites(a: Path, b: Path) -> None:
    check_while_open(a, b, a, lambda fd: os.pwrite(fd, b"x", 0))


@case
def beside_reads(a: Path, b: Path) -> None:
    check_while_open(a, b, a, lambda fd: (os.pread(fd, 1, 0), os.fstat(fd)))


@case
def beside_stores(a: Path, b: Path) -> None:
    def store(fd: int) -> None:
        with mmap.mmap(fd, mmap.PAGESIZE) as mapped:
            mapped[0] ^= 1
            mapped.flush()

    check_while_open(a, b, a, store)


@case
def beside_truncates(a: Path, b: Path) -> None:
    check_while_open(a, b, a, write_and_cut)


@case
def beside_remote_appends(a: Path, b: Path) -> None:
    check_while_open(a, b, b, lambda fd: os.write(fd, b"x" * 100))


@case
def beside_remote_truncates(a: Path, b: Path) -> None:
    check_while_open(a, b, b, write_and_cut)


@case
def beside_changes_to_a_closed_file(a: Path, b: Path) -> None:
    check_beside(a, b, [a / "f"], lambda: os.setxattr(a / "f", "user.key", b"value"))


if __name__ == "__main__":
    sys.exit(main())
