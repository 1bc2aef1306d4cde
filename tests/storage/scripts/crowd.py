"""Many writers at once: crowd.py DIR COUNT.

Makes COUNT files, half of them small, and prints `ready`. On SIGUSR1 each gets a thread that
writes far into it and closes it, and `writing` is printed. Fails if any call does.
"""

import os
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

OFFSET = 1 << 20


def main() -> None:
    top, count = Path(sys.argv[1]), int(sys.argv[2])
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
    fds = [os.open(top / str(n), os.O_RDWR | os.O_CREAT) for n in range(count)]
    # The MDS must move the data of these to an object first.
    for fd in fds[::2]:
        os.write(fd, b"small")
        os.close(os.dup(fd))
    print("ready", flush=True)
    signal.sigwait([signal.SIGUSR1])
    begun = threading.Semaphore(0)

    def write(fd: int) -> None:
        begun.release()
        os.pwrite(fd, b"w" * 8192, OFFSET)
        os.close(fd)

    threading.stack_size(256 << 10)
    with ThreadPoolExecutor(count) as pool:
        writes = pool.map(write, fds)
        for _ in fds:
            begun.acquire()
        print("writing", flush=True)
        list(writes)


main()
