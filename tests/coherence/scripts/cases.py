"""Runs cases against two mounts of one filesystem.

usage: SUITE.py MNT0 MNT1 [CASE...] [--skip CASE...]

A case is given one new directory, as each mount sees it, and a process of its
own, whose end closes its descriptors. No case sleeps to let a cache expire:
what has returned on one mount must show on the other at once.
"""

import argparse
import ctypes
import errno
import fcntl
import mmap
import multiprocessing.connection
import os
import shutil
import signal
import struct
import tempfile
import termios
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

Case = Callable[[Path, Path], None]
CASES: dict[str, Case] = {}
PATIENCE = int(os.environ.get("PLAIT_TEST_PATIENCE", "5" if "RDMA_VM_ADDRS" in os.environ else "1"))
CASE_SECONDS = int(os.environ.get("PLAIT_TEST_CASE_SECONDS", "120")) * PATIENCE
KIB = 1 << 10
MIB = 1 << 20
# On both sides of the small-file limit and of page and stripe boundaries.
SIZES = [1, 3901, 4096, 65535, 65537, MIB - 1, MIB + 1, 9 * MIB + 13]
# One that the MDS keeps, and one that has objects.
SMALL_AND_LARGE = [20 * KIB, 5 * MIB]
ALICE, BOB, STAFF = 61001, 61002, 61100
LIBC = ctypes.CDLL(None, use_errno=True)


def case(check: Case) -> Case:
    CASES[check.__name__.replace("_", "-")] = check
    return check


def expect(got: Any, wanted: Any, what: str) -> None:
    if got == wanted:
        return
    if isinstance(got, bytes) and isinstance(wanted, bytes):
        pairs = enumerate(zip(got, wanted, strict=False))
        at = next((n for n, (x, y) in pairs if x != y), min(len(got), len(wanted)))
        what += f" ({len(got)} bytes for {len(wanted)}, differing from byte {at})"
        got, wanted = got[at : at + 16], wanted[at : at + 16]
    raise AssertionError(f"{what}: got {got!r:.200}, wanted {wanted!r:.200}")


def at_most(got: float, limit: float, what: str) -> None:
    if got > limit:
        raise AssertionError(f"{what}: got {got}, wanted at most {limit}")


def at_least(got: float, limit: float, what: str) -> None:
    if got < limit:
        raise AssertionError(f"{what}: got {got}, wanted at least {limit}")


@contextmanager
def refused(*codes: int) -> Iterator[None]:
    """The block must fail with one of these errnos."""
    wanted = " or ".join(errno.errorcode[code] for code in codes)
    try:
        yield
    except OSError as error:
        if error.errno not in codes:
            raise AssertionError(f"got {error}, wanted {wanted}") from error
    else:
        raise AssertionError(f"succeeded, wanted {wanted}")


def eventually(done: Callable[[], bool], what: str, seconds: float = 20) -> None:
    """Only for what is meant to happen in the background."""
    deadline = time.monotonic() + seconds * PATIENCE
    while not done():
        if time.monotonic() > deadline:
            raise AssertionError(f"waited in vain: {what}")
        time.sleep(0.01)


def rw(path: Path, flags: int = 0) -> int:
    return os.open(path, os.O_RDWR | os.O_CREAT | flags, 0o644)


def ro(path: Path) -> int:
    return os.open(path, os.O_RDONLY)


def grow(fd: int, writes: int, length: int = 100) -> int:
    """Extends the file, and returns its size."""
    end = os.fstat(fd).st_size
    for _ in range(writes):
        end += os.pwrite(fd, b"." * length, end)
    return end


def libc(name: str, *args: Any) -> None:
    if getattr(LIBC, name)(*args) < 0:
        code = ctypes.get_errno()
        raise OSError(code, f"{name}: {os.strerror(code)}")


def fallocate(fd: int, mode: int, offset: int, length: int) -> None:
    libc("fallocate64", fd, mode, ctypes.c_int64(offset), ctypes.c_int64(length))


def unread(fd: int) -> int:
    """What FIONREAD gives. The kernel answers it from its own size, with no request."""
    return int(struct.unpack("i", fcntl.ioctl(fd, termios.FIONREAD, bytes(4)))[0])


def map_ahead(fd: int, protection: int = 0, sharing: int = mmap.MAP_PRIVATE) -> int:
    """Maps more than the file has, which Python's own module refuses."""
    LIBC.mmap.restype = ctypes.c_void_p
    length, offset = ctypes.c_size_t(1024 * MIB), ctypes.c_long(0)
    return int(LIBC.mmap(None, length, mmap.PROT_READ | protection, sharing, fd, offset))


def shared_numbers(count: int) -> memoryview:
    """Numbers that forked children share, outside the filesystem."""
    return memoryview(mmap.mmap(-1, 8 * count)).cast("Q")


def describe(error: BaseException) -> str:
    frames = traceback.extract_tb(error.__traceback__)
    places = [f"{Path(f.filename).name}:{f.lineno}" for f in frames if f.filename != __file__]
    return f"{str(error) or repr(error)} [{' '.join(places)}]"


class Child:
    """Runs a job in a forked process."""

    def __init__(self, job: Callable[..., Any], *args: Any) -> None:
        self.pipe, report = multiprocessing.Pipe(duplex=False)
        self.pid = os.fork()
        if self.pid == 0:
            try:
                report.send((job(*args), None))
            except Exception as error:  # noqa: BLE001 - any failure is the job's result
                report.send((None, describe(error)))
            finally:
                os._exit(0)
        report.close()

    def ends_within(self, seconds: float) -> bool:
        return self.pipe.poll(seconds)

    def result(self) -> Any:
        """What the job returned, once its process is gone and its descriptors are closed."""
        try:
            value, failure = self.pipe.recv()
        except EOFError:
            value, failure = None, "the process died"
        _, status = os.waitpid(self.pid, 0)
        if failure is not None:
            raise AssertionError(f"{failure} (wait status {status})" if status else failure)
        return value

    def kill(self) -> None:
        os.kill(self.pid, signal.SIGKILL)
        os.waitpid(self.pid, 0)


def together(*jobs: Callable[[], Any]) -> list[Any]:
    """Runs each job in a process of its own. Raises the first failure as soon as there is one."""
    running = {child.pipe: child for child in map(Child, jobs)}
    results = []
    while running:
        ready = multiprocessing.connection.wait(list(running))
        results += [running.pop(pipe).result() for pipe in list(running) if pipe in ready]
    return results


@contextmanager
def acting_as(user: int, *groups: int) -> Iterator[None]:
    """Runs the block without root's powers, with `user` as user and group."""
    os.setgroups(groups)
    os.setresgid(user, user, 0)
    os.setresuid(user, user, 0)
    try:
        yield
    finally:
        os.setresuid(0, 0, 0)
        os.setresgid(0, 0, 0)
        os.setgroups([])


def isolated(check: Case, mounts: list[Path]) -> None:
    os.setpgid(0, 0)
    os.umask(0o022)
    folder = Path(tempfile.mkdtemp(prefix="case-", dir=mounts[0]))
    folder.chmod(0o755)
    check(folder, mounts[1] / folder.name)
    shutil.rmtree(folder)


def main() -> int:
    parser = argparse.ArgumentParser(usage=__doc__, epilog="cases: " + " ".join(CASES))
    parser.add_argument("mounts", nargs=2, type=lambda path: Path(path).resolve())
    parser.add_argument("cases", nargs="*")
    parser.add_argument("--skip", nargs="*", default=[])
    arguments = parser.parse_args()
    if unknown := {*arguments.cases, *arguments.skip} - set(CASES):
        parser.error(f"no such case: {' '.join(unknown)}")
    chosen = [name for name in arguments.cases or CASES if name not in arguments.skip]
    failed = 0
    for name in chosen:
        start, verdict = time.monotonic(), "ok"
        child = Child(isolated, CASES[name], arguments.mounts)
        try:
            if not child.ends_within(CASE_SECONDS):
                # The mount may be wedged, and so may be whoever waits for the process.
                print(f"{name:40} FAILED: no end in {CASE_SECONDS} s; giving up", flush=True)
                return 1
            child.result()
        except AssertionError as failure:
            failed, verdict = failed + 1, f"FAILED: {failure}"
        finally:
            with suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)
        print(f"{name:40} {time.monotonic() - start:6.1f} s  {verdict}", flush=True)
    print(f"{len(chosen) - failed} passed, {failed} failed")
    return 1 if failed else 0
