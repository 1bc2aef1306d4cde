"""Takes room by one route, file after file, and prints what stopped it: quota_routes.py ROUTE."""

import errno
import os
import struct
import sys
from collections.abc import Callable

KIB = 1 << 10
FILES = 200


def truncate(fd: int, _: str) -> None:
    os.ftruncate(fd, 64 * KIB)
    os.write(fd, b"x" * 64 * KIB)


def sparse(fd: int, _: str) -> None:
    os.pwrite(fd, b"x", 60 * KIB)


def scattered(fd: int, _: str) -> None:
    """Each byte takes a block of its own."""
    for block in range(32, 1000):
        os.pwrite(fd, b"x", block * 4 * KIB)


def promotion(fd: int, _: str) -> None:
    """The holes that were paid for in the MDS are not there in an object."""
    os.ftruncate(fd, 64 * KIB)
    os.pwrite(fd, b"x", 64 * KIB)
    os.fsync(fd)
    os.pwrite(fd, b"x" * 64 * KIB, 0)


def fallocate(fd: int, _: str) -> None:
    os.write(fd, b"x")
    os.posix_fallocate(fd, 8 * KIB, 1)


def xattr(fd: int, _: str) -> None:
    os.setxattr(fd, "user.a", b"x" * 16 * KIB)


def acl(fd: int, _: str) -> None:
    anyone = 0xFFFFFFFF
    users = [(0x02, 4, uid) for uid in range(1, 500)]
    entries = [(0x01, 6, anyone), *users, (0x04, 4, anyone), (0x10, 4, anyone), (0x20, 4, anyone)]
    value = struct.pack("<I", 2) + b"".join(struct.pack("<HHI", *entry) for entry in entries)
    os.setxattr(fd, "system.posix_acl_access", value)


def symlink(_: int, name: str) -> None:
    os.symlink("x" * 4000, name + ".link")


def promised(fd: int, name: str) -> None:
    """Writes that are still in the client's memory have taken room that an xattr wants."""
    os.write(fd, b"x" * 16 * KIB)
    os.mknod(name + ".other")
    os.setxattr(name + ".other", "user.a", b"x" * 16 * KIB)


def main() -> None:
    route: Callable[[int, str], None] = globals()[sys.argv[1]]
    try:
        # Every file stays open, and so keeps what it has been promised.
        for name in map(str, range(FILES)):
            route(os.open(name, os.O_RDWR | os.O_CREAT), name)
    except OSError as error:
        print(errno.errorcode[error.errno or 0])


main()
