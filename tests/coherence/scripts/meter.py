"""Watches and disturbs the cluster that $PLAIT_TEST_BINARY runs."""

import json
import multiprocessing
import os
import signal
import subprocess
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from cases import PATIENCE, Child, eventually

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


@contextmanager
def object_servers_stopped() -> Iterator[None]:
    pids = [int(pid) for pid in os.environ["PLAIT_TEST_OSS_PIDS"].split()]
    for pid in pids:
        os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        for pid in pids:
            os.kill(pid, signal.SIGCONT)
