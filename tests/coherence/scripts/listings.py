"""Listings leave names and attributes in the kernel. No change may hide behind those."""

import ctypes
import mmap
import os
import signal
import stat
import sys
import time
from collections.abc import Callable
from pathlib import Path

from cases import LIBC, MIB, Child, at_most, case, eventually, expect, main, ro, shared_numbers
from meter import BACKGROUND, WAITED, Meter, cluster, daemon

# Names are cached only in a directory that has been left alone, and longest after two seconds.
AGE_SECONDS = 2.1
# Several replies to the kernel.
NAMES = 600
# Half of what a recall waits when it cannot tell whether a reply has arrived.
PROMPT_SECONDS = 1
Look = tuple[int, int, int] | None


def filled(folder: Path, count: int = NAMES) -> Path:
    folder.mkdir()
    for n in range(count):
        os.mknod(folder / str(n))
    return folder


def look(path: Path) -> Look:
    try:
        found = path.lstat()
    except FileNotFoundError:
        return None
    return found.st_ino, found.st_size, stat.S_IMODE(found.st_mode)


def replace(path: Path) -> None:
    os.mknod(path.with_name("new"))
    path.with_name("new").replace(path)


CHANGES: dict[str, Callable[[Path], object]] = {
    "unlink": Path.unlink,
    "rename": lambda path: path.rename(path.with_name("renamed")),
    "move": lambda path: path.rename(path.parent.parent / f"moved-{path.parent.name}"),
    "replace": replace,
    "write": lambda path: path.write_bytes(b"longer"),
    "chmod": lambda path: path.chmod(0o444),
}


@case
def changes_show_in_the_midst_of_a_listing(a: Path, b: Path) -> None:
    """The reader has paused, so only a probe can tell that its last reply has arrived."""
    trials = [(f"{what}-{at}", change, at) for what, change in CHANGES.items() for at in (1, 300)]
    for name, _, _ in trials:
        filled(a / name)
    time.sleep(AGE_SECONDS)
    began = time.monotonic()
    for name, change, at in trials:
        with os.scandir(b / name) as entries:
            for _ in range(at):
                victim = next(entries).name
                before = look(b / name / victim)
            change(a / name / victim)
            seen = look(b / name / victim)
        expect((seen, seen == before), (look(a / name / victim), False), name)
    at_most(time.monotonic() - began, PROMPT_SECONDS * len(trials), "seconds")


@case
def a_moved_name_loses_its_lifetime(a: Path, b: Path) -> None:
    filled(a / "from")
    (a / "to").mkdir()
    time.sleep(AGE_SECONDS)
    for entry in os.scandir(b / "from"):
        entry.stat()
    (b / "from" / entry.name).rename(b / "to/file")
    (a / "to/file").unlink()
    expect(look(b / "to/file"), None, "a name that was moved here and removed there")


@case
def listers_never_see_a_removed_name(a: Path, b: Path) -> None:
    folders, removed = [filled(a / str(n), 300).name for n in range(8)], shared_numbers(1)

    def keep_listing() -> None:
        while (turn := removed[0]) < len(folders):
            for entry in os.scandir(b / folders[turn]):
                look(Path(entry.path))
                if removed[0] > turn:
                    expect(look(b / folders[turn] / "7"), None, "a removed name")
                    break

    time.sleep(AGE_SECONDS)
    listers = [Child(keep_listing) for _ in range(2)]
    for folder in folders:
        for entry in os.scandir(b / folder):
            entry.stat()
        (a / folder / "7").unlink()
        removed[0] += 1
    for lister in listers:
        lister.result()


@case
def a_reader_that_is_held_up_sees_no_old_name(a: Path, b: Path) -> None:
    """Its buffer is a page of a file whose servers are stopped, so it takes its reply in late."""
    renamed = shared_numbers(1)

    def list_and_look() -> None:
        folder = os.open(b / "d", os.O_DIRECTORY)
        page = mmap.mmap(ro(b / "buffer"), mmap.PAGESIZE, mmap.MAP_PRIVATE)
        LIBC.getdents64(folder, ctypes.byref(ctypes.c_char.from_buffer(page)), len(page))
        if renamed[0]:
            expect(look(b / "d/1"), None, "the old name")

    def rename() -> None:
        (a / "d/1").rename(a / "d/new")
        renamed[0] = 1

    def is_faulting() -> bool:
        return Path(f"/proc/{reader.pid}/stat").read_text().rsplit(") ")[1].startswith("D")

    filled(a / "d", 3)
    (a / "buffer").write_bytes(bytes(MIB))
    time.sleep(AGE_SECONDS)
    servers = [daemon(file.stem) for file in (cluster() / "run").glob("oss*.pid")]
    os.close(ro(b / "buffer"))
    try:
        for server in servers:
            os.kill(server, signal.SIGSTOP)
        reader = Child(list_and_look)
        eventually(is_faulting, "the reader's page fault")
        renamer = Child(rename)
        renamer.ends_within(3 * PROMPT_SECONDS)
    finally:
        for server in servers:
            os.kill(server, signal.SIGCONT)
    reader.result()
    renamer.result()


@case
def inodes_that_the_kernel_has_dropped_delay_nobody(a: Path, b: Path) -> None:
    began, rounds = time.monotonic(), 5
    for n in range(rounds):
        filled(a / "d", 1)
        (b / "d/0").stat()
        (a / "d").rename(a / str(n))
        expect(look(b / "d/0"), None, "under a moved directory")
        (a / f"{n}/0").unlink()
    at_most(time.monotonic() - began, PROMPT_SECONDS * rounds, "seconds")


@case
def mixed_entries_are_all_listed(a: Path, b: Path) -> None:
    for n in range(NAMES):
        (os.mkdir if n % 7 == 0 else os.mknod)(a / str(n))
    found = [(int(entry.name), entry.inode(), entry.stat().st_mode) for entry in os.scandir(b)]
    wanted = [(n, (made := (a / str(n)).stat()).st_ino, made.st_mode) for n in range(NAMES)]
    expect(sorted(found), wanted, "names, inodes and modes")


@case
def stats_in_a_listing_stay_in_the_kernel(a: Path, b: Path) -> None:
    def requests() -> int:
        counts = Path(f"/proc/{daemon('mnt1')}/io").read_text().split()
        return int(counts[counts.index("syscr:") + 1])

    count = 3000
    filled(a / "d", count)
    time.sleep(AGE_SECONDS)
    before, folder = requests(), os.open(b / "d", os.O_DIRECTORY)
    expect(sum(entry.stat().st_nlink for entry in os.scandir(folder)), count, "links")
    at_most(requests() - before, count * 3 // 4, "requests from the kernel")


@case
def work_on_a_whole_directory_is_batched(a: Path, b: Path) -> None:
    meter, count = Meter(), 2000
    filled(a / "d", count)
    with meter.counting(b) as cost:
        for n in range(count):
            (b / f"d/{n}").stat()
    at_most(cost[WAITED] + cost[BACKGROUND], count // 2, "requests for a stat of each")
    with meter.counting(b) as cost:
        for n in range(count):
            (a / f"d/{n}").unlink()
    at_most(cost["recalls"], count // 2, "recalls for an unlink of each")


if __name__ == "__main__":
    sys.exit(main())
