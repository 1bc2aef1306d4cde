"""Takes byte-range locks until one is refused, says how many it got, and keeps them."""

import errno
import fcntl
import os
import sys

descriptor = os.open(sys.argv[1], os.O_RDWR | os.O_CREAT)
count = 0
try:
    while True:
        # Adjacent ranges would be joined into one.
        fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, 2 * count)
        count += 1
except OSError as error:
    if error.errno != errno.ENOLCK:
        raise
print(count, flush=True)
sys.stdin.read()
