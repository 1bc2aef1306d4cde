"""Modes, owners, ACLs and set-id bits bind on both mounts at once. Needs root."""

import errno
import os
import stat
import struct
import sys
from pathlib import Path

from cases import (
    ALICE,
    BOB,
    SMALL_AND_LARGE,
    STAFF,
    acting_as,
    case,
    expect,
    fallocate,
    main,
    refused,
    ro,
    rw,
)

ACCESS, DEFAULT = "system.posix_acl_access", "system.posix_acl_default"
CAPABILITY = "security.capability"
# Revision 2, permitting CAP_WAKE_ALARM.
SOME_CAPABILITY = struct.pack("<5I", 0x02000000, 0, 0, 1 << 3, 0)


def acl(owner: int, alice: int, group: int, mask: int, other: int) -> bytes:
    """An ACL with one named user, as the kernel encodes it."""
    entries = [(1, owner, -1), (2, alice, ALICE), (4, group, -1), (16, mask, -1), (32, other, -1)]
    return struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in entries)


def mode(path: Path) -> str:
    return f"{stat.S_IMODE(path.stat().st_mode):o}"


def can_read(user: int, path: Path) -> bool:
    with acting_as(user):
        try:
            os.close(ro(path))
        except PermissionError:
            return False
    return True


@case
def modes_and_owners_bind_at_once(a: Path, b: Path) -> None:
    (a / "d").mkdir()
    (a / "d/f").write_text("x")
    for here, there in [(a, b), (b, a), (a, a)] * 10:
        for name, shut, usual in ("d/f", 0o600, 0o644), ("d", 0o700, 0o755):
            expect(can_read(ALICE, there / "d/f"), True, f"before chmod of {name}")
            (here / name).chmod(shut)
            expect(can_read(ALICE, there / "d/f"), False, f"after chmod of {name}")
            os.chown(here / name, ALICE, -1)
            expect(can_read(ALICE, there / "d/f"), True, f"after chown of {name}")
            os.chown(here / name, 0, -1)
            (here / name).chmod(usual)


@case
def acls_bind_at_once(a: Path, b: Path) -> None:
    (a / "f").touch(0o600)
    for here, there in [(a, b), (b, a), (a, a)] * 10:
        expect(can_read(ALICE, there / "f"), False, "without an ACL")
        os.setxattr(here / "f", ACCESS, acl(6, 4, 0, 4, 0))
        expect(can_read(ALICE, there / "f"), True, "the named user")
        expect(can_read(BOB, there / "f"), False, "another user")
        expect(mode(there / "f"), "640", "the mask as the group bits")
        # The mode stays the same, so only the ACL itself can tell.
        os.setxattr(here / "f", ACCESS, acl(6, 0, 0, 4, 0))
        expect(can_read(ALICE, there / "f"), False, "after the entry was emptied")
        os.setxattr(here / "f", ACCESS, acl(6, 4, 0, 4, 0))
        (here / "f").chmod(0o610)
        expect(os.getxattr(there / "f", ACCESS), acl(6, 4, 0, 1, 0), "the mask after chmod")
        expect(can_read(ALICE, there / "f"), False, "masked")
        expect(os.listxattr(there / "f"), [ACCESS], "attribute names")
        os.removexattr(here / "f", ACCESS)
        with refused(errno.ENODATA):
            os.getxattr(there / "f", ACCESS)


@case
def acl_that_a_mode_can_say_is_not_kept(a: Path, b: Path) -> None:
    (a / "f").touch()
    entries = [(1, 7, -1), (4, 5, -1), (32, 1, -1)]
    plain = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in entries)
    os.setxattr(a / "f", ACCESS, plain)
    expect((mode(b / "f"), os.listxattr(b / "f")), ("751", []), "mode and attributes")
    with refused(errno.EACCES):
        os.setxattr(a / "f", DEFAULT, plain)
    with acting_as(ALICE), refused(errno.EPERM):
        os.setxattr(b / "f", ACCESS, acl(7, 7, 7, 7, 7))


@case
def default_acls_are_inherited(a: Path, b: Path) -> None:
    os.umask(0o077)
    (b / "before").touch(0o666)
    os.setxattr(a, DEFAULT, acl(7, 7, 5, 7, 0))
    (b / "f").touch(0o666)
    (b / "d").mkdir(0o777)
    os.mkfifo(b / "p", 0o640)
    (b / "l").symlink_to("f")
    (a / "d/deep").touch(0o644)
    modes = [mode(a / name) for name in ("before", "f", "d", "p", "d/deep")]
    expect(modes, ["600", "660", "770", "640", "640"], "modes, which ignore the umask")
    expect(os.getxattr(a / "f", ACCESS), acl(6, 7, 5, 6, 0), "a file's ACL")
    expect(os.getxattr(a / "d", DEFAULT), acl(7, 7, 5, 7, 0), "a directory's default")
    expect(os.listxattr(a / "f"), [ACCESS], "a file's attributes")
    expect(os.listxattr(a / "l", follow_symlinks=False), [], "a symlink's attributes")
    expect([can_read(user, b / "d/deep") for user in (ALICE, BOB)], [True, False], "readers")
    os.removexattr(a, DEFAULT)
    (b / "after").touch(0o666)
    expect((mode(a / "after"), os.listxattr(a / "after")), ("600", []), "without the default")


@case
def setgid_directories(a: Path, b: Path) -> None:
    a.chmod(0o777)
    (b / "before").touch()
    os.chown(a, 0, STAFF)
    a.chmod(0o2777)
    with acting_as(ALICE):
        (b / "d").mkdir()
        (b / "l").symlink_to("d")
        (b / "outsider").touch(0o2755)
    with acting_as(BOB, STAFF):
        (b / "member").touch(0o2755)
    for name, user in ("d", ALICE), ("l", ALICE), ("outsider", ALICE), ("member", BOB):
        found = (a / name).lstat()
        expect((found.st_uid, found.st_gid), (user, STAFF), f"owners of {name}")
    modes = [mode(a / name) for name in ("d", "outsider", "member")]
    expect(modes, ["2755", "755", "2755"], "modes")


@case
def sticky_directories(a: Path, b: Path) -> None:
    a.chmod(0o777)
    with acting_as(ALICE):
        (a / "hers").touch()
    with acting_as(BOB):
        (b / "his").touch()
    a.chmod(0o1777)
    with acting_as(BOB):
        with refused(errno.EPERM):
            (b / "hers").unlink()
        with refused(errno.EPERM):
            (b / "hers").rename(b / "taken")
        with refused(errno.EPERM):
            (b / "his").rename(b / "hers")
        (b / "his").unlink()
    os.chown(a, BOB, -1)
    with acting_as(BOB):
        (b / "hers").unlink()
    expect(os.listdir(a), [], "listing")


def change(how: str, path: Path, fd: int) -> None:
    match how:
        case "write":
            os.pwrite(fd, b"x", 0)
        case "shrink":
            os.ftruncate(fd, 10)
        case "grow":
            os.ftruncate(fd, 6 << 20)
        case "fallocate":
            fallocate(fd, 0, 0, 6 << 20)
        case "O_TRUNC":
            os.close(os.open(path, os.O_WRONLY | os.O_TRUNC))


CHANGES = ["write", "shrink", "grow", "fallocate", "O_TRUNC"]


@case
def changing_data_clears_setid(a: Path, b: Path) -> None:
    for size in SMALL_AND_LARGE:
        for how in CHANGES:
            (a / "f").write_bytes(bytes(size))
            # Opened and written first, so that the bits arrive behind the writer's back.
            fd = rw(b / "f")
            os.pwrite(fd, b"x", 0)
            (a / "f").chmod(0o6777)
            with acting_as(ALICE):
                change(how, b / "f", fd)
            expect([mode(a / "f"), mode(b / "f")], ["777"] * 2, f"{how} by a user, {size} bytes")
            (a / "f").chmod(0o6777)
            change(how, b / "f", fd)
            expect(mode(a / "f"), "6777", f"{how} by root, {size} bytes")
            os.close(fd)
            (a / "f").unlink()


@case
def chown_clears_setid(a: Path, b: Path) -> None:
    (a / "f").touch()
    (a / "d").mkdir()
    for name, before, after in ("f", 0o6755, "755"), ("f", 0o6745, "2745"), ("d", 0o6755, "6755"):
        (a / name).chmod(before)
        os.chown(b / name, ALICE, STAFF)
        expect(mode(a / name), after, f"{name} with mode {before:o}")
    (a / "f").chmod(0o2755)
    with acting_as(ALICE):
        os.setxattr(b / "f", ACCESS, acl(7, 7, 5, 5, 5))
    expect(mode(a / "f"), "755", "an ACL set from outside the group")


@case
def changes_clear_capabilities(a: Path, b: Path) -> None:
    for size in SMALL_AND_LARGE:
        for how in [*CHANGES, "chown"]:
            (a / "f").write_bytes(bytes(size))
            fd = rw(b / "f")
            os.pwrite(fd, b"x", 0)
            os.setxattr(a / "f", CAPABILITY, SOME_CAPABILITY)
            expect(os.getxattr(a / "f", CAPABILITY), SOME_CAPABILITY, "the capability")
            if how == "chown":
                os.chown(b / "f", ALICE, -1)
            change(how, b / "f", fd)
            expect(os.listxattr(a / "f"), [], f"attributes after {how}, {size} bytes")
            os.close(fd)
            (a / "f").unlink()


@case
def open_files_outlive_their_permissions(a: Path, b: Path) -> None:
    a.chmod(0o777)
    with acting_as(ALICE):
        fd = os.open(a / "f", os.O_RDWR | os.O_CREAT, 0o400)
        (b / "f").chmod(0)
        os.pwrite(fd, b"y" * 100_000, 0)
        os.ftruncate(fd, 70_000)
        expect(os.pread(fd, 100_000, 0), b"y" * 70_000, "through the descriptor")
        with refused(errno.EACCES):
            rw(b / "f", os.O_TRUNC)
    expect((b / "f").read_bytes(), b"y" * 70_000, "as root")


@case
def trusted_attributes_are_for_root(a: Path, b: Path) -> None:
    (a / "f").touch()
    os.setxattr(a / "f", "trusted.t", b"1")
    os.setxattr(a / "f", "user.u", b"2")
    expect(sorted(os.listxattr(b / "f")), ["trusted.t", "user.u"], "names for root")
    with acting_as(ALICE):
        expect(os.listxattr(b / "f"), ["user.u"], "names for a user")
        with refused(errno.ENODATA):
            os.getxattr(b / "f", "trusted.t")
        with refused(errno.EACCES):
            os.setxattr(b / "f", "user.u", b"3")


@case
def device_nodes(a: Path, b: Path) -> None:
    for name, kind, major, minor in ("c", stat.S_IFCHR, 1, 3), ("b", stat.S_IFBLK, 4095, 0xFFFFF):
        os.mknod(a / name, kind | 0o640, os.makedev(major, minor))
        found = (b / name).stat()
        expect((found.st_mode, found.st_rdev), (kind | 0o640, os.makedev(major, minor)), name)


if __name__ == "__main__":
    sys.exit(main())
