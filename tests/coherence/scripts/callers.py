"""A change is checked against the inode as it is when the change is made. Needs root.

The cases on queued changes need a third mount, and the cluster of $PLAIT_CONFIG.
"""

import contextlib
import ctypes
import errno
import os
import struct
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from cases import (
    ALICE,
    BOB,
    CASES,
    LIBC,
    MIB,
    STAFF,
    Child,
    acting_as,
    case,
    eventually,
    expect,
    libc,
    main,
    refused,
    ro,
    rw,
    together,
)
from meter import Meter, cluster, stopped
from permissions import ACCESS, CHANGES, acl, change, mode

# The import above brought the cases of that script along.
CASES.clear()

CLONE_NEWUSER, PR_SET_DUMPABLE = 0x10000000, 4
CAP_FOWNER = 3
# The first of the ids that a user namespace gets besides its maker's.
SUBORDINATE = 200_000
# In seconds. A mount expects the kernel to have taken a reply in sooner.
LONGER_THAN_ANY_REPLY = 2.5

# Each acts through a descriptor, so the kernel does not look at the inode again.
OWNERS_CHANGES: dict[str, Callable[[int], None]] = {
    "chmod": lambda fd: os.fchmod(fd, 0o4777),
    "chgrp": lambda fd: os.fchown(fd, -1, ALICE),
    "chown": lambda fd: os.fchown(fd, ALICE, -1),
    "utimes": lambda fd: os.utime(fd, (1, 1)),
    "acl": lambda fd: os.setxattr(fd, ACCESS, acl(7, 7, 7, 7, 7)),
}


def keep_only(*capabilities: int) -> None:
    """Makes these the effective capabilities of a process that is permitted them."""
    header = ctypes.create_string_buffer(struct.pack("Ii", 0x20080522, 0))
    sets = (ctypes.c_uint32 * 6)()
    libc("capget", header, sets)
    sets[0], sets[3] = sum(1 << bit for bit in capabilities), 0
    libc("capset", header, sets)


def as_root_of_a_namespace(job: Callable[[], None]) -> None:
    """Runs the job as Alice, in a user namespace that also maps a thousand other ids."""

    def enter() -> None:
        os.setgroups([])
        os.setgid(ALICE)
        os.setuid(ALICE)
        libc("unshare", CLONE_NEWUSER)
        LIBC.prctl(PR_SET_DUMPABLE, 1)
        os.write(entered, b"x")
        os.read(mapped, 1)
        job()

    (waiting, entered), (mapped, go) = os.pipe(), os.pipe()
    child = Child(enter)
    os.close(entered)
    if os.read(waiting, 1):
        for kind in "uid", "gid":
            Path(f"/proc/{child.pid}/{kind}_map").write_text(f"0 {ALICE} 1\n1 {SUBORDINATE} 999\n")
        os.write(go, b"x")
    child.result()


@case
def former_owner_changes_nothing(a: Path, b: Path) -> None:
    for name, attempt in OWNERS_CHANGES.items():
        fd = rw(a / name)
        os.fchown(fd, ALICE, STAFF)
        os.chown(b / name, 0, 0)
        before = (b / name).stat()
        with acting_as(ALICE), refused(errno.EPERM):
            attempt(fd)
        expect((b / name).stat(), before, f"after {name}")


@case
def chmod_keeps_setgid_only_for_the_present_group(a: Path, b: Path) -> None:
    for groups, wanted in ([STAFF], "755"), ([STAFF, BOB], "2755"):
        fd = rw(a / wanted)
        os.fchown(fd, ALICE, STAFF)
        os.chown(b / wanted, -1, BOB)
        with acting_as(ALICE, *groups):
            os.fchmod(fd, 0o2755)
        expect(mode(b / wanted), wanted, f"in groups {groups}")


@case
def root_has_only_its_capabilities(a: Path, b: Path) -> None:
    fd = rw(a / "f")
    os.chown(b / "f", ALICE, ALICE)
    keep_only()
    with refused(errno.EPERM):
        os.fchmod(fd, 0o600)
    keep_only(CAP_FOWNER)
    os.fchmod(fd, 0o666)
    expect(mode(b / "f"), "666", "with the capability")
    os.fchmod(fd, 0o4666)
    change("fallocate", a / "f", fd)
    expect(mode(b / "f"), "666", "after a fallocate without CAP_FSETID")


@case
def capabilities_end_with_their_namespace(a: Path, b: Path) -> None:
    def inside() -> None:
        os.fchmod(kept, 0o2755)
        os.setxattr(kept, ACCESS, acl(7, 7, 5, 5, 5).replace(struct.pack("<i", ALICE), bytes(4)))
        with refused(errno.EPERM):
            os.fchmod(taken, 0o4777)

    kept, taken = rw(a / "kept"), rw(a / "taken")
    for fd in kept, taken:
        os.fchown(fd, SUBORDINATE, SUBORDINATE)
    os.chown(b / "kept", SUBORDINATE + 1, SUBORDINATE + 1)
    os.chown(b / "taken", 0, 0)
    as_root_of_a_namespace(inside)
    expect([mode(b / "kept"), mode(b / "taken")], ["2755", "644"], "modes")


@case
def groups_count_after_another_node_changes_the_mode(a: Path, b: Path) -> None:
    for before in 0o755, 0o777:
        folder = f"{before:o}"
        (a / folder).mkdir(before)
        (a / folder / "old").touch()
        for name, rights in (folder, 0o770), (f"{folder}/old", 0o660):
            os.chown(b / name, BOB, STAFF)
            (b / name).chmod(rights)
        with acting_as(ALICE, STAFF):
            (a / folder / "d").mkdir()
            os.close(rw(a / folder / "old", os.O_TRUNC))
            os.utime(a / folder / "old")
            os.setxattr(a / folder / "old", "user.u", b"1")
            os.link(a / folder / "old", a / folder / "d/link")
            (a / folder / "old").rename(a / folder / "new")
            (a / folder / "new").unlink()
            os.chown(a / folder / "d", -1, STAFF)
        expect(os.listdir(b / folder), ["d"], "what is left")


@case
def writers_outside_the_group_clear_setgid(a: Path, b: Path) -> None:
    for how in CHANGES:
        for groups, wanted in ([], "666"), ([STAFF], "2666"):
            (a / "f").write_bytes(bytes(100))
            os.chown(a / "f", 0, STAFF)
            fd = rw(b / "f")
            os.pwrite(fd, b"x", 0)
            (a / "f").chmod(0o2666)
            with acting_as(ALICE, *groups):
                change(how, b / "f", fd)
            expect([mode(a / "f"), mode(b / "f")], [wanted] * 2, f"{how} in groups {groups}")
            os.close(fd)
    os.chown(a / "f", ALICE, STAFF)
    (a / "f").chmod(0o2666)
    with acting_as(ALICE):
        os.chown(b / "f", -1, ALICE)
    expect(mode(a / "f"), "666", "after a chgrp from outside the group")


@case
def chown_that_names_nobody_clears_setid(a: Path, b: Path) -> None:
    (a / "f").touch()
    (a / "f").chmod(0o6777)
    with acting_as(ALICE), refused(errno.EPERM):
        os.chown(b / "f", -1, -1)
    os.chown(b / "f", -1, -1)
    expect(mode(a / "f"), "777", "after root's chown")


@case
def revoked_acl_ends_whatever_the_kernel_has(a: Path, b: Path) -> None:
    (b / "d").mkdir()
    (b / "d/x").touch()
    folder = ro(a / "d")
    os.setxattr(b / "d", ACCESS, acl(7, 5, 5, 5, 0))
    with acting_as(ALICE):
        os.stat("x", dir_fd=folder)
    os.setxattr(b / "d", ACCESS, acl(7, 0, 5, 5, 0))
    expect(os.getxattr(folder, ACCESS), acl(7, 0, 5, 5, 0), "the ACL through a descriptor")
    os.setxattr(b / "d", ACCESS, acl(7, 5, 5, 5, 0))
    with acting_as(ALICE):
        os.stat("x", dir_fd=folder)
    os.setxattr(b / "d", ACCESS, acl(7, 0, 5, 5, 0))
    (b / "d").rename(b / "e")
    (a / "e").stat()
    with acting_as(ALICE), refused(errno.EACCES):
        os.stat("x", dir_fd=folder)


@case
def revoked_right_ends_while_the_kernel_drops_replies(a: Path, b: Path) -> None:
    """It drops them all during a fallocate, which here waits for a third node to hear of it."""
    os.close(rw(a / "f"))
    (a / "f").chmod(0o644)
    meter = Meter()
    meter.settled(a)
    ro(cluster() / "mnt2" / a.name / "f")
    fd = rw(a / "f")
    with stopped("mnt2"):
        growing = Child(os.posix_fallocate, fd, 0, MIB)
        eventually(lambda: (b / "f").stat().st_size == MIB, "the fallocate is made")
        meter.settled(a)
        (b / "f").chmod(0o600)
        until = time.monotonic() + LONGER_THAN_ANY_REPLY
        while time.monotonic() < until:
            with acting_as(ALICE), refused(errno.EACCES):
                ro(a / "f")
        expect(growing.ends_within(0), False, "the fallocate has ended")
    growing.result()


def lose_to_chmod(meter: Meter, a: Path, b: Path, name: str, job: Callable[[], None]) -> None:
    """Alice's kernel allows the job while a chmod waits for a third node, so it comes second."""

    def as_alice() -> None:
        with acting_as(ALICE), refused(errno.EACCES, errno.EPERM):
            job()

    third = cluster() / "mnt2" / a.name
    meter.settled(a)
    for mount in a, b, third:
        (mount / name).stat()
    recalls = meter.stats(a)["recalls"]
    with stopped("mnt2"):
        chmod = Child(os.chmod, b / name, 0o755)
        eventually(lambda: meter.stats(a)["recalls"] > recalls, "the chmod reaches the MDS")
        late = Child(as_alice)
        meter.settled(a)
    chmod.result()
    late.result()
    (b / name).chmod(0o777)


@case
def queued_changes_meet_the_new_mode(a: Path, b: Path) -> None:
    meter = Meter()
    os.umask(0)
    a.chmod(0o777)
    for folder in "d", "moved", "there":
        (a / folder).mkdir()
    for file in "d/f", "f":
        (a / file).touch()
    jobs: list[tuple[str, Callable[[], None]]] = [
        ("d", (a / "d/new").mkdir),
        ("d", (a / "d/f").unlink),
        ("d", lambda: os.link(a / "f", a / "d/new")),
        ("d", lambda: os.rename(a / "f", a / "d/new")),
        ("d", lambda: os.rename(a / "d/f", a / "new")),
        ("moved", lambda: os.rename(a / "moved", a / "there/moved")),
        ("f", lambda: os.utime(a / "f")),
        ("f", lambda: os.setxattr(a / "f", "user.u", b"1")),
        ("f", lambda: os.truncate(a / "f", 5)),
    ]
    for name, job in jobs:
        lose_to_chmod(meter, a, b, name, job)
    expect((os.listdir(b / "d"), (b / "f").stat().st_size), (["f"], 0), "names and size")


@case
def racing_creates_in_a_sticky_directory_succeed_or_are_denied(a: Path, b: Path) -> None:
    def use(user: int, path: Path) -> None:
        with acting_as(user):
            for _ in range(1000):
                with contextlib.suppress(PermissionError):
                    os.close(os.open(path, os.O_CREAT | os.O_RDWR, 0o600))
                    path.unlink()

    a.chmod(0o1777)
    together(partial(use, ALICE, a / "f"), partial(use, BOB, b / "f"))


if __name__ == "__main__":
    sys.exit(main())
