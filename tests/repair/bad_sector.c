// A preloaded library that makes some bytes of one file unreadable. As with a bad sector, a read that
// runs into them ends early, and one that begins there fails with EIO.
//
// The file $BAD_SECTOR holds a `struct sector`, which the test changes while the process runs.

#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <stdint.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

struct sector {
    uint64_t inode;
    uint64_t offset, end;
    // How many more reads fail.
    _Atomic int64_t failures;
};

static struct sector *bad;

__attribute__((constructor)) static void map_sector(void) {
    int fd = open(getenv("BAD_SECTOR"), O_RDWR | O_CLOEXEC);
    bad = mmap(NULL, sizeof *bad, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    close(fd);
}

// Shortens `length` to what can be read, and says whether any can. Offset -1 is the current one.
static int can_read(int fd, off64_t offset, size_t *length) {
    struct stat file;
    if (!bad || bad->failures <= 0 || fstat(fd, &file) || !S_ISREG(file.st_mode) ||
        file.st_ino != bad->inode)
        return 1;
    uint64_t start = offset < 0 ? lseek64(fd, 0, SEEK_CUR) : offset;
    if (start >= bad->end || start + *length <= bad->offset || bad->failures-- <= 0)
        return 1;
    *length = start < bad->offset ? bad->offset - start : 0;
    errno = EIO;
    return *length > 0;
}

ssize_t read(int fd, void *buffer, size_t length) {
    return can_read(fd, -1, &length) ? syscall(SYS_read, fd, buffer, length) : -1;
}

ssize_t pread64(int fd, void *buffer, size_t length, off64_t offset) {
    return can_read(fd, offset, &length) ? syscall(SYS_pread64, fd, buffer, length, offset) : -1;
}
