"""fcntl, open-file-description and flock locks between two mounts."""

import errno
import fcntl
import os
import signal
import struct
import sys
import threading
from collections.abc import Callable
from fcntl import (
    F_OFD_GETLK,
    F_OFD_SETLK,
    F_OFD_SETLKW,
    F_RDLCK,
    F_SETLK,
    F_SETLKW,
    F_UNLCK,
    F_WRLCK,
)
from functools import partial
from pathlib import Path

from cases import (
    Child,
    case,
    eventually,
    expect,
    main,
    refused,
    rw,
    shared_numbers,
    together,
)

FLOCK = struct.Struct("hhqqi4x")
# Long enough for a lock that was wrongly granted to show.
WHILE = 0.2


def lock(fd: int, command: int, kind: int, start: int = 0, length: int = 0) -> None:
    fcntl.fcntl(fd, command, FLOCK.pack(kind, os.SEEK_SET, start, length, 0))


def blocker(path: Path, kind: int, start: int = 0, length: int = 0) -> tuple[int, ...] | None:
    """What F_GETLK tells another process: the kind, start, length and pid of a lock."""

    def ask() -> tuple[int, ...] | None:
        question = FLOCK.pack(kind, os.SEEK_SET, start, length, 0)
        found, _, *rest = FLOCK.unpack(fcntl.fcntl(rw(path), fcntl.F_GETLK, question))
        return None if found == F_UNLCK else (found, *rest)

    answer: tuple[int, ...] | None = Child(ask).result()
    return answer


def is_free(path: Path, kind: int, start: int = 0, length: int = 0) -> bool:
    def attempt() -> bool:
        try:
            lock(rw(path), F_SETLK, kind, start, length)
        except BlockingIOError:
            return False
        return True

    return bool(Child(attempt).result())


def by_fcntl(fd: int, kind: int) -> None:
    lock(fd, F_SETLKW, kind)


def by_description(fd: int, kind: int) -> None:
    lock(fd, F_OFD_SETLKW, kind)


def by_flock(fd: int, kind: int) -> None:
    fcntl.flock(fd, {F_WRLCK: fcntl.LOCK_EX, F_RDLCK: fcntl.LOCK_SH, F_UNLCK: fcntl.LOCK_UN}[kind])


Locker = Callable[[int, int], None]
LOCKERS: list[Locker] = [by_fcntl, by_description, by_flock]


def take(locker: Locker, path: Path, kind: int = F_WRLCK) -> None:
    locker(rw(path), kind)


@case
def ranges_conflict_split_and_merge(a: Path, b: Path) -> None:
    fd = rw(a / "f")
    lock(fd, F_SETLK, F_WRLCK, 100, 100)
    lock(fd, F_SETLK, F_RDLCK, 120, 10)
    lock(fd, F_SETLK, F_UNLCK, 150, 10)
    lock(fd, F_SETLK, F_RDLCK, 1 << 50)
    offsets = [99, 100, 119, 120, 129, 130, 149, 150, 159, 160, 199, 200, 1 << 60]
    for kind, wanted in (
        (F_RDLCK, [99, 120, 129, 150, 159, 200, 1 << 60]),
        (
            F_WRLCK,
            [99, 150, 159, 200],
        ),
    ):
        expect([n for n in offsets if is_free(b / "f", kind, n, 1)], wanted, f"free for {kind}")
    lock(fd, F_SETLK, F_WRLCK, 120, 40)
    expect(blocker(a / "f", F_RDLCK), (F_WRLCK, 100, 100, os.getpid()), "the merged lock")


@case
def asking_who_holds_a_lock(a: Path, b: Path) -> None:
    fd = rw(a / "f")
    expect(blocker(b / "f", F_WRLCK), None, "at first")
    lock(fd, F_SETLK, F_RDLCK, 10)
    expect(blocker(b / "f", F_RDLCK), None, "a reader beside a reader")
    expect(blocker(b / "f", F_WRLCK, 0, 10), None, "before the range")
    # A pid means nothing on another node.
    expect((blocker(b / "f", F_WRLCK) or ())[:3], (F_RDLCK, 10, 0), "from the other mount")
    expect(blocker(a / "f", F_WRLCK), (F_RDLCK, 10, 0, os.getpid()), "from the same mount")


@case
def any_close_frees_fcntl_locks(a: Path, b: Path) -> None:
    fd = rw(a / "f")
    for _ in range(20):
        lock(fd, F_SETLK, F_WRLCK)
        expect(is_free(a / "f", F_RDLCK), False, "while held")
        expect(is_free(b / "f", F_RDLCK), False, "after another process closed the file")
        os.close(rw(a / "f"))
        expect(is_free(b / "f", F_WRLCK), True, "after the holder closed another descriptor")


@case
def description_locks_belong_to_the_description(a: Path, b: Path) -> None:
    holder, near, far = rw(a / "f"), rw(a / "f"), rw(b / "f")
    lock(holder, F_OFD_SETLK, F_WRLCK)
    copy = os.dup(holder)
    os.close(holder)
    os.close(rw(a / "f"))
    for fd in near, far:
        for command in F_OFD_SETLK, F_SETLK:
            with refused(errno.EAGAIN):
                lock(fd, command, F_RDLCK)
    os.close(copy)
    lock(far, F_OFD_SETLKW, F_WRLCK)


@case
def flock_is_shared_and_apart_from_fcntl(a: Path, b: Path) -> None:
    first, second = rw(a / "f"), rw(b / "f")
    fcntl.flock(first, fcntl.LOCK_SH)
    fcntl.flock(second, fcntl.LOCK_SH | fcntl.LOCK_NB)
    expect(is_free(b / "f", F_WRLCK), True, "an fcntl lock beside flocks")
    fcntl.flock(second, fcntl.LOCK_UN)
    fcntl.flock(first, fcntl.LOCK_EX | fcntl.LOCK_NB)
    os.close(os.dup(first))
    for fd in second, rw(a / "f"):
        with refused(errno.EAGAIN):
            fcntl.flock(fd, fcntl.LOCK_SH | fcntl.LOCK_NB)


@case
def flock_is_free_once_closed(a: Path, b: Path) -> None:
    """HDF5 does this at every open, and does not try twice."""
    for mount in [a, b, b, a] * 100:
        fd = rw(mount / "f")
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        os.close(fd)


@case
def a_late_release_spares_the_next_description(a: Path, b: Path) -> None:
    """The kernel gives the next open file the address of the last, and so the same owner."""

    def cycle(name: str) -> None:
        far = rw(b / name)
        for _ in range(3000):
            fd = rw(a / name)
            lock(fd, F_OFD_SETLK, F_WRLCK)
            with refused(errno.EAGAIN):
                lock(far, F_OFD_SETLK, F_WRLCK)
            os.close(fd)

    together(*(partial(cycle, f"f{n}") for n in range(4)))


@case
def a_description_lock_is_free_once_closed(a: Path, b: Path) -> None:
    others = [rw(a / "f"), rw(b / "f")]
    for other in others * 100:
        fd = rw(a / "f")
        lock(fd, F_OFD_SETLK, F_WRLCK)
        os.close(fd)
        lock(other, F_OFD_SETLK, F_WRLCK)
        lock(other, F_OFD_SETLK, F_UNLCK)


@case
def a_holder_that_keeps_closing_copies_keeps_nobody_waiting(a: Path, b: Path) -> None:
    """A script under flock(1) does this: each command that it runs closes the descriptor."""

    def close_copies() -> None:
        while True:
            os.close(os.dup(fd))
            closes[0] += 1

    def attempt() -> None:
        with refused(errno.EAGAIN):
            fcntl.flock(rw(b / "f"), fcntl.LOCK_EX | fcntl.LOCK_NB)

    fd, closes = rw(a / "f"), shared_numbers(1)
    fcntl.flock(fd, fcntl.LOCK_EX)
    closer = Child(close_copies)
    eventually(lambda: closes[0] > 0, "the first close")
    other = Child(attempt)
    eventually(lambda: other.ends_within(0), "the refusal", 5)
    other.result()
    closer.kill()


@case
def a_description_finds_its_own_lock(a: Path, b: Path) -> None:
    def own(fd: int) -> tuple[int, ...]:
        return FLOCK.unpack(fcntl.fcntl(fd, F_OFD_GETLK, FLOCK.pack(F_UNLCK, 0, 0, 0, 0)))[:4]

    fd = rw(a / "f")
    lock(fd, F_OFD_SETLK, F_RDLCK, 5, 10)
    expect(blocker(a / "f", F_WRLCK), (F_RDLCK, 5, 10, 0), "a lock that no process owns")
    # Before Linux 6.5 the question is invalid.
    if tuple(map(int, os.uname().release.split(".")[:2])) >= (6, 5):
        expect(own(fd), (F_RDLCK, os.SEEK_SET, 5, 10), "its own")
        expect(own(rw(b / "f"))[0], F_UNLCK, "another's")


@case
def a_wait_outlasts_what_other_threads_do(a: Path, b: Path) -> None:
    holder, fd = rw(b / "f"), rw(a / "f")
    lock(holder, F_OFD_SETLK, F_WRLCK, 0, 1)
    waiter = threading.Thread(target=lock, args=(fd, F_SETLKW, F_WRLCK, 0, 2))
    waiter.start()
    for _ in range(20):
        lock(fd, F_SETLK, F_WRLCK, 1, 1)
        os.close(rw(a / "f"))
    expect(waiter.is_alive(), True, "the wait goes on")
    lock(holder, F_OFD_SETLK, F_UNLCK)
    waiter.join()
    expect([is_free(b / "f", F_RDLCK, n, 1) for n in range(3)], [False, False, True], "free bytes")


@case
def waiters_wake_in_the_end(a: Path, b: Path) -> None:
    for locker in LOCKERS:
        fd = rw(a / locker.__name__)
        locker(fd, F_WRLCK)
        waiters = [Child(take, locker, mount / locker.__name__) for mount in (b, a, b)]
        expect(waiters[0].ends_within(WHILE), False, f"granted while held, {locker.__name__}")
        locker(fd, F_UNLCK)
        for waiter in waiters:
            waiter.result()


@case
def death_frees_locks_and_waits(a: Path, b: Path) -> None:
    def hold(locker: Locker, path: Path) -> None:
        take(locker, path)
        held[0] = 1
        signal.pause()

    held = shared_numbers(1)
    for locker in LOCKERS:
        held[0] = 0
        holder = Child(hold, locker, a / "f")
        eventually(lambda: held[0] == 1, "the lock is taken")
        doomed, heir = Child(take, locker, b / "f"), Child(take, locker, b / "f")
        expect(doomed.ends_within(WHILE), False, f"granted while held, {locker.__name__}")
        doomed.kill()
        holder.kill()
        heir.result()


@case
def signals_interrupt_waits(a: Path, b: Path) -> None:
    def give_up(*_: object) -> None:
        raise TimeoutError(errno.ETIMEDOUT, "the signal's handler ran")

    def wait(locker: Locker, path: Path) -> None:
        fd = rw(path)
        signal.signal(signal.SIGALRM, give_up)
        # The short ones race with the request on its way to the MDS.
        for delay in [WHILE] + [n / 20_000 for n in range(1, 30)]:
            with refused(errno.ETIMEDOUT):
                # Repeating, since Python may miss a signal that comes just before the call.
                signal.setitimer(signal.ITIMER_REAL, delay, 1)
                locker(fd, F_WRLCK)
            signal.setitimer(signal.ITIMER_REAL, 0)
        gave_up[0] = 1
        signal.pause()

    gave_up = shared_numbers(1)
    for locker in LOCKERS:
        gave_up[0], fd = 0, rw(a / locker.__name__)
        locker(fd, F_WRLCK)
        waiter = Child(wait, locker, b / locker.__name__)
        while not gave_up[0]:
            if waiter.ends_within(0.01):
                waiter.result()
        # The waiter lives on, so a wait that was not withdrawn would now get the lock and keep it.
        locker(fd, F_UNLCK)
        locker(fd, F_WRLCK)
        waiter.kill()


@case
def deadlock_is_refused(a: Path, b: Path) -> None:
    def cross(mine: tuple[Path, int], theirs: tuple[Path, int], me: int, ready: memoryview) -> bool:
        lock(rw(mine[0]), F_SETLK, F_WRLCK, mine[1], 1)
        ready[me] = 1
        eventually(lambda: all(ready), "everyone holds a lock")
        try:
            lock(rw(theirs[0]), F_SETLKW, F_WRLCK, theirs[1], 1)
        except OSError as error:
            expect(error.errno, errno.EDEADLK, "errno")
            return True
        return False

    for ring in [("f", 0), ("f", 1)], [("f", 0), ("g", 0)], [("f", 0), ("g", 0), ("g", 5)]:
        ready, jobs = shared_numbers(len(ring)), []
        for me, (name, byte) in enumerate(ring):
            mount, (next_name, next_byte) = (a, b)[me % 2], ring[(me + 1) % len(ring)]
            held, wanted = (mount / name, byte), (mount / next_name, next_byte)
            jobs.append(partial(cross, held, wanted, me, ready))
        expect(sum(together(*jobs)), 1, f"refusals in the ring {ring}")


@case
def descriptions_are_never_deadlocked(a: Path, b: Path) -> None:
    """Another thread or process can unlock for a description that waits."""
    fds = [rw(a / "f"), rw(b / "f")]
    for byte, fd in enumerate(fds):
        lock(fd, F_OFD_SETLK, F_WRLCK, byte, 1)
    waiters = [Child(lock, fd, F_OFD_SETLKW, F_WRLCK, 1 - byte, 1) for byte, fd in enumerate(fds)]
    for waiter in waiters:
        expect(waiter.ends_within(WHILE), False, "a wait has ended")
    for byte, fd in enumerate(fds):
        lock(fd, F_OFD_SETLK, F_UNLCK, byte, 1)
    for waiter in waiters:
        waiter.result()


@case
def every_kind_guards_a_counter(a: Path, b: Path) -> None:
    def count(locker: Locker, path: Path) -> None:
        fd = rw(path)
        for _ in range(100):
            locker(fd, F_WRLCK)
            os.pwrite(fd, b"%8d" % (int(os.pread(fd, 8, 0) or 0) + 1), 0)
            locker(fd, F_UNLCK)

    for locker in LOCKERS:
        together(*(partial(count, locker, mount / locker.__name__) for mount in (a, b, a, b)))
        expect(int((a / locker.__name__).read_bytes()), 400, locker.__name__)


@case
def locks_count_from_the_real_end(a: Path, b: Path) -> None:
    """In a crowd, a node that only hears of another's writes stops keeping the size."""
    writer, idle = rw(a / "f"), rw(b / "f")

    def grow() -> int:
        for _ in range(200):
            os.write(writer, bytes(10))
        return os.lseek(writer, 0, os.SEEK_CUR)

    def from_the_end(command: int, kind: int, start: int, length: int) -> tuple[int, ...]:
        request = FLOCK.pack(kind, os.SEEK_END, start, length, 0)
        return FLOCK.unpack(fcntl.fcntl(idle, command, request))

    size = grow()
    from_the_end(F_SETLK, F_WRLCK, -10, 30)
    expect(blocker(a / "f", F_WRLCK), (F_WRLCK, size - 10, 30, 0), "the other node's lock")
    from_the_end(F_SETLK, F_UNLCK, -grow(), 0)
    expect(blocker(a / "f", F_WRLCK), None, "after the unlock")
    lock(writer, F_SETLK, F_WRLCK, size := grow(), 1)
    found = from_the_end(fcntl.F_GETLK, F_WRLCK, 0, 1)
    expect(found, (F_WRLCK, os.SEEK_SET, size, 1, 0), "the lock at the end")


if __name__ == "__main__":
    sys.exit(main())
