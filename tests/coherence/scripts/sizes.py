"""The calls in which the kernel goes by its own copy of a file's size."""

import ctypes
import errno
import fcntl
import mmap
import os
import resource
import signal
import struct
import sys
import termios
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path

from asynchronous import ENGINES, Aio, Transfer, address_of, aio
from cases import (
    KIB,
    MIB,
    Child,
    at_most,
    case,
    eventually,
    expect,
    grow,
    main,
    map_ahead,
    refused,
    ro,
    rw,
    shared_numbers,
    together,
    unread,
)

TURNS = int(os.environ.get("PLAIT_TEST_SIZE_TURNS", "600"))
PAGE = mmap.PAGESIZE
RWF_NOAPPEND = 0x20
# Writes by another node: a few, and so many that an idle node in a crowd stops listening to them.
LULLS = [1, 200]


def histories(a: Path, b: Path) -> Iterator[tuple[str, int, int, int]]:
    """A writer, and a descriptor on the other node that was last used in some way, long ago or
    not. Each comes with its name and the file's size."""
    uses: dict[str, Callable[[int], object]] = {
        "nothing": lambda _: None,
        "fstat": os.fstat,
        "lseek": lambda fd: os.lseek(fd, 0, os.SEEK_END),
        "fchmod": lambda fd: os.fchmod(fd, 0o600),
        "read": lambda fd: os.pread(fd, MIB, 0),
    }
    for writes in LULLS:
        for use, call in uses.items():
            name = f"{use}-after-{writes}"
            writer, other = rw(a / name), rw(b / name)
            size = grow(writer, writes)
            call(other)
            yield name, writer, other, size
            os.close(writer)
            os.close(other)


def touch(address: int) -> str:
    """The byte at an address, or the signal that reading it brings."""
    if (pid := os.fork()) == 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        os._exit(ctypes.string_at(address, 1)[0])
    code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    return signal.Signals(-code).name if code < 0 else chr(code)


@case
def every_way_to_read_finds_a_remote_extension(a: Path, b: Path) -> None:
    (drain, pipe), copy, buffer = os.pipe(), rw(b / "copy"), mmap.mmap(-1, PAGE)

    def asynchronously(engine: Callable[[Transfer], int], fd: int, at: int) -> bytes:
        return buffer[: engine(Transfer(False, fd, address_of(buffer), PAGE, at))]

    def piped(length: int) -> bytes:
        return os.read(drain, length) if length else b""

    ways: dict[str, Callable[[int, int], bytes]] = {
        **{engine.__name__: partial(asynchronously, engine) for engine in ENGINES},
        "sendfile": lambda fd, at: piped(os.sendfile(pipe, fd, at, PAGE)),
        "splice": lambda fd, at: piped(os.splice(fd, pipe, PAGE, at)),
        "copy": lambda fd, at: os.pread(copy, os.copy_file_range(fd, copy, PAGE, at, 0), 0),
        "read": lambda fd, at: os.pread(fd, PAGE, at),
    }
    for name, writer, reader, end in histories(a, b):
        for way, read in ways.items():
            size = end + os.pwrite(writer, way.encode(), end)
            expect(read(reader, end), way.encode(), f"{way}, {name}")
            expect(read(reader, size), b"", f"{way} at the end, {name}")
            end = size


@case
def stat_and_seek_give_the_real_size(a: Path, b: Path) -> None:
    for name, writer, reader, _ in histories(a, b):
        for writes in LULLS:
            size = grow(writer, writes)
            seen = [os.fstat(reader).st_size, (b / name).stat().st_size]
            expect([*seen, os.lseek(reader, 0, os.SEEK_END)], [size] * 3, name)
        grow(writer, LULLS[-1])
        os.ftruncate(writer, 7)
        expect(os.lseek(reader, 0, os.SEEK_END), 7, f"after a cut, {name}")


@case
def a_mapping_follows_the_file(a: Path, b: Path) -> None:
    for name, writer, reader, _ in histories(a, b):
        start = map_ahead(reader)
        for page in 20, 30:
            os.pwrite(writer, b"n", page * PAGE)
            expect(touch(start + page * PAGE), "n", f"the new page, {name}")
            expect(touch(start + (page + 1) * PAGE), "SIGBUS", f"past the end, {name}")
        os.ftruncate(writer, 50 * PAGE)
        expect(touch(start + 49 * PAGE), "\0", f"after a truncate, {name}")
        os.posix_fallocate(writer, 0, 60 * PAGE)
        expect(touch(start + 59 * PAGE), "\0", f"after fallocate, {name}")
        os.ftruncate(writer, PAGE)
        expect(touch(start + 20 * PAGE), "SIGBUS", f"after a cut, {name}")


@case
def a_change_of_size_keeps_its_callers_lease(a: Path, _: Path) -> None:
    signal.signal(signal.SIGIO, signal.SIG_IGN)
    fd = os.open(a / "f", os.O_RDWR | os.O_CREAT)
    fcntl.fcntl(fd, fcntl.F_SETLEASE, fcntl.F_WRLCK)
    for turn in range(1, TURNS // 4):
        if turn % 2:
            os.ftruncate(fd, turn * PAGE)
        else:
            os.posix_fallocate(fd, 0, turn * PAGE)
        with mmap.mmap(fd, 0) as mapping:
            mapping[-1] = 1
        expect(fcntl.fcntl(fd, fcntl.F_GETLEASE), fcntl.F_WRLCK, f"the lease in turn {turn}")
    os.ftruncate(fd, 0)
    time.sleep(0.2)  # Nothing in the background may break it either.
    expect(fcntl.fcntl(fd, fcntl.F_GETLEASE), fcntl.F_WRLCK, "the lease after a rest")


@case
def a_copy_within_a_file_stops_at_its_end(a: Path, b: Path) -> None:
    for name, _, other, size in histories(a, b):
        expect(os.copy_file_range(other, other, 5000, size - 50, size + 6000), 50, name)


@case
def a_mode_reaches_a_node_that_has_stopped_listening(a: Path, b: Path) -> None:
    writer, reader = rw(a / "f"), rw(b / "f")
    for mode in 0o755, 0o644, 0o755:
        grow(writer, LULLS[-1])
        os.fchmod(writer, mode)
        expect(os.access(f"/proc/self/fd/{reader}", os.X_OK), mode == 0o755, f"mode {mode:o}")


@case
def a_mode_reaches_a_node_that_has_just_extended_the_file(a: Path, b: Path) -> None:
    """Until that write is known to have returned, the kernel is made to drop replies."""
    fd, turns = rw(a / "f"), shared_numbers(2)
    paths = [Path(f"/proc/self/fd/{fd}"), a / "f"]
    drain, pipe = os.pipe()
    fcntl.fcntl(drain, fcntl.F_SETFL, os.O_NONBLOCK)
    # The last one looks like a write to the file, to whoever sees only the call's number.
    pauses: list[Callable[[], object]] = [
        lambda: None,
        partial(time.sleep, 0.01),
        partial(os.write, pipe, bytes(PAGE)),
    ]
    plans = [(p, pause, mode) for p in paths for pause in pauses for mode in (0o755, 0o644)]

    def write() -> None:
        for turn, (_, pause, _) in enumerate(plans, 1):
            os.write(fd, b"x")
            turns[0] = turn
            while turns[1] < turn:
                pause()

    def check() -> None:
        for turn, (path, _, mode) in enumerate(plans, 1):
            eventually(lambda: turns[0] > turns[1], "the next write")
            (b / "f").chmod(mode)
            expect(os.access(path, os.X_OK), mode == 0o755, f"turn {turn}")
            turns[1] = turn
            with suppress(BlockingIOError):
                os.read(drain, MIB)

    together(write, check)


@case
def the_kernel_gets_the_real_size_back_once_the_writers_rest(a: Path, b: Path) -> None:
    """So many files rest at once that their corrections must take turns."""
    writers, others = ([rw(mount / str(n)) for n in range(150)] for mount in (a, b))
    for offset in range(30):
        for writer in writers:
            os.pwrite(writer, b".", offset)

    def unread() -> set[bytes]:
        return {fcntl.ioctl(other, termios.FIONREAD, bytes(4)) for other in others}

    eventually(lambda: unread() == {struct.pack("i", 30)}, "FIONREAD")


@case
def a_reader_always_has_the_real_size(a: Path, b: Path) -> None:
    writer, reader = rw(a / "f"), ro(b / "f")
    for _ in range(LULLS[-1]):
        size = grow(writer, 1)
        expect(unread(reader), size, "FIONREAD")


@case
def an_append_by_flag_is_within_a_limit_on_file_size(a: Path, b: Path) -> None:
    writer, _idle = rw(a / "log"), rw(b / "log")
    grow(writer, LULLS[-1])
    resource.setrlimit(resource.RLIMIT_FSIZE, (MIB, MIB))
    other = rw(b / "log")
    for writes in 0, LULLS[-1]:
        size = grow(writer, writes)
        os.pwritev(other, [b"end"], -1, os.RWF_APPEND)
        expect(os.lseek(other, 0, os.SEEK_CUR), size + 3, "position")


@case
def a_truncate_is_within_a_limit_on_file_size(a: Path, b: Path) -> None:
    writer, other = rw(a / "f"), rw(b / "f")
    size = grow(writer, LULLS[-1])
    resource.setrlimit(resource.RLIMIT_FSIZE, (PAGE, PAGE))
    with refused(errno.EFBIG):
        os.ftruncate(other, MIB)
    os.ftruncate(other, size - 1)
    expect(os.fstat(writer).st_size, size - 1, "after a shrink, which no limit forbids")


@case
def an_asynchronous_write_counts_after_a_later_truncate(a: Path, b: Path) -> None:
    """The two may land in either order. The kernel counts the write in neither."""
    fd, other, buffer = rw(a / "f", os.O_DIRECT), rw(b / "f"), mmap.mmap(-1, PAGE)
    for turn in range(TURNS // 4):
        size = (8 << turn // 2 % 6) * PAGE
        os.ftruncate(fd, size)
        writes = Aio(fd, range(0, size, PAGE), lambda _: buffer)
        os.ftruncate((fd, other)[turn % 2], 0)
        expect(writes.results(), {PAGE}, "results")
        expect(unread(fd), os.fstat(fd).st_size, f"FIONREAD in turn {turn}")


@case
def an_asynchronous_write_counts_after_a_return_to_the_real_size(a: Path, b: Path) -> None:
    """The writes begin while the kernel's size is far beyond them."""
    buffer = mmap.mmap(-1, PAGE)
    for turn in range(12):
        fd, other = rw(a / str(turn), os.O_DIRECT), rw(b / str(turn))
        grow(other, LULLS[-1])
        end = MIB + (32 << turn % 6) * PAGE
        writes = Aio(fd, range(MIB, end, PAGE), lambda _: buffer)
        os.lseek(fd, 0, os.SEEK_END)
        os.lseek(fd, 0, os.SEEK_SET)
        expect(writes.results(), {PAGE}, "results")
        expect(unread(fd), end, f"FIONREAD in turn {turn}")


@case
def a_failed_asynchronous_write_cuts_nothing(a: Path, b: Path) -> None:
    """It fails before any request, as its buffer is not there, or at the daemon."""
    buffer = mmap.mmap(-1, PAGE)
    for name, writer, other, _ in histories(a, b):
        for engine in ENGINES:
            size = grow(writer, 1)
            expect(engine(Transfer(True, other, PAGE, PAGE, MIB)), -errno.EFAULT, "the write")
            expect(os.fstat(writer).st_size, size, f"{engine.__name__}, {name}")
        # A program's own truncate to a size that the kernel has had is no such cut.
        grow(writer, 1)
        os.ftruncate(other, size)
        expect(os.fstat(writer).st_size, size, f"a real truncate, {name}")
    for flags in 0, os.O_DIRECT:
        other, writer = rw(b / "f", flags), rw(a / "f")
        size = grow(writer, 1, MIB)
        os.fsync(writer)
        if aio(Transfer(True, other, address_of(buffer), PAGE, 1 << 60)) == PAGE:
            size = (1 << 60) + PAGE  # The targets' filesystem has room for it.
        expect(os.fstat(writer).st_size, size, "size")
        os.ftruncate(writer, 0)


@case
def failing_writes_beside_a_busy_writer_cut_nothing(a: Path, b: Path) -> None:
    done = shared_numbers(1)

    def write() -> None:
        fd = rw(a / "f")
        for turn in range(TURNS):
            os.pwrite(fd, b"x" * 100, turn * 100)
        done[0] = 1

    def fail() -> None:
        fd = rw(b / "f", os.O_APPEND)
        while not done[0]:
            ENGINES[1](Transfer(True, fd, PAGE, PAGE, 0))

    together(write, fail)
    expect((b / "f").read_bytes(), b"x" * 100 * TURNS, "content")


@case
def an_append_ends_at_its_position(a: Path, b: Path) -> None:
    logs, size = [rw(mount / "log", os.O_APPEND) for mount in (a, b)], 0
    for turn, writes in enumerate(LULLS * 3):
        for _ in range(writes):
            size += os.write(logs[turn // 2 % 2], b"0123456789")
            expect(os.lseek(logs[turn // 2 % 2], 0, os.SEEK_CUR), size, f"turn {turn}")
    os.truncate(b / "log", 0)
    os.write(logs[0], b"again")
    expect(os.lseek(logs[0], 0, os.SEEK_CUR), 5, "after another node has emptied it")


@case
def an_append_is_within_a_limit_on_file_size(a: Path, b: Path) -> None:
    writer, _idle = rw(a / "log"), rw(b / "log")
    size = grow(writer, LULLS[-1])
    resource.setrlimit(resource.RLIMIT_FSIZE, (MIB, MIB))
    log = rw(b / "log", os.O_APPEND)
    os.write(log, b"end")
    expect(os.lseek(log, 0, os.SEEK_CUR), size + 3, "position")


@case
def appends_to_an_emptied_log_do_not_wait(a: Path, b: Path) -> None:
    logs = [rw(a / "log", os.O_APPEND) for _ in range(2)]
    grow(logs[0], 50)
    os.truncate(b / "log", 0)
    took = []
    for turn in range(21):
        began = time.monotonic()
        os.write(logs[turn % 2], b"x")
        took.append(time.monotonic() - began)
    at_most(sorted(took)[10], 0.2, "the median of their seconds")
    expect((b / "log").read_bytes(), b"x" * 21, "content")


@case
def flags_overrule_the_descriptor(a: Path, b: Path) -> None:
    for name, writer, other, size in histories(a, b):
        for turn, fd in enumerate([other, writer, other]):
            os.pwritev(fd, [b"%d" % turn], 0, os.RWF_APPEND)
        expect((a / name).read_bytes(), b"." * size + b"012", name)
    log = rw(a / "log", os.O_APPEND)
    os.write(log, b"0123456789")
    try:
        os.pwritev(log, [b"XX"], 2, RWF_NOAPPEND)
    except OSError as error:
        expect(error.errno, errno.EOPNOTSUPP, "before Linux 6.9")
    else:
        expect((b / "log").read_bytes(), b"01XX456789", "with RWF_NOAPPEND")


@case
def racing_appends_by_flag_are_all_kept(a: Path, b: Path) -> None:
    def log(fd: int, me: int) -> None:
        for turn in range(TURNS):
            os.pwritev(fd, [b"%d %d\n" % (me, turn)], 0, os.RWF_APPEND)

    logs = [rw(mount / "log") for mount in (a, b)]
    start = grow(logs[0], LULLS[-1])
    together(partial(log, logs[0], 0), partial(log, logs[1], 1))
    expect(len(set((a / "log").read_bytes()[start:].splitlines())), 2 * TURNS, "records")


@case
def large_asynchronous_appends_keep_their_order(a: Path, b: Path) -> None:
    """The kernel cuts each call into requests, and sends them all at once."""
    buffer = mmap.mmap(-1, 6 * MIB)
    buffer.write(os.urandom(len(buffer)))
    for flags in 0, os.O_DIRECT:
        logs = [rw(mount / str(flags), os.O_APPEND | flags) for mount in (a, b)]
        for turn in range(8):
            transfer = Transfer(True, logs[turn // 2 % 2], address_of(buffer), len(buffer), 0)
            expect(ENGINES[turn % 2](transfer), len(buffer), "bytes written")
        expect((b / str(flags)).read_bytes(), buffer[:] * 8, "content")


def watched(paths: list[Path], *jobs: Callable[[], None]) -> None:
    """Runs the jobs while bystanders stat and list the paths, so that replies are overtaken."""

    def watch(path: Path) -> None:
        while not done[0]:
            path.stat()
            [entry.stat() for entry in os.scandir(path.parent)]

    done = shared_numbers(1)
    paths[0].touch()
    bystanders = [Child(watch, path) for path in paths]
    try:
        together(*jobs)
    finally:
        done[0] = 1
        for bystander in bystanders:
            bystander.result()


@case
def seeking_to_the_end_under_a_lock_overwrites_nothing(a: Path, b: Path) -> None:
    def log(mount: Path, me: int) -> None:
        fd = rw(mount / "f")
        for turn in range(2 * TURNS):
            fcntl.lockf(fd, fcntl.LOCK_EX)
            os.lseek(fd, 0, os.SEEK_END)
            os.write(fd, b"%d %08d\n" % (me, turn))
            fcntl.lockf(fd, fcntl.LOCK_UN)

    watched([a / "f", b / "f"] * 2, partial(log, a, 0), partial(log, b, 1))
    expect(len(set((a / "f").read_bytes().splitlines())), 4 * TURNS, "records")


@case
def the_end_is_right_beside_bystanders(a: Path, b: Path) -> None:
    def follow(name: str, opener: Callable[[Path], int]) -> None:
        writer, reader, end = rw(a / name), opener(b / name), 0
        for turn in range(TURNS):
            if turn % 7 == 6:
                end //= 2
                os.ftruncate(writer, end)
            else:
                end = grow(writer, 40 if turn % 50 == 0 else 1, 3 * KIB)
            if turn % 2:
                expect(os.lseek(reader, 0, os.SEEK_END), end, f"the end in turn {turn}")
            expect(os.pread(reader, PAGE, end - 9), b"." * 9, f"the last bytes in turn {turn}")

    for name, opener in ("ro", ro), ("rw", rw):
        watched([b / name] * 2, partial(follow, name, opener))


@case
def all_that_stat_shows_can_be_copied(a: Path, b: Path) -> None:
    """The size may be that of a write which has yet to return."""
    done = shared_numbers(1)

    def write() -> None:
        fd = rw(a / "f")
        for turn in range(2 * TURNS):
            os.pwrite(fd, b"x" * 3000, turn * 3000)
        done[0] = 1

    def copy() -> None:
        # The second descriptor keeps this node listening to the writer.
        fd, _log, target = ro(b / "f"), rw(b / "f", os.O_APPEND), rw(b / "copy")
        while not done[0]:
            if size := os.fstat(fd).st_size:
                expect(os.copy_file_range(fd, target, 10, size - 10, 0), 10, f"the end at {size}")

    watched([b / "f"], write, copy)


@case
def a_read_beside_a_cut_gives_no_zeros(a: Path, b: Path) -> None:
    done = shared_numbers(1)

    def cut() -> None:
        fd = rw(a / "f")
        for turn in range(TURNS // 2):
            os.pwrite(fd, b"x" * 3 * PAGE, 0)
            os.ftruncate(fd, turn)
        done[0] = 1

    def read() -> None:
        fd = ro(b / "f")
        while not done[0]:
            expect(os.pread(fd, 4 * PAGE, 0).count(0), 0, "zeros")

    watched([b / "f"], cut, read)


if __name__ == "__main__":
    sys.exit(main())
