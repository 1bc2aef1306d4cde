"""A right to a directory ends at once on a node whose kernel drops replies. Needs root."""

import os
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

from cases import ALICE, STAFF, acting_as, case, expect, main, shared_numbers, together

TURNS = int(os.environ.get("PLAIT_TEST_SIZE_TURNS", "600"))
CALLS: dict[str, Callable[[Path], object]] = {
    "lookup": lambda folder: (folder / "f").stat(),
    "opendir": lambda folder: os.close(os.open(folder, os.O_RDONLY)),
    "getxattr": lambda folder: os.getxattr(folder, "user.key"),
    "create": lambda folder: (folder / "own").touch(),
}


def is_allowed(call: Callable[[Path], object], folder: Path) -> bool:
    with acting_as(ALICE, STAFF):
        try:
            call(folder)
        except PermissionError:
            return False
    return True


def check_beside(a: Path, b: Path, *works: Callable[[], object]) -> None:
    """The right comes from a supplementary group, which no request names."""
    (a / "d").mkdir()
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


@case
def beside_reads_of_its_acl(a: Path, b: Path) -> None:
    """Without a lease, the daemon sends a notice for each."""

    def read() -> None:
        with suppress(OSError):
            os.getxattr(a / "d", "system.posix_acl_default")

    check_beside(a, b, read, read, partial(os.utime, b / "d"))


@case
def beside_other_users_and_remote_changes(a: Path, b: Path) -> None:
    def change() -> None:
        (b / "d/other").touch()
        (b / "d/other").unlink()

    look = partial(is_allowed, CALLS["lookup"], a / "d")
    check_beside(a, b, look, look, change)


if __name__ == "__main__":
    sys.exit(main())
