"""Leases and caches while a daemon is away. outages.rs gives each case its options."""

import errno
import mmap
import os
import signal
import sys
import time
from pathlib import Path

from cases import (
    KIB,
    MIB,
    SMALL_AND_LARGE,
    Child,
    case,
    expect,
    main,
    refused,
    rw,
)
from meter import Meter, cluster, end, object_servers_stopped, stopped

# Long enough for a call to get as far as it can.
WHILE = 0.15


@case
def two_flushers_wait_for_the_last_write(a: Path, b: Path) -> None:
    """A close and a recall both flush bytes whose earlier version is still in flight."""

    def read() -> None:
        expect((b / "f").read_bytes(), b"2" * 8 * MIB, "what the other mount reads")

    def close() -> None:
        os.close(fd)

    for jobs in [(read, close), (close, read)] * 2:
        fd = rw(a / "f", os.O_TRUNC)
        os.pwrite(fd, b"0" * 8 * MIB, 0)
        os.fsync(fd)
        with object_servers_stopped():
            os.pwrite(fd, b"1" * 8 * MIB, 0)
            time.sleep(WHILE)
            os.pwrite(fd, b"2" * 8 * MIB, 0)
            children = []
            for job in jobs:
                children.append(Child(job))
                expect(children[-1].ends_within(WHILE), False, f"{job.__name__} waits")
        for child in children:
            child.result()
        os.close(fd)


@case
def stuck_file_does_not_block_its_directory(a: Path, b: Path) -> None:
    fd = rw(a / "f")
    os.write(fd, bytes(200 * KIB))
    os.fsync(fd)
    with object_servers_stopped():
        os.write(fd, b"dirty")
        removal = Child((b / "f").unlink)
        expect(removal.ends_within(WHILE), False, "the removal waits for the flush")
        other = Child((a / "d").mkdir)
        expect(other.ends_within(10), True, "another change to the directory goes ahead")
    removal.result()
    other.result()
    expect(os.listdir(b), ["d"], "listing")


@case
def restart_leaves_mtime_alone(a: Path, b: Path) -> None:
    meter, fd = Meter(), rw(a / "f")
    os.write(fd, bytes(200 * KIB))
    # So that the object is written later than the file was.
    time.sleep(WHILE)
    os.fsync(fd)
    os.close(fd)
    before = (b / "f").stat().st_mtime_ns
    for name in "oss0", "oss1":
        end(name, signal.SIGKILL)
    meter.up()
    with (a / "f").open("r+b"), (b / "f").open("rb"):
        expect((b / "f").stat().st_mtime_ns, before, "mtime while the file is shared")
    meter.settled(a)
    expect((b / "f").stat().st_mtime_ns, before, "mtime afterwards")


@case
def dead_writer_still_moves_mtime(a: Path, b: Path) -> None:
    meter, block = Meter(), mmap.mmap(-1, 4 * KIB)
    (a / "f").write_bytes(b"x" * 200 * KIB)
    before = (b / "f").stat().st_mtime_ns
    os.pwrite(rw(a / "f", os.O_DIRECT), block, 0)
    end("mnt0", signal.SIGKILL)
    meter.up()
    expect((b / "f").read_bytes(), block[:] + b"x" * 196 * KIB, "content")
    expect((b / "f").stat().st_mtime_ns > before, True, "mtime moved")


@case
def detached_mount_keeps_its_session(a: Path, b: Path) -> None:
    """It shares its host and mount point with the next mount, but is no predecessor of that."""
    meter, point = Meter(), cluster() / "extra"

    def mount(name: str) -> None:
        files = [
            "--pid-file",
            f"{cluster()}/run/{name}.pid",
            "--log",
            f"{cluster()}/log/{name}.log",
        ]
        meter.run(os.environ["PLAIT_TEST_BINARY"], "mount", point, *files)

    point.mkdir()
    mount("old")
    fd = rw(point / a.name / "f")
    os.write(fd, b"before ")
    meter.run("umount", "--lazy", point)
    mount("new")
    # The new mount is the first to find the MDS again.
    with stopped("old"):
        end("mds", signal.SIGKILL)
        restart = Child(meter.up)
        time.sleep(1)
    restart.result()
    os.write(fd, b"after")
    os.close(fd)
    expect((b / "f").read_bytes(), b"before after", "content")
    end("new", signal.SIGTERM)


@case
def frozen_client_is_evicted_and_fenced(a: Path, b: Path) -> None:
    """With session_term = "2s" and flush_after=1h."""
    descriptors = []
    for size in SMALL_AND_LARGE:
        descriptors.append(rw(a / str(size)))
        os.write(descriptors[-1], b"o" * size)
        os.fsync(descriptors[-1])
        os.pwrite(descriptors[-1], b"late", 5)
    (a / "cached").write_text("old")
    with stopped("mnt0"):
        for size in SMALL_AND_LARGE:
            with (b / str(size)).open("r+b") as file:
                file.write(b"n" * 100)
        (b / "cached").write_text("new")
    expect((a / "cached").read_text(), "new", "what the woken mount had cached")
    for fd in descriptors:
        with refused(errno.EIO):
            os.close(fd)
    for size in SMALL_AND_LARGE:
        for mount in a, b:
            expect((mount / str(size)).read_bytes(), b"n" * 100 + b"o" * (size - 100), "content")
        (a / str(size)).write_bytes(b"again")
        expect((b / str(size)).read_bytes(), b"again", "a new write from the woken mount")


if __name__ == "__main__":
    sys.exit(main())
