"""Watches and disturbs the cluster of $PLAIT_CONFIG, with $PLAIT_TEST_BINARY."""

import json
import multiprocessing
import os
import signal
import subprocess
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any

from cases import PATIENCE, Child, eventually, expect

WAITED, BACKGROUND, OSS = "mds_requests", "mds_background_requests", "oss_requests"
# Many times the delay of a batch of returned leases.
QUIET_SECONDS = 0.2 * PATIENCE


class Meter:
    """Make it before opening files: a child that closes an inherited descriptor flushes it."""

    def __init__(self) -> None:
        self.pipe, theirs = multiprocessing.Pipe()

        def serve() -> None:
            self.pipe.close()
            while True:
                command = theirs.recv()
                theirs.send(subprocess.run(command, capture_output=True, text=True, check=False))

        Child(serve)

    def run(self, *command: str | Path) -> str:
        self.pipe.send(command)
        if not self.pipe.poll(30 * PATIENCE):
            raise AssertionError(f"no end of {command}")
        done = self.pipe.recv()
        if done.returncode != 0:
            raise AssertionError(f"{command}: {done.stderr}")
        return str(done.stdout)

    def plait(self, *arguments: str | Path) -> Any:
        return json.loads(self.run(os.environ["PLAIT_TEST_BINARY"], *arguments) or "null")

    def up(self) -> None:
        self.run(os.environ["PLAIT_TEST_BINARY"], "up", cluster(), "--mounts", "2")

    def home(self, file: Path) -> str:
        """Where the file's data is: "mds" or "objects"."""
        return str(self.plait("getstripe", "--json", file)[0]["data"])

    def stats(self, folder: Path) -> Counter[str]:
        """Asked at the top of the mount, which no case changes, so that asking costs nothing."""
        found = self.plait("stats", "--json", folder.parent)
        return Counter({name: value for name, value in found.items() if isinstance(value, int)})

    def settled(self, folder: Path) -> Counter[str]:
        """The counters, once background work has stopped moving them."""

        def quiet() -> bool:
            time.sleep(QUIET_SECONDS)
            seen.append(self.stats(folder))
            return seen[-1] == seen[-2]

        seen = [self.stats(folder)]
        eventually(quiet, "the mount falls quiet")
        return seen[-1]

    @contextmanager
    def counting(self, *folders: Path) -> Iterator[Counter[str]]:
        """Afterwards, holds what the block and its after-effects cost on these mounts."""
        cost: Counter[str] = Counter()
        for folder in folders:
            cost.subtract(self.settled(folder))
        yield cost
        for folder in folders:
            cost.update(self.settled(folder))


def cluster() -> Path:
    return Path(os.environ["PLAIT_CONFIG"]).parent


def daemon(name: str) -> int:
    """The pid of one of this cluster's running daemons."""
    pid = int((cluster() / f"run/{name}.pid").read_text())
    marks = [Path(f"/proc/{pid}/{part}").read_bytes() for part in ("cmdline", "environ")]
    expect(any(bytes(cluster()) in mark for mark in marks), True, f"process {pid} is {name}")
    return pid


def states(pid: int) -> set[str]:
    """The states of the threads that the process has left."""
    found = set()
    with suppress(OSError):
        for task in list(Path(f"/proc/{pid}/task").iterdir()):
            with suppress(OSError):
                found.add((task / "stat").read_bytes().rpartition(b")")[2].split()[0].decode())
    return found


def end(name: str, how: signal.Signals) -> None:
    pid = daemon(name)
    os.kill(pid, how)
    eventually(lambda: states(pid) <= {"Z"}, f"{name} ends")


@contextmanager
def stopped(*names: str) -> Iterator[None]:
    pids = [daemon(name) for name in names]
    try:
        for pid in pids:
            os.kill(pid, signal.SIGSTOP)
        eventually(lambda: all(states(pid) == {"T"} for pid in pids), f"{names} stop")
        yield
    finally:
        for pid in pids:
            os.kill(pid, signal.SIGCONT)


def object_servers_stopped() -> AbstractContextManager[None]:
    return stopped(*(file.stem for file in cluster().glob("run/oss*.pid")))
