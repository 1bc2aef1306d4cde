"""The cached last pages of a growing file, which the kernel clears past its own size."""

import ctypes
import itertools
import mmap
import os
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from cases import MIB, Child, case, expect, main, map_ahead, ro, rw, shared_numbers, together

TURNS = int(os.environ.get("PLAIT_TEST_SIZE_TURNS", "600"))
PAGE = mmap.PAGESIZE
Job = Callable[[Path, memoryview], None]


def rounds() -> Iterator[int]:
    """Counts for some seconds. What a round costs differs tenfold between the mount options."""
    end = time.monotonic() + TURNS / 100
    return itertools.takewhile(lambda n: n == 0 or time.monotonic() < end, itertools.count())


def map_to_store(fd: int) -> int:
    return map_ahead(fd, mmap.PROT_WRITE, mmap.MAP_SHARED)


def beside_small_writes(a: Path, b: Path, *steps: Callable[[int, int, int], object]) -> None:
    """Repeats each step in a process of its own, on the writer's node. A step is given a
    descriptor, the address of a mapping, and the end of the writes that have returned."""
    shared = shared_numbers(2)
    shared[0] = (a / "f").write_bytes(b"x" * 100)

    def write() -> None:
        fd = rw(a / "f")
        # The races need a writer that others overtake.
        os.nice(5)
        for _ in rounds():
            shared[0] += os.pwrite(fd, b"x" * 100, shared[0])
        shared[1] = 1

    def repeat(step: Callable[[int, int, int], object]) -> None:
        fd = rw(a / "f")
        start = map_to_store(fd)
        while not shared[1]:
            step(fd, start, shared[0])

    together(write, *(partial(repeat, step) for step in steps))
    expect((a / "f").read_bytes().count(0), 0, "zeros cached")
    expect((b / "f").read_bytes().count(0), 0, "zeros stored")


def store_last(_: int, start: int, end: int) -> None:
    ctypes.memmove(start + end - 1, b"x", 1)


def stat(fd: int, _: int, end: int) -> None:
    expect(os.fstat(fd).st_size >= end, True, "the size counts each write")


@case
def a_stat_beside_small_writes_clears_nothing(a: Path, b: Path) -> None:
    """A reply may reach the kernel before the writer has run again, and set the size for it."""
    beside_small_writes(a, b, *[store_last] * 2, *[stat] * 4)


@case
def a_page_that_is_filled_during_a_write_gets_that_write(a: Path, b: Path) -> None:
    """A cached write leaves its page unlocked while its request is on its way."""

    def read(fd: int, _: int, end: int) -> None:
        expect(os.pread(fd, 100, end - 100), b"x" * 100, "the last write")

    beside_small_writes(a, b, stat, read, read)
    beside_small_writes(a, b, stat, read, store_last)


@case
def a_store_to_a_record_that_stat_shows_is_kept(a: Path, b: Path) -> None:
    """The record's write may not have returned yet. If the kernel's size lags, the store faults."""
    length, records = 3000, 100

    def append(path: Path) -> None:
        fd = os.open(path, os.O_WRONLY | os.O_APPEND)
        for _ in range(records):
            os.write(fd, b"x" * length)

    def mark(path: Path, marked: memoryview) -> None:
        fd = rw(path)
        start = map_to_store(fd)
        while not marked[-1]:
            if (last := os.fstat(fd).st_size // length - 1) >= 0 and not marked[last]:
                ctypes.memmove(start + last * length, b"A", 1)
                marked[last] = 1

    for n in rounds():
        # A second node makes the mapping and the local writer wait for the same lease.
        paths = [a / str(n), b / str(n)][: 1 + (n % 4 > 0)]
        paths[0].touch()
        marked = shared_numbers(records * len(paths))
        together(partial(mark, paths[0], marked), *(partial(append, path) for path in paths))
        wanted = b"".join((b"A" if it else b"x") + b"x" * (length - 1) for it in marked)
        expect((b / str(n)).read_bytes(), wanted, "the records")


@case
def zeros_stored_beside_truncates_on_one_node_are_kept(a: Path, b: Path) -> None:
    """The truncate waits for the page that is being filled, and clears only what it has added."""
    length, records = 24, 170

    def grow(path: Path, written: memoryview) -> None:
        fd = os.open(path, os.O_WRONLY)
        for n in range(records):
            os.ftruncate(fd, (n + 1) * length)
            os.pwrite(fd, b"x" * length, n * length)
            written[0] = n + 1

    def mark(path: Path, written: memoryview, marked: memoryview) -> None:
        start = map_to_store(rw(path))
        while not marked[-1]:
            if count := written[0]:
                ctypes.memset(start + (count - 1) * length, 0, 1)
                marked[count - 1] = 1
            time.sleep(2e-5)

    for name in map(str, rounds()):
        (a / name).touch()
        written, marked = shared_numbers(1), shared_numbers(records)
        together(partial(grow, a / name, written), partial(mark, a / name, written, marked))
        wanted = b"".join((b"\0" if it else b"x") + b"x" * (length - 1) for it in marked)
        expect((b / name).read_bytes(), wanted, "the records")


def keep_extending(path: Path, shared: memoryview) -> None:
    """Counts the bytes in `shared[0]`, until `shared[1]` is set."""
    fd = rw(path)
    while not shared[1]:
        shared[0] += os.write(fd, b"x" * (10 if shared[0] % 3 else 1000))


def store_into_growing_files(a: Path, b: Path, files: int, *others: Job) -> None:
    """Each file begins on a node that has stopped listening, and lets it try to stop again."""

    def store(path: Path, shared: memoryview) -> None:
        try:
            fd = rw(path)
            start = map_to_store(fd)
            for turn in range(TURNS // 60):
                enough = shared[0] + 16_000 + 1500 * turn
                while shared[0] < enough:
                    os.pread(fd, 1, 0)
                last = shared[0] - 1
                ctypes.memmove(start + last, b"x", 1)
                expect(ctypes.string_at(start + last, shared[0] - last).count(0), 0, "zeros seen")
        finally:
            shared[1] = 1

    jobs = [(keep_extending, a), (store, b), *((job, b) for job in others)]
    for name in map(str, range(files)):
        shared = shared_numbers(2)
        together(*(partial(job, mount / name, shared) for job, mount in jobs))
        expect((a / name).read_bytes().count(0), 0, "zeros stored")


@case
def stores_into_a_growing_file_leave_no_zeros(a: Path, b: Path) -> None:
    store_into_growing_files(a, b, 12)


@case
def stores_into_a_growing_file_beside_chmods_leave_no_zeros(a: Path, b: Path) -> None:
    """The replies to `fchmod` set the kernel's size too."""

    def change(path: Path, shared: memoryview) -> None:
        fd = rw(path)
        while not shared[1]:
            os.fchmod(fd, 0o644)

    store_into_growing_files(a, b, 4, change)


def first_store_beside(a: Path, b: Path, step: Callable[[Path, int], object]) -> None:
    """Each round stores once to a new file that the other node keeps extending."""

    def store(path: Path, shared: memoryview) -> None:
        try:
            fd = rw(path)
            start = map_to_store(fd)
            while shared[0] < 2000:
                os.pread(fd, 1, 0)
            store_last(fd, start, shared[0])
        finally:
            shared[1] = 1

    def repeat(path: Path, shared: memoryview) -> None:
        fd = rw(path)
        while not shared[1]:
            step(path, fd)

    for name in map(str, rounds()):
        shared, jobs = shared_numbers(2), [(keep_extending, a), (store, b), (repeat, b)]
        together(*(partial(job, mount / name, shared) for job, mount in jobs))
        expect((a / name).read_bytes().count(0), 0, "zeros stored")


@case
def a_first_store_beside_a_chmod_leaves_no_zeros(a: Path, b: Path) -> None:
    """That reply sets the kernel's size, and was made when the file had no page yet."""
    first_store_beside(a, b, lambda _, fd: os.fchmod(fd, 0o644))


@case
def a_write_past_the_end_clears_nothing_that_another_node_has_put_there(a: Path, b: Path) -> None:
    """In each round one node skips half of a page, which the other fills at the same time."""
    pages, shared = TURNS // 2, shared_numbers(2)

    def in_step(me: int, step: Callable[[int], object]) -> None:
        for turn in range(pages):
            step(turn * PAGE)
            shared[me] = turn + 1
            while shared[1 - me] <= turn:
                os.sched_yield()

    def fill() -> None:
        fd = rw(a / "f")
        in_step(0, lambda at: os.pwrite(fd, b"x" * 2000, at + 100))

    def skip() -> None:
        fd = rw(b / "f")
        in_step(1, lambda at: os.pwrite(fd, b"x" * (PAGE - 2000), at + 2100))

    def store() -> None:
        start = map_to_store(rw(b / "f"))
        while (turn := min(shared[0], shared[1])) < pages:
            ctypes.memmove(start + turn * PAGE, b"x", 1)

    (a / "f").write_bytes(b"x" * 100)
    together(fill, skip, store)
    expect((a / "f").read_bytes().count(0), 0, "zeros stored")


@case
def stores_beside_long_writes_on_one_node_leave_no_zeros(a: Path, b: Path) -> None:
    """The kernel counts a write only when its call ends, and a close writes pages back."""
    shared, length = shared_numbers(2), 2 * MIB + 1000

    def write() -> None:
        fd = rw(a / "f")
        for _ in range(TURNS // 10):
            shared[0] += os.write(fd, b"x" * length)
        shared[1] = 1

    def store() -> None:
        fd = rw(a / "f")
        start = map_to_store(fd)
        while not shared[1]:
            if end := shared[0]:
                ctypes.memmove(start + end - 1, b"x", 1)
                os.close(os.dup(fd))

    # A page must be filled between two pieces of one write, which few rounds bring about.
    for _ in range(TURNS // 30):
        shared[0] = shared[1] = 0
        together(write, store, store)
        expect((a / "f").read_bytes().count(0), 0, "zeros cached")
        expect((b / "f").read_bytes().count(0), 0, "zeros stored")
        (a / "f").unlink()


@case
def zeros_stored_after_a_write_from_a_mapping_are_kept(a: Path, b: Path) -> None:
    """The write fills its source while it has the inode's lock, but clears nothing."""
    for name, truncates in {"here": a, "there": b, "never": None}.items():
        fd, remote = rw(a / name), rw(b / name)
        if truncates:
            os.truncate(truncates / name, MIB)
        os.pwrite(remote, b"x" * MIB, 0)
        with mmap.mmap(fd, MIB) as mapping, memoryview(mapping) as view:
            os.pwrite(fd, view[:PAGE], MIB // 2)
            view[:PAGE] = bytes(PAGE)
            mapping.flush()
        expect(os.pread(remote, PAGE, 0), bytes(PAGE), f"truncated {name}")


@case
def a_read_into_the_mapping_of_a_stretched_file_is_kept(a: Path, b: Path) -> None:
    """The last page is filled while the kernel may not yet have counted the write."""
    (a / "source").write_bytes(b"x" * PAGE)
    source = ro(a / "source")
    for turn in range(TURNS // 4):
        fd = rw(a / str(turn))
        if turn % 2:
            os.pwrite(fd, b".", PAGE - 1)
        else:
            Child(os.pwrite, fd, b".", PAGE - 1).result()
        with mmap.mmap(fd, PAGE) as mapping:
            os.preadv(source, [mapping], 0)
            mapping.flush()
        os.close(fd)
        expect((b / str(turn)).read_bytes(), b"x" * PAGE, f"turn {turn}")


@case
def an_extension_reveals_no_store_past_the_end(a: Path, b: Path) -> None:
    ways: dict[str, Callable[[int], None]] = {
        "truncate": lambda fd: os.ftruncate(fd, 2 * PAGE),
        "fallocate": lambda fd: os.posix_fallocate(fd, 0, 2 * PAGE),
    }
    for way, extend in ways.items():
        fd = rw(a / way)
        os.write(fd, b"x" * 100)
        start = map_to_store(fd)
        ctypes.memmove(start + 200, b"!", 1)
        extend(fd)
        expect(ctypes.string_at(start + 200, 1), b"\0", f"the mapping after {way}")
        expect((b / way).read_bytes()[100:], bytes(2 * PAGE - 100), f"the new part after {way}")


@case
def a_fallocate_hides_nothing_that_another_node_has_put_there(a: Path, b: Path) -> None:
    records, shared = TURNS // 2, shared_numbers(2)

    def write() -> None:
        fd = rw(a / "f")
        for turn in range(records):
            while shared[1] < turn:
                os.sched_yield()
            shared[0] += os.pwrite(fd, b"x" * 1000, turn * 1000)

    def allocate() -> None:
        fd = rw(b / "f")
        for turn in range(records):
            os.posix_fallocate(fd, turn * 1000, 1000)
            shared[1] = turn + 1

    def look() -> None:
        start = map_to_store(rw(b / "f"))
        while (end := shared[0]) < records * 1000:
            expect(ctypes.string_at(start, end)[-1000:].count(0), 0, "zeros seen")

    together(write, allocate, look)
    expect((a / "f").read_bytes().count(0), 0, "zeros stored")


if __name__ == "__main__":
    sys.exit(main())
