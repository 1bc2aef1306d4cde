"""Stores to a sparse file through a mapping, under a limit of 2 MiB: quota_mapped.py HERE THERE."""

import mmap
import os
import signal
import sys

MIB = 1 << 20
SIZE = 8 * MIB

here, there = sys.argv[1:]
fd = os.open(here, os.O_RDWR | os.O_CREAT)
os.ftruncate(fd, SIZE)
pages = range(0, SIZE, mmap.PAGESIZE)

# Reading holes takes no room, however many there are, and keeps none from other files.
with mmap.mmap(fd, SIZE) as mapping:
    assert not any(mapping[at] for at in pages)
    with open(there + ".other", "wb") as other:
        other.write(b"x" * (2 * MIB - (128 << 10)))
os.remove(there + ".other")

stored = mmap.mmap(-1, 8)
if (child := os.fork()) == 0:
    mapping = mmap.mmap(fd, SIZE)
    for at in pages:
        mapping[at] = 1
        stored[:] = (at + mmap.PAGESIZE).to_bytes(8, "little")
    os._exit(0)
code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
end = int.from_bytes(stored[:], "little")
assert code == -signal.SIGBUS and 2 * MIB - (128 << 10) <= end <= 2 * MIB, (code, end)

# With no room left, a reader that cannot store is still served.
assert os.pread(fd, MIB, SIZE - MIB) == bytes(MIB)
with mmap.mmap(fd, SIZE, prot=mmap.PROT_READ) as mapping:
    assert mapping[SIZE - 2 * MIB] == 0
os.close(fd)
with open(there, "rb") as file:
    assert file.read(end)[:: mmap.PAGESIZE] == b"\x01" * (end // mmap.PAGESIZE), "stores were lost"
