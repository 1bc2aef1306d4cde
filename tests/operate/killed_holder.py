"""usage: killed_holder.py FILE SAME_FILE_ON_ANOTHER_MOUNT OSS_PID

A process is killed with a lock, and with data that its stopped server cannot take. The next
process has the same address in the kernel, and the late unlock of the first must spare its lock.
"""

import fcntl
import os
import select
import signal
import sys


def start_holder(path: str, data: bytes) -> tuple[int, int]:
    """Returns its pid, and a pipe that is readable once it has the lock."""
    told, tell = os.pipe()
    if pid := os.fork():
        return pid, told
    fd = os.open(path, os.O_RDWR)
    fcntl.lockf(fd, fcntl.LOCK_EX)
    os.write(fd, data)
    os.write(tell, b".")
    while True:
        signal.pause()


def end(pid: int) -> None:
    os.kill(pid, signal.SIGKILL)
    os.waitpid(pid, 0)


def main() -> int:
    near, far, server = sys.argv[1], sys.argv[2], int(sys.argv[3])
    # Each core reuses the memory that it has freed last.
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    first, locked = start_holder(near, b"unflushed")
    os.read(locked, 1)
    os.kill(server, signal.SIGSTOP)
    try:
        end(first)
        second, locked = start_holder(near, b"")
        select.select([locked], [], [], 0.5)
    finally:
        os.kill(server, signal.SIGCONT)
    try:
        os.read(locked, 1)
        fd = os.open(far, os.O_RDWR)
        os.fsync(fd)
        fcntl.lockf(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return 0
    finally:
        end(second)
    print("two nodes hold the lock", file=sys.stderr)
    return 1


sys.exit(main())
