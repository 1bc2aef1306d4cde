"""A right to a directory ends at once on a node whose kernel drops replies. Needs root."""

import os
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from pathlib import Path

from cases import ALICE, STAFF, acting_as, case, expect, main, shared_numbers, together

TURNS = int(os.environ.get("PLAIT_TEST_SIZE_TURNS", "600"))
CALLS: dict[str, Callable[[Path], object]] = {
    "lookup": lambda folder: (folder / "f").stat(),
    "descent": lambda folder: (folder / "sub").stat(),
    "opendir": lambda folder: os.close(os.open(folder, os.O_RDONLY)),
    "getxattr": lambda folder: os.getxattr(folder, "user.key"),
    "create": lambda folder: (folder / "own").touch(),
}


def is_allowed(call: Callable[[Path], object], folder: Path) -> bool:
    with acting_as(ALICE, STAFF):
        try:
            call(folder)
        except (PermissionError, InterruptedError):
            return False
    return True


def check_beside(a: Path, b: Path, *works: Callable[[], object]) -> None:
    """The right comes from a supplementary group, which no request names."""
    (a / "d/sub").mkdir(parents=True)
    (a / "d/f").touch()
    os.setxattr(a / "d", "user.key", b"secret")
    os.chown(a / "d", -1, STAFF)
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
                while not is_allowed(call, a / "d"):
                    pass
                (b / "d").chmod(0o700)
                expect(is_allowed(call, a / "d"), False, f"{name} in turn {turn}")
        finally:
            is_done[0] = 1

    together(check, *(partial(keep_at, work) for work in works))


def read_acl(folder: Path) -> None:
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
def beside_other_users_and_remote_changes(a: Path, b: Path) -> None:
    def change() -> None:
        (b / "d/other").touch()
        (b / "d/other").unlink()

    look = partial(is_allowed, CALLS["lookup"], a / "d")
    check_beside(a, b, look, look, change)


if __name__ == "__main__":
    sys.exit(main())
