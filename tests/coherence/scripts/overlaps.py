"""Random calls that change a file at the same time on both nodes. Whatever order they took, both
kernels must agree with the servers once they have returned."""

import mmap
import os
import random
import statistics
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from asynchronous import Aio
from cases import KIB, Child, at_most, case, eventually, expect, fallocate, main, ro, rw, unread

TURNS = int(os.environ.get("PLAIT_TEST_OVERLAP_TURNS", "300"))
PAGE = mmap.PAGESIZE
# Past the size at which a file moves to the object servers.
SPAN = 96 * KIB
# It takes an offset.
Call = Callable[[int], None]


class Node:
    """One node's descriptors of the file, and the calls that it can make at an offset."""

    def __init__(self, path: Path) -> None:
        self.path, self.fd, self.reader = path, rw(path), ro(path)
        self.log, self.direct = rw(path, os.O_APPEND), rw(path, os.O_DIRECT)
        self.page = mmap.mmap(-1, PAGE)
        self.page.write(b"p" * PAGE)

    def write(self, at: int) -> None:
        os.pwrite(self.fd, b"w" * 700, at)

    def append(self, at: int) -> None:
        os.write(self.log, b"a" * (1 + at % 5000))

    def submit(self, at: int) -> None:
        start = at // PAGE * PAGE
        Aio(self.direct, range(start, start + 4 * PAGE, PAGE), lambda _: self.page).results()

    def truncate(self, at: int) -> None:
        os.ftruncate(self.fd, at)

    def empty(self, _: int) -> None:
        os.close(rw(self.path, os.O_TRUNC))

    def allocate(self, at: int) -> None:
        fallocate(self.fd, 0, at, 900)

    def copy(self, at: int) -> None:
        os.copy_file_range(self.reader, self.fd, 300, 0, 300 + at)

    def chmod(self, at: int) -> None:
        os.fchmod(self.fd, 0o600 | at % 8)

    def stat(self, _: int) -> None:
        self.path.stat()

    def seek(self, _: int) -> None:
        os.lseek(self.fd, 0, os.SEEK_END)

    def read(self, at: int) -> None:
        os.pread(self.reader, SPAN, at)

    def prefetch(self, _: int) -> None:
        os.posix_fadvise(self.reader, 0, 0, os.POSIX_FADV_WILLNEED)

    def calls(self) -> list[Call]:
        changes = [self.write, self.append, self.submit, self.truncate, self.empty, self.allocate]
        return [*changes, self.copy, self.chmod, self.stat, self.seek, self.read, self.prefetch]


@case
def the_kernels_agree_after_calls_that_overlap(a: Path, b: Path) -> None:
    nodes = [Node(a / "f"), Node(b / "f")]
    calls = [(call, f"{call.__name__} on {n}") for n in (0, 1) for call in nodes[n].calls()]
    for turn in range(TURNS):
        before = os.fstat(nodes[turn % 2].fd).st_size
        chosen = [(*random.choice(calls), random.randrange(SPAN)) for _ in range(2 + turn % 3)]
        with ThreadPoolExecutor() as threads:
            for made in [threads.submit(call, at) for call, _, at in chosen]:
                made.result()
        what = f"from {before} bytes, " + ", ".join(f"{name} at {at}" for _, name, at in chosen)
        kinds = {call.__name__ for call, _, _ in chosen}
        if "submit" in kinds and kinds & {"truncate", "empty"}:
            # A size that a cut has overtaken is taken back after the write. FIONREAD mends nothing.
            eventually(lambda: unread(nodes[0].reader) == unread(nodes[1].reader), what)
        sizes = [unread(node.reader) for node in nodes]
        size = os.fstat(nodes[0].fd).st_size
        expect(sizes, [size, size], f"the kernels' sizes after, {what}")
        stored = os.pread(nodes[0].direct, size + 1, 0)
        for node in nodes if size else []:
            with mmap.mmap(node.reader, size, mmap.MAP_PRIVATE, mmap.PROT_READ) as pages:
                expect(pages[:], stored, f"the pages after, {what}")


@case
def a_page_that_is_read_beside_a_truncate_shows_no_zeros(a: Path, b: Path) -> None:
    node, _watcher, sent = Node(a / "f"), Node(b / "f"), os.memfd_create("sent")
    with ThreadPoolExecutor() as threads:
        for turn in range(TURNS):
            node.append(4000)
            truncate = threads.submit(node.truncate, 0)
            time.sleep(turn % 10 / 20_000)
            os.lseek(sent, 0, os.SEEK_SET)
            length = os.sendfile(sent, node.reader, 0, SPAN)
            truncate.result()
            expect(os.pread(sent, length, 0), b"a" * length, f"what was sent in turn {turn}")


@case
def a_writer_that_wakes_late_undoes_no_truncate(a: Path, b: Path) -> None:
    """The kernel counts a write when its thread next runs, which may be after a whole probe."""
    here, there = Node(a / "f"), Node(b / "f")
    core = {min(os.sched_getaffinity(0))}

    def spin() -> None:
        os.sched_setaffinity(0, core)
        while True:
            pass

    def write_last_of_all() -> None:
        os.sched_setaffinity(0, core)
        os.sched_setscheduler(0, os.SCHED_IDLE, os.sched_param(0))
        os.pwrite(there.direct, there.page, PAGE)

    # On a busy machine one turn takes seconds.
    spinner, end = Child(spin), time.monotonic() + TURNS / 40
    while time.monotonic() < end:
        writer = Child(write_last_of_all)
        while not os.fstat(here.fd).st_size:
            time.sleep(0.0005)
        here.truncate(0)
        writer.result()
        eventually(lambda: unread(there.reader) == 0, "an empty file in the writer's kernel")
    spinner.kill()


@contextmanager
def repeating(calls: Sequence[Call], pause: float, span: int = SPAN) -> Iterator[None]:
    """Makes each call again and again, in a thread of its own."""
    done = threading.Event()

    def repeat(call: Call) -> None:
        while not done.wait(pause):
            call(random.randrange(span))

    with ThreadPoolExecutor() as threads:
        busy = [threads.submit(repeat, call) for call in calls]
        try:
            yield
        finally:
            done.set()
    for thread in busy:
        thread.result()


def seconds_to_cut(node: Node) -> float:
    node.write(SPAN)
    began = time.monotonic()
    node.truncate(KIB)
    return time.monotonic() - began


@case
def a_truncate_reaches_a_kernel_whose_calls_leave_no_gap(a: Path, b: Path) -> None:
    """A kernel takes no size during a `fallocate`. A wait for a gap would last a second."""
    here, there, took = Node(a / "f"), Node(b / "f"), []
    with repeating([there.allocate] * 3, pause=0, span=1):
        for turn in range(11):
            took.append(seconds_to_cut(here))
            expect(unread(there.reader), KIB, f"the other kernel's size in turn {turn}")
    at_most(statistics.median(took), 0.9, "the median of the seconds")


@case
def truncates_wait_in_no_circle(a: Path, b: Path) -> None:
    """A kernel takes no size during its own truncate. A circle would end only after a second."""
    here, there, sink = Node(a / "f"), Node(b / "f"), os.open(os.devnull, os.O_WRONLY)

    def send(_: int) -> None:
        os.sendfile(sink, here.reader, 0, SPAN)

    senders: list[Call] = [there.append, send]
    for others in [there.truncate], [there.allocate], senders:
        with repeating(others, pause=0.001):
            took = sorted(seconds_to_cut(here) for _ in range(30))
        at_most(took[-4], 0.9, f"the fourth slowest's seconds beside {others[0].__name__}")


if __name__ == "__main__":
    sys.exit(main())
