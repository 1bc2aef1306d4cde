"""No file runs on one node while it is open for writing on another."""

import errno
import os
import shutil
import signal
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from cases import case, expect, main, refused, ro
from meter import Meter, end


@contextmanager
def running(program: Path) -> Iterator[None]:
    """A copy of `cat` runs during the block, and must outlast it."""
    pipe = subprocess.PIPE
    with subprocess.Popen([program], stdin=pipe, stdout=pipe, bufsize=0) as job:
        assert job.stdin and job.stdout
        job.stdin.write(b"1")
        expect(job.stdout.read(1), b"1", "the program's answer")
        yield
        expect((job.communicate(b"2")[0], job.returncode), (b"2", 0), "how the program ends")


@case
def running_program_is_not_written(a: Path, b: Path) -> None:
    shutil.copy("/bin/cat", a / "cat")
    with running(b / "cat"):
        for flags in os.O_WRONLY, os.O_RDWR | os.O_CREAT | os.O_TRUNC, os.O_RDONLY | os.O_TRUNC:
            with refused(errno.ETXTBSY):
                os.open(a / "cat", flags)
        with refused(errno.ETXTBSY):
            os.truncate(a / "cat", 0)
        (a / "cat").chmod(0o700)
        with running(a / "cat"):
            expect((a / "cat").read_bytes(), Path("/bin/cat").read_bytes(), "the program")


@case
def file_being_written_does_not_run(a: Path, b: Path) -> None:
    shutil.copy("/bin/cat", a / "cat")
    writer = os.open(a / "cat", os.O_WRONLY)
    with refused(errno.ETXTBSY), running(b / "cat"):
        pass
    # This takes the writer's lease away, and leaves the reader one that caches.
    os.sendfile(os.pipe()[1], ro(b / "cat"), 0, 10)
    with refused(errno.ETXTBSY), running(b / "cat"):
        pass
    expect(os.pwrite(writer, b"\x7f", 0), 1, "a write after the refusal")


@case
def nodes_take_turns_at_building_and_running(a: Path, b: Path) -> None:
    for here, there in [(a, b), (b, a), (a, a)] * 10:
        shutil.copy("/bin/cat", here / "cat")
        with running(there / "cat"):
            pass


@case
def restart_keeps_what_runs_and_what_is_written(a: Path, b: Path) -> None:
    meter = Meter()
    for name in "runs", "recalled", "written":
        shutil.copy("/bin/cat", a / name)
    os.open(a / "written", os.O_WRONLY)
    with running(b / "runs"), running(b / "recalled"):
        (a / "recalled").chmod(0o700)
        end("mds", signal.SIGKILL)
        meter.up()
        for name in "runs", "recalled":
            with refused(errno.ETXTBSY):
                os.open(a / name, os.O_WRONLY)
        with refused(errno.ETXTBSY), running(b / "written"):
            pass
    os.truncate(a / "runs", 0)


if __name__ == "__main__":
    sys.exit(main())
