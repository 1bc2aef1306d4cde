"""Mapped files and running programs, which live in the kernel's page cache."""

import errno
import mmap
import multiprocessing
import os
import re
import shutil
import signal
import subprocess
import sys
from functools import partial
from pathlib import Path

from cases import (
    KIB,
    MIB,
    SMALL_AND_LARGE,
    at_least,
    case,
    expect,
    main,
    refused,
    ro,
    rw,
    shared_numbers,
    together,
)

TURNS = int(os.environ.get("PLAIT_TEST_MMAP_TURNS", "150"))
WRITES_BACK_LATE = tuple(map(int, re.findall(r"\d+", os.uname().release)[:2])) < (6, 16)


def shared(path: Path) -> mmap.mmap:
    return mmap.mmap(rw(path), 0)


def read_only(path: Path, flags: int = mmap.MAP_SHARED) -> mmap.mmap:
    return mmap.mmap(ro(path), 0, flags, mmap.PROT_READ)


@case
def mappings_follow_remote_writes(a: Path, b: Path) -> None:
    for size in SMALL_AND_LARGE:
        name = str(size)
        (a / name).write_bytes(bytes(size))
        views = [read_only(b / name), read_only(b / name, mmap.MAP_PRIVATE), read_only(a / name)]
        for turn in range(1, 6):
            fd = rw(a / name)
            os.pwrite(fd, bytes([turn]) * size, 0)
            for n, view in enumerate(views):
                expect(view[:], bytes([turn]) * size, f"view {n}, turn {turn}")
            os.close(fd)


@case
def stores_show_without_msync(a: Path, b: Path) -> None:
    for size in SMALL_AND_LARGE:
        name = str(size)
        (a / name).write_bytes(bytes(size))
        view, readers = shared(a / name), [ro(b / name), ro(a / name)]
        for turn in range(1, 20):
            view[size - turn] = turn
            expect(os.pread(readers[turn % 2], 1, size - turn), bytes([turn]), f"turn {turn}")


@case
def ping_pong_in_one_page(a: Path, b: Path) -> None:
    def play(path: Path, me: int) -> None:
        view = memoryview(shared(path)).cast("Q")
        for turn in range(me, TURNS, 2):
            while view[0] != turn:
                os.sched_yield()
            view[1 + me] += 1
            view[0] = turn + 1

    for size in SMALL_AND_LARGE:
        name = str(size)
        (a / name).write_bytes(bytes(size))
        together(partial(play, a / name, 0), partial(play, b / name, 1))
        found = memoryview((b / name).read_bytes()).cast("Q")
        expect(list(found[:3]), [TURNS, (TURNS + 1) // 2, TURNS // 2], "counters")


def stress(size: int, writers: list[tuple[Path, bool]], readers: list[tuple[Path, bool]]) -> None:
    """Each is a path and whether to map it. A writer counts in its own word of three pages."""
    latest, pages = shared_numbers(len(writers)), [0, 2 * 4096, size - 4096]
    everyone = multiprocessing.get_context("fork").Barrier(len(writers) + len(readers))

    def act(path: Path, mapped: bool, me: int | None) -> None:
        mapping = (read_only if me is None else shared)(path) if mapped else b""
        count(path, mapping, me)
        # Unmapping starts writeback, and older kernels show those stores late, as
        # docs/semantics.md says. The final counts show that they are not lost.
        if WRITES_BACK_LATE:
            everyone.wait()

    def count(path: Path, mapping: mmap.mmap | bytes, me: int | None) -> None:
        fd, mapped = ro(path) if me is None else rw(path), bool(mapping)
        view, turn = memoryview(mapping).cast("Q"), 0
        while turn < TURNS if me is not None else min(latest) < TURNS:
            turn += 1
            if me is not None:
                for page in pages:
                    if mapped:
                        view[page // 8 + me] = turn
                    else:
                        os.pwrite(fd, turn.to_bytes(8, sys.byteorder), page + 8 * me)
                latest[me] = turn
            floors, page = list(latest), pages[turn % len(pages)]
            words = view[page // 8 :] if mapped else memoryview(os.pread(fd, 64, page)).cast("Q")
            for writer, floor in enumerate(floors):
                at_least(words[writer], floor, f"word {writer} in {path}, mapped: {mapped}")
            os.sched_yield()

    writers[0][0].write_bytes(bytes(size))
    together(
        *(partial(act, path, mapped, None) for path, mapped in readers),
        *(partial(act, path, mapped, me) for me, (path, mapped) in enumerate(writers)),
    )
    for path, _ in writers + readers:
        words = memoryview(path.read_bytes()).cast("Q")
        for page in pages:
            expect(list(words[page // 8 :][: len(writers)]), list(latest), "the final counts")


@case
def mapped_readers_against_a_remote_writer(a: Path, b: Path) -> None:
    for size in SMALL_AND_LARGE:
        here, there = a / str(size), b / str(size)
        stress(size, [(here, False)], [(there, True), (there, True), (there, False), (here, True)])


@case
def stores_beside_writes_on_one_mount(a: Path, _: Path) -> None:
    for size in SMALL_AND_LARGE * 3:
        here = a / str(size)
        stress(size, [(here, True), (here, False), (here, True), (here, False)], [])


@case
def mapped_writers_against_remote_writers(a: Path, b: Path) -> None:
    for size in SMALL_AND_LARGE:
        here, there = a / str(size), b / str(size)
        stress(size, [(here, True), (there, False), (there, True), (here, False)], [(there, True)])


@case
def calls_whose_buffer_is_a_mapping(a: Path, b: Path) -> None:
    """The page fault comes in the middle of the call, while the other mount wants the file."""

    def shuffle(mount: Path, start: int) -> None:
        fd, view = rw(mount / "f"), memoryview(shared(mount / "f"))[start:]
        for turn in range(1, 41):
            os.pwrite(fd, bytes([turn]) * 8 * KIB, start)
            os.pwrite(fd, view[: 8 * KIB], start + 64 * KIB)
            expect(os.pread(fd, 8 * KIB, start + 64 * KIB), bytes([turn]) * 8 * KIB, "the copy")
            # This one only has to return. The kernel pins the target's pages for the call, and
            # if they are revoked meanwhile the bytes land in pages that are no longer the file's.
            os.preadv(fd, [view[128 * KIB : 136 * KIB]], start + 64 * KIB)

    (a / "f").write_bytes(bytes(MIB))
    together(lambda: shuffle(a, 0), lambda: shuffle(b, 512 * KIB))


@case
def remote_truncation_reaches_a_mapping(a: Path, b: Path) -> None:
    for size in SMALL_AND_LARGE:
        name = str(size)
        (a / name).write_bytes(b"x" * size)
        view = read_only(b / name)
        expect(view[:], b"x" * size, "at first")
        os.truncate(a / name, 10)
        expect(view[:20], b"x" * 10 + bytes(10), "the last page")
        if (pid := os.fork()) == 0:
            os._exit(view[size - 1])
        expect(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), -signal.SIGBUS, "past the end")
        os.truncate(a / name, size)
        expect(view[:], b"x" * 10 + bytes(size - 10), "after growing again")


@case
def store_past_a_remote_truncation_does_not_grow_the_file(a: Path, b: Path) -> None:
    for size in SMALL_AND_LARGE:
        name, last_page = str(size), size - 4096
        (a / name).write_bytes(b"x" * size)
        view = shared(b / name)
        view[last_page] = ord("y")
        os.truncate(a / name, last_page + 10)
        view[last_page + 1] = view[last_page + 100] = ord("z")
        view.flush()
        expect((a / name).read_bytes(), b"x" * last_page + b"yz" + b"x" * 8, "content")


@case
def mapping_outlives_descriptor_and_name(a: Path, b: Path) -> None:
    for size in SMALL_AND_LARGE:
        data = os.urandom(size)
        (a / "f").write_bytes(data)
        view = shared(b / "f")
        (a / "f").unlink()
        view[:4] = b"mine"
        view.flush()
        expect(view[:], b"mine" + data[4:], "content")


@case
def programs_run_as_last_written(a: Path, b: Path) -> None:
    (a / "program").touch(0o755)
    for source, status in [("/bin/true", 0), ("/bin/false", 1)] * 5:
        shutil.copyfile(source, a / "program")
        expect(subprocess.call([b / "program"]), status, f"a copy of {source}")
    (a / "program").write_text("#!/bin/sh\nexit 7\n")
    expect(subprocess.call([b / "program"]), 7, "a script")
    (a / "program").chmod(0o644)
    with refused(errno.EACCES):
        subprocess.call([b / "program"])


@case
def refused_truncation_leaves_a_running_program_whole(a: Path, b: Path) -> None:
    shutil.copy("/bin/sleep", a / "sleep")
    size, refusal = (a / "sleep").stat().st_size, None
    with subprocess.Popen([a / "sleep", "60"]) as running:
        try:
            os.open(a / "sleep", os.O_RDONLY | os.O_TRUNC)
        except OSError as error:
            refusal = error.errno
        running.kill()
    expect((refusal, (b / "sleep").stat().st_size), (errno.ETXTBSY, size), "errno and size")


@case
def running_program_survives_its_removal(a: Path, b: Path) -> None:
    shutil.copy("/bin/bash", a / "bash")
    script = "echo ready; read -r n; printf '%05d' $((n * 6))"
    pipe = subprocess.PIPE
    with subprocess.Popen([b / "bash", "-c", script], stdin=pipe, stdout=pipe) as shell:
        assert shell.stdout is not None
        expect(shell.stdout.readline(), b"ready\n", "its first line")
        (a / "bash").unlink()
        expect(shell.communicate(b"7\n")[0], b"00042", "its answer")


if __name__ == "__main__":
    sys.exit(main())
