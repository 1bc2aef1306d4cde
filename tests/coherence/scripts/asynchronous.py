"""One read or write at a time through Linux AIO and io_uring, for which glibc has no functions.

Each returns what the kernel reports: the bytes moved, or a negative errno.
"""

import ctypes
import mmap
import os
import struct
from collections.abc import Callable
from typing import NamedTuple

from cases import LIBC

# io_setup, io_submit, io_getevents and io_destroy.
AIO_CALLS = {
    "x86_64": (206, 209, 208, 207),
    "aarch64": (0, 2, 4, 1),
    "ppc64le": (227, 230, 229, 228),
}
RING_SETUP, RING_ENTER = 425, 426
RING_ENTRIES_OFFSET = 0x10000000


class Transfer(NamedTuple):
    writes: bool
    fd: int
    address: int
    length: int
    offset: int


def address_of(buffer: mmap.mmap) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(buffer))


def syscall(number: int, *args: object) -> int:
    widened = [ctypes.c_long(arg) if isinstance(arg, int) else arg for arg in args]
    result = int(LIBC.syscall(number, *widened))
    return result if result >= 0 else -ctypes.get_errno()


def aio(transfer: Transfer) -> int:
    setup, submit, wait, destroy = AIO_CALLS[os.uname().machine]
    context, event = ctypes.c_ulong(), ctypes.create_string_buffer(32)
    if (failed := syscall(setup, 1, ctypes.byref(context))) < 0:
        raise OSError(-failed, "io_setup")
    request = struct.pack("16xHxxIQQq16x", *transfer)
    result = syscall(submit, context, 1, (ctypes.c_char_p * 1)(request))
    if result == 1:
        syscall(wait, context, 1, 1, event, None)
        (result,) = struct.unpack("16xq8x", event.raw)
    syscall(destroy, context)
    return result


def io_uring(transfer: Transfer) -> int:
    parameters = ctypes.create_string_buffer(120)
    if (ring := syscall(RING_SETUP, 1, parameters)) < 0:
        raise OSError(-ring, "io_uring_setup")
    (tail,), (completions,) = (struct.unpack_from("I", parameters, at) for at in (44, 100))
    writes, fd, address, length, offset = transfer
    with (
        mmap.mmap(ring, mmap.PAGESIZE) as queues,
        mmap.mmap(ring, 64, offset=RING_ENTRIES_OFFSET) as entries,
    ):
        entries[:] = struct.pack("B3xiqQI36x", 23 if writes else 22, fd, offset, address, length)
        struct.pack_into("I", queues, tail, 1)
        syscall(RING_ENTER, ring, 1, 1, 1, 0, 0)
        (result,) = struct.unpack_from("8xi", queues, completions)
    os.close(ring)
    return int(result)


ENGINES: list[Callable[[Transfer], int]] = [aio, io_uring]
