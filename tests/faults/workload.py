"""One node's share of work that must not notice a fault, and the check of what it left.

usage: workload.py work WORKER DIR NOTES
       workload.py check NOTES DIR...

`work` runs each role on a thread, and prints the role's digit after each round, until the file
`finish` exists in the local directory NOTES. There it then records what it was told had been
done. EIO ends one role, and is printed as "!". Any other error ends them all.
"""

import errno
import fcntl
import itertools
import os
import pickle
import random
import sys
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

KIB = 1 << 10
REGION = 512 * KIB
RECORD = 3000
# Leaves a small machine the time to run servers.
PAUSE_SECONDS = 0.03

Rounds = Generator[None, None, None]


@dataclass
class Worker:
    number: int
    rounds: dict[str, int] = field(default_factory=dict)
    # The roles that got EIO. Their last round may or may not have taken effect.
    failed: set[str] = field(default_factory=set)
    # What the regions that it overwrites must hold, by file and offset.
    regions: dict[tuple[str, int], bytearray] = field(default_factory=dict)


@contextmanager
def opened(name: str, flags: int = 0) -> Iterator[int]:
    file = os.open(name, os.O_RDWR | os.O_CREAT | flags, 0o644)
    try:
        yield file
    finally:
        os.close(file)


def content(name: str) -> bytes:
    """Follows from the name. One in four is too large for the MDS."""
    source = random.Random(name)
    return source.randbytes(source.randrange(1, source.choice([100, 5000, 60_000, 400_000])))


def record(worker: int, number: int) -> bytes:
    return f"{worker} {number}".ljust(RECORD - 1).encode() + b"\n"


def append(worker: Worker) -> Rounds:
    """Numbered records, in a log that both workers share."""
    with opened("log", os.O_APPEND) as log:
        for number in itertools.count():
            assert os.write(log, record(worker.number, number)) == RECORD
            yield


def names(worker: Worker) -> Rounds:
    """Each call here fails if it takes effect twice. A round leaves one file."""
    os.makedirs("names", exist_ok=True)
    for number in itertools.count():
        name = f"names/{worker.number}-{number}"
        os.mkdir(f"{name}.dir")
        with open(f"{name}.dir/new", "xb") as file:
            file.write(content(name))
        os.link(f"{name}.dir/new", f"{name}.link")
        os.rename(f"{name}.dir/new", name)
        os.unlink(f"{name}.link")
        os.rmdir(f"{name}.dir")
        assert os.stat(name).st_nlink == 1 and Path(name).read_bytes() == content(name), name
        yield


def overwrite(worker: Worker, name: str, base: int) -> Rounds:
    """Writes anywhere in a region, and checks all of it, at times past the cache."""
    model = worker.regions[name, base] = bytearray(random.randbytes(REGION))
    with opened(name) as file, opened(name, os.O_DIRECT) as uncached:
        assert os.pwrite(file, model, base) == REGION
        for number in itertools.count():
            offset = random.randrange(REGION // 2)
            part = random.randbytes(random.randrange(1, REGION // 2))
            assert os.pwrite(file, part, base + offset) == len(part)
            model[offset : offset + len(part)] = part
            if number % 7 == 0:
                os.fsync(file)
            assert os.pread(file if number % 3 else uncached, REGION, base) == model, name
            yield


def own(worker: Worker) -> Rounds:
    return overwrite(worker, f"own{worker.number}", 0)


def shared(worker: Worker) -> Rounds:
    return overwrite(worker, "shared", worker.number * REGION)


def count(name: str, lock: Callable[[int, int], object]) -> Rounds:
    """Adds one to a shared number, under a lock."""
    with opened(name) as counter:
        while True:
            lock(counter, fcntl.LOCK_EX)
            os.pwrite(counter, b"%d" % (int(os.pread(counter, 20, 0) or 0) + 1), 0)
            lock(counter, fcntl.LOCK_UN)
            yield


def lockf(_worker: Worker) -> Rounds:
    return count("lockf", fcntl.lockf)


def flock(_worker: Worker) -> Rounds:
    return count("flock", fcntl.flock)


def orphans(worker: Worker) -> Rounds:
    """Keeps unlinked files open for some seconds each, and reads them from the servers."""
    held: deque[tuple[str, int, ExitStack]] = deque()
    try:
        for number in itertools.count():
            if number % 4 == 0:
                name, closer = f"orphan-{worker.number}-{number}", ExitStack()
                held.append((name, closer.enter_context(opened(name, os.O_DIRECT)), closer))
                assert os.write(held[-1][1], content(name)) == len(content(name))
                os.unlink(name)
            if len(held) > 16:
                held.popleft()[2].close()
            name, file, _ = random.choice(held)
            assert os.pread(file, REGION, 0) == content(name), name
            yield
    finally:
        for _, _, closer in held:
            closer.close()


ROLES = [append, names, own, shared, lockf, flock, orphans]


def play(worker: Worker, role: Callable[[Worker], Rounds], notes: Path) -> None:
    worker.rounds[role.__name__] = 0
    try:
        with closing(role(worker)) as rounds:
            for _ in rounds:
                worker.rounds[role.__name__] += 1
                os.write(1, b"%d" % ROLES.index(role))
                if (notes / "finish").exists():
                    return
                time.sleep(PAUSE_SECONDS)
    except OSError as error:
        # An unlinked file is deleted once the only client that had it open is evicted.
        if error.errno != errno.EIO and (role, error.errno) != (orphans, errno.ESTALE):
            raise
        traceback.print_exc()
        worker.failed.add(role.__name__)
        os.write(1, b"!")


def give_up(failure: threading.ExceptHookArgs) -> None:
    traceback.print_exception(failure.exc_value)
    os._exit(1)


def work(worker: Worker, notes: Path) -> None:
    threading.excepthook = give_up
    threads = [threading.Thread(target=play, args=(worker, role, notes)) for role in ROLES]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    (notes / f"worker{worker.number}").write_bytes(pickle.dumps(worker))


def check_log(workers: list[Worker]) -> None:
    log, found = Path("log").read_bytes(), [0, 0]
    for offset in range(0, len(log), RECORD):
        got = log[offset : offset + RECORD]
        writer = int(got.startswith(b"1"))
        assert got == record(writer, found[writer]), f"at {offset}, after {found}: {got[:20]!r}"
        found[writer] += 1
    for worker in workers:
        have, told = found[worker.number], worker.rounds["append"]
        # Whoever got EIO may have lost what it had buffered.
        assert have <= told + 1 if "append" in worker.failed else have == told, (have, told)


def check_names(workers: list[Worker]) -> None:
    others = {f"names/{name}" for name in os.listdir("names")}
    for worker in workers:
        for number in range(worker.rounds["names"]):
            name = f"names/{worker.number}-{number}"
            assert Path(name).read_bytes() == content(name), name
            others.remove(name)
        if "names" in worker.failed:
            unfinished = f"names/{worker.number}-{worker.rounds['names']}"
            others -= {unfinished + suffix for suffix in ("", ".dir", ".link")}
    assert not others, others


def check(workers: list[Worker]) -> None:
    check_log(workers)
    check_names(workers)
    for name in "lockf", "flock":
        surplus = int(Path(name).read_text()) - sum(worker.rounds[name] for worker in workers)
        assert 0 <= surplus <= sum(name in worker.failed for worker in workers), (name, surplus)
    for worker in workers:
        for (name, base), model in worker.regions.items():
            if name.rstrip("01") not in worker.failed:
                assert Path(name).read_bytes()[base : base + REGION] == model, (name, base)
        if "orphans" not in worker.failed:
            assert not list(Path().glob(f"orphan-{worker.number}-*"))


def main() -> None:
    match sys.argv[1:]:
        case ["work", worker, directory, notes]:
            os.chdir(directory)
            work(Worker(int(worker)), Path(notes))
        case ["check", notes, *directories]:
            workers = [pickle.loads(Path(notes, f"worker{n}").read_bytes()) for n in range(2)]
            for directory in directories:
                os.chdir(directory)
                check(workers)
        case _:
            sys.exit(__doc__)


if __name__ == "__main__":
    main()
