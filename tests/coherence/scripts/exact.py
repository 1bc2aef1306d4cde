"""Among few nodes, the calls that use the kernel's size with no request find the real one."""

import ctypes
import fcntl
import mmap
import os
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from cases import (
    at_most,
    case,
    eventually,
    expect,
    grow,
    libc,
    main,
    map_ahead,
    rw,
    shared_numbers,
    together,
    unread,
)

RECORD = b"." * 100
# Enough that a node in a crowd would stop listening to them.
WRITES = 200
MS_SYNC = 4


@case
def an_idle_writer_has_the_real_size(a: Path, b: Path) -> None:
    writer, idle = rw(a / "f"), rw(b / "f")
    for _ in range(WRITES):
        expect(grow(writer, 1), unread(idle), "the size and FIONREAD")


@case
def writers_that_take_turns_have_the_real_size(a: Path, b: Path) -> None:
    fds = [rw(a / "f"), rw(b / "f")]
    for turn in range(WRITES):
        os.pwrite(fds[turn % 2], RECORD, turn * len(RECORD))
        expect([*map(unread, fds)], [(turn + 1) * len(RECORD)] * 2, "FIONREAD")


@case
def an_append_by_flag_ends_at_its_position(a: Path, b: Path) -> None:
    writer, idle = rw(a / "f"), rw(b / "f")
    size = grow(writer, WRITES)
    size += os.pwritev(idle, [RECORD], -1, os.RWF_APPEND)
    expect(os.lseek(idle, 0, os.SEEK_CUR), size, "after RWF_APPEND")
    size = grow(writer, WRITES)
    fcntl.fcntl(idle, fcntl.F_SETFL, os.O_APPEND)
    size += os.write(idle, RECORD)
    expect(os.lseek(idle, 0, os.SEEK_CUR), size, "after F_SETFL")


@case
def a_copy_within_a_file_may_ask_for_more_than_there_is(a: Path, b: Path) -> None:
    writer, idle = rw(a / "f"), rw(b / "f")
    size = grow(writer, WRITES)
    expect(os.copy_file_range(idle, idle, 10 * size, 0, size), size, "bytes copied")


def write_together(fds: list[int]) -> int:
    """Extends the file from both nodes until neither waits for the other, and returns its size."""
    ends, is_free = shared_numbers(2), shared_numbers(2)

    def write(me: int) -> None:
        while not all(is_free):
            start = max(ends)
            ends[me] = start + len(RECORD)
            os.pwrite(fds[me], RECORD, start)
            is_free[me] |= unread(fds[me]) < 0

    ends[0] = os.fstat(fds[0]).st_size
    together(partial(write, 0), partial(write, 1))
    return max(ends)


@case
def simultaneous_writers_have_the_real_size_after_a_sync_or_a_lock(a: Path, b: Path) -> None:
    calls: dict[str, Callable[[int], object]] = {
        "fsync": os.fsync,
        "fcntl": lambda fd: fcntl.lockf(fd, fcntl.LOCK_SH),
        "flock": lambda fd: fcntl.flock(fd, fcntl.LOCK_SH),
    }
    for name, call in calls.items():
        fds = [rw(a / name), rw(b / name)]
        for _ in range(5):
            size = write_together(fds)
            for fd in fds:
                call(fd)
                expect(unread(fd), size, f"FIONREAD after {name}")


@case
def ranks_that_lock_together_all_have_the_real_size(a: Path, b: Path) -> None:
    def lock(size: int, start: float) -> None:
        time.sleep(max(0, start - time.monotonic()))
        fcntl.lockf(fds[0], fcntl.LOCK_SH)
        expect(unread(fds[0]), size, "FIONREAD")

    fds = [rw(a / "f"), rw(b / "f")]
    for _ in range(30):
        together(*[partial(lock, write_together(fds), time.monotonic() + 0.015)] * 4)


@case
def a_first_store_beside_a_writer_does_not_stall(a: Path, b: Path) -> None:
    """The probe that lowers the size waits for the page, and so for its writeback. The daemon would
    break that circle after a second."""

    def store(fd: int, size: int, shared: memoryview) -> None:
        try:
            eventually(lambda: shared[0] > 0, "the other node's write")
            os.pwrite(fd, RECORD, 0)
            start, began = map_ahead(fd, mmap.PROT_WRITE, mmap.MAP_SHARED), time.monotonic()
            ctypes.memset(start + size - 1, 1, 1)
            libc("msync", ctypes.c_void_p(start), ctypes.c_size_t(size), MS_SYNC)
            stalls[0] += time.monotonic() - began > 0.9
        finally:
            shared[1] = 1

    def write(fd: int, shared: memoryview) -> None:
        while not shared[1]:
            shared[0] += os.pwrite(fd, RECORD, 0)

    stalls = shared_numbers(1)
    for turn in range(80):
        fds, shared = [rw(a / str(turn)), rw(b / str(turn))], shared_numbers(2)
        size = write_together(fds)
        together(partial(store, fds[0], size, shared), partial(write, fds[1], shared))
    at_most(stalls[0], 2, "stalls")


@case
def a_writer_that_pauses_has_the_real_size_while_the_other_goes_on(a: Path, b: Path) -> None:
    writer, other = fds = [rw(a / "f"), rw(b / "f")]
    size = write_together(fds)

    def is_exact() -> bool:
        nonlocal size
        size += os.pwrite(writer, RECORD, size)
        return unread(other) == size

    eventually(is_exact, "FIONREAD")
    for _ in range(WRITES):
        expect(is_exact(), True, "FIONREAD from then on")


if __name__ == "__main__":
    sys.exit(main())
