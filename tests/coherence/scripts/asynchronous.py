"""Reads and writes through Linux AIO and io_uring, for which glibc has no functions.

Each gives what the kernel reports: the bytes moved, or a negative errno.
"""

import ctypes
import errno
import mmap
import os
import struct
from collections.abc import Callable
from typing import NamedTuple

from cases import LIBC, expect

# io_setup, io_submit, io_getevents and io_destroy.
AIO_CALLS = {
    "x86_64": (206, 209, 208, 207),
    "aarch64": (0, 2, 4, 1),
    "ppc64le": (227, 230, 229, 228),
}
AIO_SETUP, AIO_SUBMIT, AIO_WAIT, AIO_DESTROY = AIO_CALLS[os.uname().machine]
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


def completions(context: ctypes.c_ulong, count: int) -> list[int]:
    """The kernel interrupts this wait when it tears down an io_uring that the thread has used."""
    events, results = ctypes.create_string_buffer(32 * count), list[int]()
    while missing := count - len(results):
        found = syscall(AIO_WAIT, context, missing, missing, events, None)
        if found < 0 and found != -errno.EINTR:
            raise OSError(-found, "io_getevents")
        results += [result for (result,) in struct.iter_unpack("16xq8x", events)][: max(found, 0)]
    return results


def aio(transfer: Transfer) -> int:
    context = ctypes.c_ulong()
    if (failed := syscall(AIO_SETUP, 1, ctypes.byref(context))) < 0:
        raise OSError(-failed, "io_setup")
    request = struct.pack("16xHxxIQQq16x", *transfer)
    result = syscall(AIO_SUBMIT, context, 1, (ctypes.c_char_p * 1)(request))
    if result == 1:
        (result,) = completions(context, 1)
    syscall(AIO_DESTROY, context)
    return result


class Aio:
    """Submits one write for each of `offsets`, with the buffer that `data` gives for it."""

    def __init__(self, fd: int, offsets: range, data: Callable[[int], mmap.mmap]) -> None:
        self.context, self.count = ctypes.c_ulong(0), len(offsets)
        expect(LIBC.syscall(AIO_SETUP, self.count, ctypes.byref(self.context)), 0, "io_setup")

        def block(offset: int) -> bytes:
            address = ctypes.addressof(ctypes.c_char.from_buffer(data(offset)))
            fields = (0, 0, 0, 1, 0, fd, address, len(data(offset)), offset, 0, 0, 0)
            return struct.pack("QIIHhIQQqQII", *fields)

        self.blocks = [ctypes.create_string_buffer(block(offset)) for offset in offsets]
        pointers = (ctypes.c_void_p * self.count)(*map(ctypes.addressof, self.blocks))
        taken = LIBC.syscall(AIO_SUBMIT, self.context, ctypes.c_long(self.count), pointers)
        expect(taken, self.count, "io_submit")

    def results(self) -> set[int]:
        results = completions(self.context, self.count)
        syscall(AIO_DESTROY, self.context)
        return set(results)


def io_uring(transfer: Transfer) -> int:
    parameters = ctypes.create_string_buffer(120)
    if (ring := syscall(RING_SETUP, 1, parameters)) < 0:
        raise OSError(-ring, "io_uring_setup")
    (tail,), (results,) = (struct.unpack_from("I", parameters, at) for at in (44, 100))
    writes, fd, address, length, offset = transfer
    with (
        mmap.mmap(ring, mmap.PAGESIZE) as queues,
        mmap.mmap(ring, 64, offset=RING_ENTRIES_OFFSET) as entries,
    ):
        entries[:] = struct.pack("B3xiqQI36x", 23 if writes else 22, fd, offset, address, length)
        struct.pack_into("I", queues, tail, 1)
        expect(syscall(RING_ENTER, ring, 1, 0, 0, 0, 0), 1, "the entries that io_uring took")
        while (waited := syscall(RING_ENTER, ring, 0, 1, 1, 0, 0)) < 0:
            expect(waited, -errno.EINTR, "the wait for io_uring")
        (result,) = struct.unpack_from("8xi", queues, results)
    os.close(ring)
    return int(result)


ENGINES: list[Callable[[Transfer], int]] = [aio, io_uring]
