"""Watches one file grow through another mount: growing.py HERE THERE.

Each writer extends the file, and then fills in a shorter piece just below, on other targets. So the
file never ends where one of those pieces does. Fails if `stat` says that it did.
"""

import itertools
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor

STRIPE = 64 << 10
END, FILLER = 200, 100
WRITERS = 4
SECONDS = 5


def main() -> None:
    here, there = (os.open(path, os.O_RDWR) for path in sys.argv[1:])
    os.pwrite(here, bytes(END), STRIPE)
    rows, deadline = itertools.count(1), time.monotonic() + SECONDS

    def write(_: int) -> None:
        while time.monotonic() < deadline:
            top = next(rows) * 5 * STRIPE
            os.pwrite(here, bytes(END), top)
            for below in 1, 2:
                os.pwrite(here, bytes(FILLER), top - below * STRIPE)

    sizes = set()
    with ThreadPoolExecutor(WRITERS) as pool:
        writes = pool.map(write, range(WRITERS))
        while time.monotonic() < deadline:
            sizes.add(os.fstat(there).st_size)
        list(writes)
    wrong = [size for size in sizes if size % STRIPE != END]
    assert len(sizes) > 1 and not wrong, f"{len(wrong)} of {len(sizes)} sizes are wrong"


main()
