"""Work that must not notice a server's restart.

usage: workload.py ROLE WORKER DIR FINISH

Prints a dot after each round, until the local file FINISH exists. Any error ends it.
"""

import fcntl
import itertools
import os
import random
import sys
import time
from collections.abc import Iterator
from pathlib import Path

MIB = 1 << 20


def open_or_create(name: str, flags: int = 0) -> int:
    return os.open(name, os.O_RDWR | os.O_CREAT | flags, 0o644)


def append(worker: int) -> Iterator[None]:
    """Numbered records, in a log that both workers share."""
    log = open_or_create("log", os.O_APPEND)
    for number in itertools.count():
        record = f"{worker} {number}".ljust(2999).encode() + b"\n"
        assert os.write(log, record) == len(record)
        yield


def names(worker: int) -> Iterator[None]:
    """Each call here fails if it takes effect twice. A round leaves one name."""
    os.makedirs("names", exist_ok=True)
    for number in itertools.count():
        name = f"names/{worker}-{number}"
        os.mkdir(f"{name}.dir")
        with open(f"{name}.dir/new", "x") as file:
            file.write(name)
        os.link(f"{name}.dir/new", f"{name}.link")
        os.rename(f"{name}.dir/new", name)
        os.unlink(f"{name}.link")
        os.rmdir(f"{name}.dir")
        assert os.stat(name).st_nlink == 1 and Path(name).read_text() == name
        yield


def overwrite(file: int, base: int) -> Iterator[None]:
    """Writes anywhere in 2 MiB from `base`, and checks all of it."""
    model = bytearray(random.randbytes(2 * MIB))
    assert os.pwrite(file, model, base) == len(model)
    for number in itertools.count():
        offset, part = random.randrange(MIB), random.randbytes(random.randrange(1, 300_000))
        assert os.pwrite(file, part, base + offset) == len(part)
        model[offset : offset + len(part)] = part
        if number % 4 == 0:
            os.fsync(file)
        assert os.pread(file, len(model), base) == model
        yield


def data(worker: int) -> Iterator[None]:
    """In a file of its own, and in its half of a shared one."""
    own = overwrite(open_or_create(f"own{worker}"), 0)
    shared = overwrite(open_or_create("shared"), worker * 2 * MIB)
    for _ in zip(own, shared, strict=True):
        yield


def count(_worker: int) -> Iterator[None]:
    """Adds one to a shared number, under a lock."""
    counter = open_or_create("counter")
    while True:
        fcntl.lockf(counter, fcntl.LOCK_EX)
        os.pwrite(counter, b"%d" % (int(os.pread(counter, 20, 0) or 0) + 1), 0)
        fcntl.lockf(counter, fcntl.LOCK_UN)
        yield


def hold(_worker: int) -> Iterator[None]:
    """Keeps both kinds of lock on one file, and works in another, which may lose its name."""
    locked = open_or_create("locked")
    fcntl.lockf(locked, fcntl.LOCK_EX)
    fcntl.flock(locked, fcntl.LOCK_EX)
    yield from overwrite(open_or_create("held"), 3 * MIB)


def main() -> None:
    role, worker, directory, finish = sys.argv[1:]
    os.chdir(directory)
    roles = {role.__name__: role for role in (append, names, data, count, hold)}
    for _ in roles[role](int(worker)):
        os.write(1, b".")
        if os.path.exists(finish):
            return
        # Leaves a small machine the time to start servers.
        time.sleep(0.001)


if __name__ == "__main__":
    main()
