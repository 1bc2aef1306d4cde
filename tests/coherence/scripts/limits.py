"""Where Plait differs from a local disk: its limits, and the errno for what it does not do."""

import errno
import fcntl
import os
import sys
import termios
from pathlib import Path

from cases import KIB, case, expect, fallocate, libc, main, refused, rw

COLLAPSE_RANGE, ZERO_RANGE, INSERT_RANGE = 0x08, 0x10, 0x20
FICLONE, FS_IOC_FIEMAP, FS_IOC_SETFLAGS = 0x40049409, 0xC020660B, 0x40086602
AT_FDCWD, RENAME_WHITEOUT = -100, 4


@case
def unsupported_calls_are_refused(a: Path, b: Path) -> None:
    data = os.urandom(256 * KIB)
    (a / "f").write_bytes(data)
    fd = rw(a / "f")
    for mode in COLLAPSE_RANGE, INSERT_RANGE:
        with refused(errno.EOPNOTSUPP):
            fallocate(fd, mode, 0, 64 * KIB)
    with refused(errno.EINVAL):
        libc("renameat2", AT_FDCWD, bytes(a / "f"), AT_FDCWD, bytes(a / "g"), RENAME_WHITEOUT)
    with refused(errno.EOPNOTSUPP):
        fcntl.ioctl(rw(a / "clone"), FICLONE, fd)
    with refused(errno.EOPNOTSUPP):
        fcntl.ioctl(fd, FS_IOC_FIEMAP, bytes(32))
    with refused(errno.ENOTTY, errno.EOPNOTSUPP):
        fcntl.ioctl(fd, FS_IOC_SETFLAGS, (0x10).to_bytes(8, sys.byteorder))
    with refused(errno.ENOTTY):
        fcntl.ioctl(fd, termios.TCGETS, bytes(64))
    for name in "unknown.k", "system.nfs4_acl":
        with refused(errno.EOPNOTSUPP):
            os.setxattr(fd, name, b"v")
    expect((b / "f").read_bytes(), data, "the file after all that")
    # One refusal must not make the kernel give up on the whole call.
    fallocate(fd, 0, 0, 300 * KIB)
    os.setxattr(fd, "user.k", b"v")
    libc("renameat2", AT_FDCWD, bytes(a / "f"), AT_FDCWD, bytes(a / "g"), 1)


@case
def zeroing_works_or_is_refused(a: Path, b: Path) -> None:
    fd, wanted = rw(a / "f"), b"x" * 10 + bytes(200 * KIB)
    os.write(fd, b"x" * 100 * KIB)
    try:
        fallocate(fd, ZERO_RANGE, 10, 200 * KIB)
    except OSError as error:
        expect(error.errno, errno.EOPNOTSUPP, "errno")
        wanted = b"x" * 100 * KIB
    expect((b / "f").read_bytes(), wanted, "content")


@case
def largest_extended_attribute(a: Path, b: Path) -> None:
    (a / "f").touch()
    value = os.urandom(64 * KIB)
    os.setxattr(a / "f", "user.k", value)
    expect(os.getxattr(b / "f", "user.k"), value, "value")


@case
def attribute_names_stay_listable(a: Path, b: Path) -> None:
    """Linux cannot list more than 64 KiB of names."""
    (a / "f").touch()
    names = []
    with refused(errno.ENOSPC, errno.E2BIG):
        for n in range(300):
            os.setxattr(a / "f", f"user.{n:0250}", b"")
            names.append(f"user.{n:0250}")
    expect(sorted(os.listxattr(b / "f")), names, "names")


@case
def largest_offset_works_or_is_refused(a: Path, b: Path) -> None:
    fd, offset = rw(a / "f"), (1 << 63) - 2
    try:
        os.pwrite(fd, b"x", offset)
        os.fsync(fd)
    except OSError as error:
        expect(error.errno, errno.EFBIG, "errno")
        expect((b / "f").stat().st_size, 0, "size")
    else:
        expect(os.pread(rw(b / "f"), 1, offset), b"x", "the last byte")


if __name__ == "__main__":
    sys.exit(main())
