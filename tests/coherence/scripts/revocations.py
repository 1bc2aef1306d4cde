"""A right to a directory ends at once on a node whose kernel drops replies. Needs root."""

import ctypes
import multiprocessing
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

from cases import (
    ALICE,
    BOB,
    STAFF,
    acting_as,
    case,
    expect,
    libc,
    main,
    ro,
    shared_numbers,
    together,
)

TURNS = int(os.environ.get("PLAIT_TEST_SIZE_TURNS", "600"))
CAPABILITY_VERSION = 0x20080522
CLONE_NEWNS, MS_BIND, MS_REC, MS_PRIVATE = 0x20000, 0x1000, 0x4000, 0x40000
AT_FDCWD, AT_EACCESS = -100, 0x200
CALLS: dict[str, Callable[[Path], object]] = {
    "lookup": lambda folder: (folder / "f").stat(),
    "descent": lambda folder: (folder / "sub").stat(),
    "access": lambda folder: libc("faccessat", AT_FDCWD, bytes(folder / "f"), os.F_OK, AT_EACCESS),
    "opendir": lambda folder: os.close(os.open(folder, os.O_RDONLY)),
    "getxattr": lambda folder: os.getxattr(folder, "user.key"),
    "create": lambda folder: (folder / "own").touch(),
}


class User(NamedTuple):
    acting: Callable[[], AbstractContextManager[None]]
    # The group that gives the right.
    group: int


# No request names a supplementary group.
MEMBER = User(partial(acting_as, ALICE, STAFF), STAFF)


def is_allowed(call: Callable[[Path], object], folder: Path, user: User = MEMBER) -> bool:
    with user.acting():
        try:
            call(folder)
        except (PermissionError, InterruptedError):
            return False
    return True


def check_beside(a: Path, b: Path, *works: Callable[[], object], user: User = MEMBER) -> None:
    (a / "d/sub").mkdir(parents=True)
    (a / "d/f").touch()
    os.setxattr(a / "d", "user.key", b"secret")
    os.chown(a / "d", BOB, user.group)
    is_done = shared_numbers(1)

    def keep_at(work: Callable[[], object]) -> None:
        while not is_done[0]:
            work()

    def check() -> None:
        try:
            for turn in range(TURNS):
                name, call = list(CALLS.items())[turn % len(CALLS)]
                (b / "d").chmod(0o770)
                # The kernel's own refusal by an old mode is final, and ends with its next reply.
                while not is_allowed(call, a / "d", user):
                    pass
                (b / "d").chmod(0o700)
                expect(is_allowed(call, a / "d", user), False, f"{name} in turn {turn}")
        finally:
            is_done[0] = 1

    together(check, *(partial(keep_at, work) for work in works))


def read_acl(folder: Path | int) -> None:
    """Without a lease, the daemon sends a notice for each."""
    with suppress(OSError):
        os.getxattr(folder, "system.posix_acl_default")


@case
def beside_reads_of_its_acl(a: Path, b: Path) -> None:
    check_beside(a, b, *[partial(read_acl, a / "d")] * 2, partial(os.utime, b / "d"))


@case
def beside_local_changes_of_its_times(a: Path, b: Path) -> None:
    check_beside(a, b, *[partial(read_acl, a / "d")] * 2, partial(os.utime, a / "d"))


@case
def a_refusal_leaves_working_directories_alone(a: Path, b: Path) -> None:
    def check() -> None:
        enter()
        expect(Path.cwd(), a / "d/sub", "getcwd")

    enter = cache(partial(os.chdir, a / "d/sub"))
    look = partial(is_allowed, CALLS["descent"], a / "d")
    check_beside(a, b, check, look, partial(read_acl, a / "d"), partial(os.utime, b / "d"))


@case
def a_refusal_leaves_a_mount_on_a_file_alone(a: Path, b: Path) -> None:
    @cache
    def cover() -> None:
        (a / "cover").write_text("cover")
        libc("unshare", CLONE_NEWNS)
        libc("mount", None, b"/", None, MS_REC | MS_PRIVATE, None)
        libc("mount", bytes(a / "cover"), bytes(a / "d/f"), None, MS_BIND, None)

    def check() -> None:
        cover()
        is_allowed(CALLS["lookup"], a / "d")
        expect((a / "d/f").read_text(), "cover", "the mounted file")

    look = partial(is_allowed, CALLS["lookup"], a / "d")
    check_beside(a, b, check, look, partial(read_acl, a / "d"), partial(os.utime, b / "d"))


@case
def beside_other_users_and_remote_changes(a: Path, b: Path) -> None:
    def change() -> None:
        (b / "d/other").touch()
        (b / "d/other").unlink()

    look = partial(is_allowed, CALLS["lookup"], a / "d")
    check_beside(a, b, look, look, change)


@contextmanager
def without_capabilities() -> Iterator[None]:
    """Runs the block as root, with an empty effective set."""
    header, sets = (ctypes.c_uint32 * 2)(CAPABILITY_VERSION, 0), (ctypes.c_uint32 * 6)()
    libc("capget", header, sets)
    libc("capset", header, (ctypes.c_uint32 * 6)(0, *sets[1:3], 0, *sets[4:]))
    try:
        yield
    finally:
        libc("capset", header, sets)


@case
def root_without_capabilities_loses_a_right_too(a: Path, b: Path) -> None:
    works = [*[partial(read_acl, a / "d")] * 2, partial(os.utime, b / "d")]
    check_beside(a, b, *works, user=User(without_capabilities, 0))


@case
def a_right_that_lasts_is_never_refused(a: Path, b: Path) -> None:
    """During `access`, a process has other ids or capabilities than `/proc` shows."""
    (a / "d/sub").mkdir(parents=True)
    os.chown(a / "d", BOB, STAFF)
    done = shared_numbers(2)

    def check(me: int, acting: Callable[[], AbstractContextManager[None]]) -> None:
        try:
            with acting():
                for turn in range(TURNS):
                    expect(os.access(a / "d/sub", os.F_OK), True, f"turn {turn}")
        finally:
            done[me] = 1

    @contextmanager
    def as_setuid_program() -> Iterator[None]:
        os.setgroups([STAFF])
        os.setresuid(ALICE, 0, 0)
        yield

    def change() -> None:
        while not all(done):
            for mode in 0o750, 0o770:
                (b / "d").chmod(mode)

    def watch() -> None:
        while not all(done):
            (a / "d").stat()

    checks = [partial(check, 0, as_setuid_program), partial(check, 1, without_capabilities)]
    together(*checks, change, watch)


@case
def a_right_ends_though_a_slow_thread_has_the_first_news(a: Path, b: Path) -> None:
    """That news is the reply to a change of times, in a directory whose rights were at rest."""
    core, state = {min(os.sched_getaffinity(0))}, shared_numbers(3)
    turns = range(TURNS // 2)
    for turn in turns:
        (b / str(turn)).mkdir()
        os.chown(b / str(turn), BOB, STAFF)
        (b / str(turn)).chmod(0o770)
    here, there = ([ro(mount / str(turn)) for turn in turns] for mount in (a, b))
    asked, answered = multiprocessing.Semaphore(0), multiprocessing.Semaphore(0)

    def touch_slowly() -> None:
        os.sched_setaffinity(0, core)
        os.nice(19)
        for fd in here:
            asked.acquire()
            state[1] = 1
            os.utime(fd)
            answered.release()

    def crowd_out() -> None:
        os.sched_setaffinity(0, core)
        while not state[2]:
            pass

    def disturb(fds: list[int], call: Callable[[int], object]) -> None:
        while not state[2]:
            call(fds[state[0]])

    def check() -> None:
        try:
            for turn in turns:
                expect(is_allowed(CALLS["opendir"], a / str(turn)), True, f"before turn {turn}")
                os.chmod(there[turn], 0o700)
                state[1] = 0
                asked.release()
                while not state[1]:
                    time.sleep(0.0002)
                time.sleep(0.002)
                state[0] = turn
                for _ in range(3):
                    expect(is_allowed(CALLS["opendir"], a / str(turn)), False, f"turn {turn}")
                answered.acquire()
        finally:
            state[2] = 1

    readers = [partial(disturb, here, read_acl)] * 2
    together(check, touch_slowly, crowd_out, *readers, partial(disturb, there, os.utime))


if __name__ == "__main__":
    sys.exit(main())
