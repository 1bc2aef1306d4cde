"""Names, times and extended attributes, across two mounts."""

import errno
import os
import socket
import stat
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

from cases import (
    SMALL_AND_LARGE,
    Child,
    at_least,
    case,
    eventually,
    expect,
    libc,
    main,
    refused,
    ro,
    rw,
    shared_numbers,
    together,
)

AT_FDCWD, AT_SYMLINK_FOLLOW = -100, 0x400
NOREPLACE, EXCHANGE = 1, 2
LONG_AGO = 1_000_000_000_123_456_789


def rename(old: Path, new: Path, flags: int) -> None:
    libc("renameat2", AT_FDCWD, bytes(old), AT_FDCWD, bytes(new), flags)


def name_descriptor(fd: int, path: Path) -> None:
    libc("linkat", AT_FDCWD, b"/proc/self/fd/%d" % fd, AT_FDCWD, bytes(path), AT_SYMLINK_FOLLOW)


@case
def extended_attributes(a: Path, b: Path) -> None:
    (a / "f").touch()
    (a / "d").mkdir()
    for here, there in (a / "f", b / "f"), (b / "d", a / "d"), (a / "f", a / "f"):
        for key in "user.k", "user." + "n" * 250, os.fsdecode(b"user.\xff\n"):
            expect(os.listxattr(there), [], "names at first")
            with refused(errno.ENODATA):
                os.getxattr(there, key)
            with refused(errno.ENODATA):
                os.setxattr(there, key, b"v", os.XATTR_REPLACE)
            for value in b"", b"\0\xff", os.urandom(3000), b"short":
                os.setxattr(here, key, value)
                expect(os.getxattr(there, key), value, "value")
            expect(os.listxattr(there), [key], "names")
            with refused(errno.EEXIST):
                os.setxattr(there, key, b"v", os.XATTR_CREATE)
            with refused(errno.ERANGE):
                libc("getxattr", bytes(there), os.fsencode(key), bytes(3), 2)
            with refused(errno.ERANGE):
                libc("listxattr", bytes(there), bytes(3), 2)
            os.removexattr(here, key)
            with refused(errno.ENODATA):
                os.removexattr(there, key)


@case
def names_of_any_bytes(a: Path, b: Path) -> None:
    raw = [bytes([byte]) for byte in range(1, 256) if byte not in b"./"]
    raw += [b"...", b"-rf", b"a\nb", b" x ", b"\xff" * 255, "\u00e9".encode(), "e\u0301".encode()]
    names = [os.fsdecode(name) for name in raw]
    for name in names:
        (a / name).write_bytes(os.fsencode(name))
    expect(sorted(os.listdir(b)), sorted(names), "listing")
    for name in names:
        expect((b / name).read_bytes(), os.fsencode(name), "content")
    for call in Path.touch, Path.mkdir, Path.stat, (a / "a").rename:
        with refused(errno.ENAMETOOLONG):
            call(a / ("n" * 256))
    expect(os.statvfs(b).f_namemax, 255, "the limit by statvfs")
    target = os.fsdecode(b"\xfe/" * 2047 + b"x")
    os.symlink(target, a / "link")
    expect((os.readlink(b / "link"), (b / "link").lstat().st_size), (target, 4095), "symlink")


@case
def fifos_and_sockets(a: Path, b: Path) -> None:
    os.mkfifo(a / "p")
    expect(stat.S_ISFIFO((b / "p").stat().st_mode), True, "a FIFO")
    passed = together(lambda: (b / "p").write_text("hi"), (b / "p").read_text)
    expect("hi" in passed, True, "the FIFO carries data within a mount")
    os.chdir(a)
    with socket.socket(socket.AF_UNIX) as server, socket.socket(socket.AF_UNIX) as client:
        server.bind("s")
        server.listen()
        client.connect("s")
    expect(stat.S_ISSOCK((b / "s").stat().st_mode), True, "a socket")


@case
def nanosecond_times(a: Path, b: Path) -> None:
    (a / "f").touch()
    (a / "d").mkdir()
    (a / "l").symlink_to("nowhere")
    for name in "f", "d", "l":
        for stamp in LONG_AGO, 0, -86_400_000_000_001, (1 << 32) * 10**9 + 999_999_998:
            os.utime(a / name, ns=(stamp, stamp + 1), follow_symlinks=False)
            found = (b / name).lstat()
            expect((found.st_atime_ns, found.st_mtime_ns), (stamp, stamp + 1), f"times of {name}")


@case
def writes_move_mtime_and_ctime(a: Path, b: Path) -> None:
    for size in SMALL_AND_LARGE:
        (a / "f").write_bytes(bytes(size))
        writer = rw(a / "f")
        for shared in False, True:
            other = rw(b / "f") if shared else None
            os.utime(b / "f", ns=(LONG_AGO, LONG_AGO))
            before = (b / "f").stat()
            expect(before.st_mtime_ns, LONG_AGO, "mtime as set")
            # Longer than a tick of the clock that a local filesystem uses.
            time.sleep(0.02)
            os.pwrite(writer, b"x", 5)
            seen = [(mount / "f").stat() for mount in (b, a)]
            what = f"{size} bytes, open on {1 + shared} mounts"
            expect(seen[0].st_mtime_ns > before.st_ctime_ns, True, f"mtime moved, {what}")
            expect(seen[0].st_ctime_ns > before.st_ctime_ns, True, f"ctime moved, {what}")
            expect(seen[1].st_mtime_ns, seen[0].st_mtime_ns, f"the mounts agree, {what}")
            if other is not None:
                os.close(other)
        os.close(writer)
        expect((b / "f").stat().st_mtime_ns, seen[0].st_mtime_ns, f"mtime after close, {size}")


@case
def directory_changes_move_its_times_and_links(a: Path, b: Path) -> None:
    steps: list[tuple[Callable[[], object], int]] = [
        ((a / "f").touch, 2),
        ((a / "d").mkdir, 3),
        (partial((a / "f").rename, a / "d/f"), 3),
        (partial(os.link, a / "d/f", a / "g"), 3),
        ((a / "g").unlink, 3),
    ]
    for n, (step, links) in enumerate(steps):
        os.utime(a, ns=(LONG_AGO, LONG_AGO))
        expect(b.stat().st_mtime_ns, LONG_AGO, "mtime as set")
        step()
        expect((b.stat().st_mtime_ns > LONG_AGO, b.stat().st_nlink), (True, links), f"step {n}")


@case
def cached_reads_advance_atime(a: Path, b: Path) -> None:
    def moved(mount: Path) -> bool:
        return (mount / "f").stat().st_atime_ns > LONG_AGO

    for size in SMALL_AND_LARGE:
        (a / "f").write_bytes(bytes(size))
        (b / "f").read_bytes()
        # Set by the reader, which so keeps what it has cached.
        os.utime(b / "f", ns=(LONG_AGO, LONG_AGO))
        os.close(ro(b / "f"))
        expect([moved(a), moved(b)], [False, False], "atime after a mere open")
        (b / "f").read_bytes()
        expect(moved(b), True, "atime on the reader's mount")
        eventually(partial(moved, a), "atime reaches the other mount")
        first = (b / "f").stat()
        (b / "f").read_bytes()
        expect((b / "f").stat().st_atime_ns, first.st_atime_ns, "atime after another read")
        expect(first.st_mtime_ns, LONG_AGO, "mtime")


@case
def rename_without_replacing(a: Path, b: Path) -> None:
    def race(mount: Path, me: str) -> list[int]:
        won = []
        for n in range(200):
            (mount / me).write_text(me)
            try:
                rename(mount / me, mount / str(n), NOREPLACE)
                won.append(n)
            except FileExistsError:
                continue
            expect((mount / str(n)).read_text(), me, "the winner's file")
        return won

    first, second = together(lambda: race(a, "a"), lambda: race(b, "b"))
    expect(sorted(first + second), list(range(200)), "one winner for each name")


@case
def rename_exchanging(a: Path, b: Path) -> None:
    (a / "p/x").mkdir(parents=True)
    (a / "p/x/inner").touch()
    (a / "q").mkdir()
    (a / "q/x").write_text("file")
    holder, other = "p", "q"
    for here, there in [(a, b), (b, a)] * 10:
        rename(here / "p/x", here / "q/x", EXCHANGE)
        holder, other = other, holder
        expect(os.listdir(there / holder / "x"), ["inner"], "the directory")
        expect((there / other / "x").read_text(), "file", "the file")
        expect([(there / name).stat().st_nlink for name in (holder, other)], [3, 2], "link counts")
    with refused(errno.ENOENT):
        rename(a / "p/x", a / "missing", EXCHANGE)
    with refused(errno.EINVAL):
        rename(a / "p", a / "p/x", EXCHANGE)


@case
def old_directory_names_go_at_once(a: Path, b: Path) -> None:
    (a / "top/old/sub").mkdir(parents=True)
    (a / "top/gone").mkdir()
    (a / "top/old/sub/f").write_text("x")
    # The kernel is allowed to keep only names that have stood for a while.
    time.sleep(3)
    expect([(b / "top/old/sub/f").exists(), (b / "top/gone").exists()], [True] * 2, "at first")
    os.chdir(b / "top/old/sub")
    (a / "top/gone").rmdir()
    expect((b / "top/gone").exists(), False, "a removed directory")
    (a / "top/old").rename(a / "top/new")
    expect((b / "top/old/sub/f").exists(), False, "the old path")
    expect(Path("f").read_text(), "x", "a file in the working directory")
    expect((b / "top/new/sub/f").read_text(), "x", "the new path")


@case
def crossed_renames_make_no_loop(a: Path, b: Path) -> None:
    def tuck(mount: Path, inner: str, outer: str) -> None:
        for _ in range(200):
            try:
                (mount / inner).rename(mount / outer / inner)
            except OSError as error:
                # The kernel gives the last two when it finds a directory in a new place.
                if error.errno not in (errno.ENOENT, errno.EINVAL, errno.ESTALE, errno.ELOOP):
                    raise
            else:
                (mount / outer / inner).rename(mount / inner)

    (a / "x").mkdir()
    (a / "y").mkdir()
    together(lambda: tuck(a, "x", "y"), lambda: tuck(b, "y", "x"))
    expect(sorted(os.listdir(a)), ["x", "y"], "both are still in the tree")


@case
def one_node_claims_each_file_by_renaming_it(a: Path, b: Path) -> None:
    def claim(mount: Path, me: int) -> int:
        waiting, taken, won = ro(mount / "waiting"), ro(mount / "taken"), 0
        for n in range(files):
            os.write(pipes[me][1], b"x")
            os.read(pipes[1 - me][0], 1)
            with suppress(FileNotFoundError):
                if n % 2:
                    os.rename(str(n), str(n), src_dir_fd=waiting, dst_dir_fd=taken)
                else:
                    os.rename(mount / f"waiting/{n}", mount / f"waiting/{n}.taken")
                won += 1
        return won

    files, pipes = 600, [os.pipe(), os.pipe()]
    for folder in "waiting", "taken":
        (a / folder).mkdir()
    for n in range(files):
        (a / f"waiting/{n}").touch()
    expect(sum(together(lambda: claim(a, 0), lambda: claim(b, 1))), files, "renames that succeeded")


@case
def rename_follows_a_look_at_the_old_name(a: Path, b: Path) -> None:
    """Its first lookup finds what the one before it found elsewhere, as a second lookup might."""
    folders = []
    for folder in "123":
        (a / folder).mkdir()
        folders.append(ro(a / folder))
    (a / "1/f").touch()
    os.stat("f", dir_fd=folders[0])
    Child(os.rename, b / "1/f", b / "2/f").result()
    os.rename("f", "f", src_dir_fd=folders[1], dst_dir_fd=folders[2])
    os.link(a / "3/f", a / "3/g")
    os.rename("f", "g", src_dir_fd=folders[2], dst_dir_fd=folders[2])
    expect(sorted(os.listdir(b / "3")), ["f", "g"], "a rename onto another link does nothing")


@case
def listing_survives_changes(a: Path, b: Path) -> None:
    def churn() -> None:
        for n in range(400):
            (a / f"new-{n}").touch()
            (a / f"old-{n}").unlink()
        done[0] = 1

    def list_often() -> None:
        while not done[0]:
            found = os.listdir(b)
            expect(sorted(name for name in found if name.startswith("keep")), kept, "old names")
            expect(len(found), len(set(found)), "no name twice")

    done, kept = shared_numbers(1), sorted(f"keep-{n}" for n in range(600))
    for n in range(600):
        (a / f"keep-{n}").touch()
        (a / f"old-{n}").touch()
    together(churn, list_often)


@case
def open_directory_sees_changes_after_rewind(a: Path, b: Path) -> None:
    (a / "d").mkdir()
    fd = ro(b / "d")
    expect(os.listdir(fd), [], "at first")
    (a / "d/f").touch()
    expect(os.listdir(fd), ["f"], "after a create")
    expect([entry.inode() for entry in os.scandir(fd)], [(a / "d/f").stat().st_ino], "d_ino")
    os.fsync(fd)
    (a / "d/f").unlink()
    (b / "d").rmdir()
    expect((os.listdir(fd), os.fstat(fd).st_nlink), ([], 0), "after its removal")


@case
def removed_directories_and_fifos_stay_usable(a: Path, b: Path) -> None:
    def gone() -> bool:
        try:
            os.fstat(witness)
        except OSError:
            return True
        return False

    (a / "d").mkdir()
    os.mkfifo(a / "fifo")
    (a / "last").touch()
    socket.socket(socket.AF_UNIX).bind(str(a / "socket"))
    held = [os.open(a / "fifo", os.O_RDWR), os.open(a / "socket", os.O_PATH), ro(a / "d")]
    witness = os.open(a / "last", os.O_PATH)
    os.chdir(a / "d")
    (b / "d").rmdir()
    for name in "fifo", "socket", "last":
        (b / name).unlink()
    eventually(gone, "the MDS deletes what was removed")
    for fd, kind in zip(held, [stat.S_IFIFO, stat.S_IFSOCK, stat.S_IFDIR], strict=True):
        expect((stat.S_IFMT(os.fstat(fd).st_mode), os.fstat(fd).st_nlink), (kind, 0), "its stat")
    os.write(held[0], b"x")
    os.fchmod(held[0], 0o600)
    expect((os.read(held[0], 1), os.fstat(held[0]).st_mode & 0o777), (b"x", 0o600), "the FIFO")
    expect((os.listdir(), os.listxattr(".")), ([], []), "the directory's names and xattrs")
    os.fsync(held[2])
    for attempt in os.stat, os.mkdir, os.unlink, rw:
        with refused(errno.ENOENT):
            attempt(Path("f"))
    os.chdir("..")
    expect(Path.cwd(), a, "the parent")


@case
def changer_is_not_the_last_to_see_its_change(a: Path, b: Path) -> None:
    def change() -> None:
        for n in range(400):
            os.link(a / "f", a / "links" / str(n))
            (a / "g").chmod(0o400 + n // 2)
        done[0] = 1

    def watch(name: str, field: str) -> None:
        here, there = ro(a / name), ro(b / name)
        while not done[0]:
            first = getattr(os.fstat(there), field)
            at_least(getattr(os.fstat(here), field), first, f"{field} on the changer's node")

    done = shared_numbers(1)
    (a / "links").mkdir()
    (a / "f").touch()
    (a / "g").touch(0o400)
    together(change, partial(watch, "f", "st_nlink"), partial(watch, "g", "st_mode"))


@case
def temporary_files(a: Path, b: Path) -> None:
    for size in SMALL_AND_LARGE:
        data, fd = os.urandom(size), os.open(a, os.O_TMPFILE | os.O_RDWR, 0o666)
        os.write(fd, data)
        expect((os.listdir(b), os.fstat(fd).st_nlink), ([], 0), "before it has a name")
        name_descriptor(fd, a / "f")
        found = (b / "f").stat()
        expect((found.st_nlink, found.st_mode & 0o777), (1, 0o644), "links and mode")
        os.close(fd)
        expect((b / "f").read_bytes(), data, "content")
        (b / "f").unlink()
    with refused(errno.ENOENT):
        name_descriptor(os.open(a, os.O_TMPFILE | os.O_RDWR | os.O_EXCL), a / "f")


if __name__ == "__main__":
    sys.exit(main())
