"""What waits for one stopped object server harms nothing else. outages.rs gives the options."""

import ctypes
import fcntl
import mmap
import os
import resource
import signal
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from asynchronous import Aio, address_of
from cases import KIB, MIB, PATIENCE, Child, at_most, case, eventually, expect, main, ro, rw
from meter import Meter, daemon, end, states, stopped

# Long enough for a target to count as stalled.
STALL_SECONDS = 1.5


def on_targets(meter: Meter, parent: Path) -> tuple[Path, Path]:
    """Two new directories, whose files lie on oss0 and on oss1."""
    for target in "01":
        (parent / target).mkdir()
        meter.plait("setstripe", "-c", "1", "-i", target, parent / target)
    return parent / "0", parent / "1"


def closing_many(path: Path) -> None:
    for n in range(30):
        os.pwrite(rw(path.with_name(f"{path.name}.{n}")), b"x", MIB)


def syncing(path: Path) -> None:
    fd = rw(path)
    os.write(fd, b"x")
    os.fsync(fd)


def faulting(path: Path) -> None:
    mmap.mmap(ro(path), 0, mmap.MAP_PRIVATE, mmap.PROT_READ).read_byte()


def submitting(path: Path) -> None:
    """The thread that submits the write is gone before its process."""
    buffer = mmap.mmap(-1, 4 * KIB)
    thread = threading.Thread(target=lambda: Aio(rw(path, os.O_DIRECT), range(1), lambda _: buffer))
    thread.start()
    thread.join()


def locking(path: Path) -> None:
    fcntl.flock(ro(path), fcntl.LOCK_EX)
    fcntl.flock(ro(path), fcntl.LOCK_EX)


WAITS: list[Callable[[Path], object]] = [
    closing_many,
    Path.read_bytes,
    syncing,
    faulting,
    submitting,
    locking,
]
# The waiters ignore SIGUSR1 in a handler, and leave by themselves on SIGUSR2.
SIGNALS = [
    [signal.SIGTERM],
    [signal.SIGQUIT],
    [signal.SIGUSR1, signal.SIGTERM],
    [signal.SIGUSR2, signal.SIGKILL],
]


@case
def any_signals_end_a_waiting_process(a: Path, b: Path) -> None:
    def waiter(wait: Callable[[Path], object], path: Path) -> None:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        signal.signal(signal.SIGQUIT, signal.SIG_DFL)
        signal.signal(signal.SIGUSR1, lambda *_: None)
        signal.signal(signal.SIGUSR2, lambda *_: os._exit(1))
        wait(path)
        time.sleep(1000)

    away, _ = on_targets(Meter(), b)
    plans = [(f"{w.__name__}-{n}", w, s) for w in WAITS for n, s in enumerate(SIGNALS)]
    for name, *_ in plans:
        (away / name).write_bytes(bytes(200 * KIB))
        os.fsync(ro(away / name))
        (a / "0" / name).stat()
    with stopped("oss0"):
        children = {name: Child(waiter, wait, a / "0" / name).pid for name, wait, _ in plans}
        for step in 0, 1:
            time.sleep(STALL_SECONDS * PATIENCE)
            for name, _, signals in plans:
                for sent in signals[step : step + 1]:
                    os.kill(children[name], sent)
        deadline = time.monotonic() + 10 * PATIENCE
        while children and time.monotonic() < deadline:
            children = {name: pid for name, pid in children.items() if states(pid) - {"Z"}}
            time.sleep(0.05)
        expect(list(children), [], "the processes that cannot be killed")
    for n in range(30):
        written = (away / f"closing_many-0.{n}").read_bytes()
        expect(written, bytes(MIB) + b"x", "what a killed process had written")


@case
def waiting_reader_gives_way_to_a_removal(a: Path, b: Path) -> None:
    away, _ = on_targets(Meter(), a)
    for name in "dead", "alive":
        (away / name).write_bytes(b"x" * 3 * MIB)
        (b / "0" / name).stat()
    with stopped("oss0"):
        dead, alive = (Child((b / "0" / name).read_bytes) for name in ("dead", "alive"))
        expect(dead.ends_within(STALL_SECONDS), False, "the read waits")
        dead.kill()
        for name in "dead", "alive":
            removal = Child((away / name).unlink)
            expect(removal.ends_within(4 * PATIENCE), True, f"removing it from a reader {name}")
            removal.result()
    expect(alive.result(), b"x" * 3 * MIB, "what the reader gets in the end")


@case
def killed_direct_writer_holds_no_lease(a: Path, b: Path) -> None:
    """Its mount has never been connected to the server."""
    away, _ = on_targets(Meter(), a)
    (away / "f").write_bytes(bytes(MIB))
    with stopped("oss0"):
        writer = Child(lambda: os.write(rw(b / "0/f", os.O_DIRECT), mmap.mmap(-1, 4 * KIB)))
        expect(writer.ends_within(STALL_SECONDS), False, "the write waits")
        writer.kill()
        removal = Child((away / "f").unlink)
        expect(removal.ends_within(4 * PATIENCE), True, "the removal goes ahead")
    removal.result()


def outlive_a_writer(a: Path, b: Path, successor: Path, lock: Callable[[int], None]) -> None:
    """The dead write's first piece waits for oss0. Its second, for oss1, is sent after that."""

    def write(node: Path, data: bytes, offset: int) -> None:
        lock(fds[node])
        os.pwrite(fds[node], data, offset)

    Meter().plait("setstripe", "-c", "2", "-i", "0", "-S", "1M", a)
    fds = {node: rw(node / "f") for node in (a, b)}
    for node in a, b, a, b:
        os.pwrite(fds[node], b"x", 100 * KIB)
    with stopped("oss0"):
        dead = Child(write, a, b"d" * 8, MIB - 4)
        expect(dead.ends_within(STALL_SECONDS), False, "the write waits")
        dead.kill()
        later = Child(write, successor, b"LL", MIB)
        later.ends_within(STALL_SECONDS)
    later.result()
    eventually(lambda: os.pread(fds[b], 2, MIB + 2) == b"dd", "the dead write ends")
    expect(os.pread(fds[b], 2, MIB), b"LL", "what was written after the death")


@case
def killed_write_overtakes_no_later_one(a: Path, b: Path) -> None:
    outlive_a_writer(a, b, a, lambda _: None)


@case
def killed_write_overtakes_none_from_another_node(a: Path, b: Path) -> None:
    outlive_a_writer(a, b, b, lambda _: None)


@case
def killed_write_ends_before_its_lock(a: Path, b: Path) -> None:
    outlive_a_writer(a, b, b, lambda fd: fcntl.lockf(fd, fcntl.LOCK_EX))


@case
def killed_write_that_waited_for_the_mds_is_not_sent(a: Path, b: Path) -> None:
    """Only the other node knows that the file's second component is in use."""
    Meter().plait("setstripe", "-E", "1M", "-o", "0", "-E", "-1", "-o", "1", a / "f")
    fds = {node: rw(node / "f") for node in (a, b)}
    for node in a, b, a, b:
        os.pwrite(fds[node], b"x", 100 * KIB)
    os.pwrite(fds[b], b"x" * 8, MIB)
    with stopped("mds"):
        dead = Child(os.pwrite, fds[a], b"dead", MIB)
        expect(dead.ends_within(0.2), False, "the write waits")
        dead.kill()
        later = Child(os.pwrite, fds[b], b"late", MIB)
        later.ends_within(0.2)
    later.result()
    # A node's writes follow those of its dead.
    os.pwrite(fds[a], b"x", 0)
    expect(os.pread(fds[b], 4, MIB), b"late", "what was written after the death")


@case
def killed_copy_overtakes_no_later_write(a: Path, b: Path) -> None:
    """With max_dirty=8M. The copy has its source cached, and waits for room in its first step."""
    away, there = on_targets(Meter(), a)
    source, target, filler = rw(there / "source"), rw(away / "target"), rw(away / "filler")
    for fd in target, filler:
        os.pwrite(fd, b"0", 5 * MIB)
        os.fsync(fd)
    os.write(source, b"d" * 4 * MIB)
    os.fsync(source)
    with stopped("oss0"):
        os.pwrite(filler, b"f" * 8 * MIB, 0)
        dead = Child(os.copy_file_range, source, target, 4 * MIB, 0, 0)
        expect(dead.ends_within(0.1), False, "the copy waits")
        dead.kill()
        later = Child(os.pwrite, target, b"later", 3 * MIB)
        later.ends_within(0.1)
    later.result()
    eventually(lambda: Meter().stats(a)["dirty_bytes"] == 0, "all has landed")
    expect(os.pread(ro(b / "0/target"), 5, 3 * MIB), b"later", "what was written after the death")


@case
def stat_gives_no_size_between_an_extension_and_a_write(a: Path, b: Path) -> None:
    """The poll has asked oss1 before the extension, and asks it again after the write."""
    Meter().plait("setstripe", "-c", "2", "-i", "0", "-S", "1M", a)
    writer = rw(a / "f")
    os.write(writer, bytes(MIB + 1000))
    reader = ro(b / "f")
    os.pread(reader, 1, 0)
    os.write(writer, bytes(1000))
    with stopped("oss0"):
        size = Child(lambda: os.fstat(reader).st_size - MIB)
        expect(size.ends_within(0.1), False, "the stat waits")
        os.posix_fallocate(writer, MIB + 2000, 7000)
        os.pwrite(writer, b"inside", MIB + 5000)
    expect(size.result() in (2000, 9000), True, "the file has had that size")


@case
def stats_of_a_locked_file_share_one_probe(a: Path, b: Path) -> None:
    """During the copy the kernel takes no new mode. Other files need the rest of the probes."""
    away, there = on_targets(Meter(), b)
    os.pwrite(rw(away / "source", os.O_DIRECT), mmap.mmap(-1, MIB), 0)
    source, target = ro(a / "0/source"), rw(a / "1/target")
    os.fstat(source)
    tasks = Path(f"/proc/{daemon('mnt0')}/task")

    def probes() -> int:
        """Only a probe's thread has a table of descriptors with just one in it."""
        count = 0
        for task in tasks.iterdir():
            with suppress(OSError):
                count += len(os.listdir(task / "fd")) == 1
        return count

    with stopped("oss0"):
        copy = Child(os.copy_file_range, source, target, MIB, 0, 0)
        expect(copy.ends_within(0.5), False, "the copy waits")
        (there / "target").chmod(0o755)
        for _ in range(5):
            expect(os.fstat(target).st_mode & 0o777, 0o755, "mode")
        at_most(probes(), 1, "waiting probes")
    expect(copy.result(), MIB, "copied")
    expect(os.access(a / "1/target", os.X_OK), True, "the new mode")


@case
def waiting_stat_leaves_its_directory_alone(a: Path, b: Path) -> None:
    """Only the objects know the size of a file whose writer has died."""
    meter = Meter()
    away, _ = on_targets(meter, a)
    os.pwrite(rw(away / "f", os.O_DIRECT), mmap.mmap(-1, MIB), 0)
    end("mnt0", signal.SIGKILL)
    meter.up()
    with stopped("oss0"):
        size = Child(lambda: (b / "0/f").stat().st_size)
        expect(size.ends_within(STALL_SECONDS), False, "the stat waits")
        other = Child((b / "0/other").mkdir)
        expect(other.ends_within(4 * PATIENCE), True, "a change beside it goes ahead")
    expect(size.result(), MIB, "size")


@case
def waiting_changes_stop_no_other_and_die_with_their_processes(a: Path, b: Path) -> None:
    away, _ = on_targets(Meter(), a)
    names = [str(n) for n in range(300)]

    def hold(written: int) -> None:
        for name in names:
            os.pwrite(rw(away / name), b"x", 100 * KIB)
        os.write(written, b".")
        time.sleep(1000)

    ready, written = os.pipe()
    with stopped("oss0"):
        holder = Child(hold, written)
        os.read(ready, 1)
        changes = [Child(os.chmod, b / "0" / name, 0o600) for name in names]
        expect(changes[-1].ends_within(STALL_SECONDS * PATIENCE), False, "the change waits")
        other = Child((b / "other").mkdir)
        expect(other.ends_within(4 * PATIENCE), True, "another change goes ahead")
        for change in changes:
            os.kill(change.pid, signal.SIGKILL)
        for change in changes:
            os.waitpid(change.pid, 0)
        # It follows the cancellations on their connection.
        (b / "other").rmdir()
    holder.kill()
    for name in names:
        os.fsync(ro(b / "0" / name))
    expect({(away / name).stat().st_mode & 0o777 for name in names}, {0o644}, "the modes")


@case
def stalled_writes_leave_room_for_others(a: Path, b: Path) -> None:
    """With max_dirty=8M and flush_after=1h."""
    meter = Meter()
    away, there = on_targets(meter, a)
    with stopped("oss0"):
        writer = Child((away / "f").write_bytes, bytes(16 * MIB))
        expect(writer.ends_within(2 * STALL_SECONDS), False, "the writer waits")
        fd = rw(there / "f")
        with meter.counting(a) as cost:
            for n in range(200):
                os.pwrite(fd, b"x" * 4 * KIB, MIB + n * 4 * KIB)
            os.close(fd)
        at_most(cost["oss_requests"], 50, "requests for 200 small writes")
    writer.result()
    expect((b / "0/f").stat().st_size, 16 * MIB, "size")


@case
def zeros_stored_beside_a_waiting_fsync_are_kept(a: Path, b: Path) -> None:
    """With page_cache. The fsync keeps the inode's lock, as a write that clears a page would."""
    Meter().plait("setstripe", "-o", "0,1", "-S", "1M", a / "f")
    fd, remote = rw(a / "f"), rw(b / "f", os.O_APPEND)
    os.write(fd, b"x" * (MIB + 100))
    mapping = mmap.mmap(fd, MIB + 100)
    # A fault must not read around, into the stopped server's stripe.
    mapping.madvise(mmap.MADV_RANDOM)
    os.fsync(fd)
    with stopped("oss0"):
        syncer = Child(os.fsync, fd)
        expect(syncer.ends_within(0.5), False, "the fsync ends without its server")
        os.write(remote, b"x" * 100)
        ctypes.memset(address_of(mapping) + MIB + 150, 0, 1)
    syncer.result()
    os.fsync(fd)
    expect(os.pread(remote, 3, MIB + 149), b"x\0x", "the store")


@case
def queued_writes_stay_within_the_cache(a: Path, b: Path) -> None:
    """With data_cache=64M."""
    away, there = on_targets(Meter(), a)
    size, buffers = 400 * MIB, [mmap.mmap(-1, MIB) for _ in range(7)]
    for n, buffer in enumerate(buffers):
        buffer.write(bytes([n + 1]) * MIB)

    def peak_mib() -> int:
        status = Path(f"/proc/{daemon('mnt0')}/status").read_text()
        return int(status.split("VmHWM:")[1].split()[0]) // KIB

    def write_beside() -> None:
        os.write(rw(there / "f", os.O_DIRECT), mmap.mmap(-1, 8 * MIB))

    fd, before = rw(away / "f", os.O_DIRECT), peak_mib()
    os.pwrite(fd, buffers[0], size - MIB)
    with stopped("oss0"):
        writes = Aio(fd, range(0, size, MIB), lambda offset: buffers[offset // MIB % 7])
        beside = threading.Thread(target=write_beside)
        beside.start()
        eventually(lambda: not beside.is_alive(), "a write to another target ends")
    expect(writes.results(), {MIB}, "results")
    at_most(peak_mib() - before, 200, "MiB that the daemon has grown")
    with (b / "0/f").open("rb") as file:
        for n in range(size // MIB):
            expect(file.read(MIB), buffers[n % 7][:], f"mebibyte {n}")


if __name__ == "__main__":
    sys.exit(main())
