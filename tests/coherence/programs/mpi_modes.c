/* The parts of MPI-IO that rest on locks and on coherence without a sync. */
#include <string.h>

#include "job.h"

enum { TURNS = 25, BLOCK = 300007, RECORD = 1501 };

static unsigned char buffer[BLOCK];

static MPI_File create(const char *name) {
    MPI_File file;
    MPI_File_open(MPI_COMM_WORLD, name, MPI_MODE_CREATE | MPI_MODE_RDWR, MPI_INFO_NULL, &file);
    return file;
}

/* Reads bytes that must all be the same, and returns one. */
static int read_uniform(MPI_File file, MPI_Offset offset, int length) {
    MPI_Status status;
    int count;
    MPI_File_read_at(file, offset, buffer, length, MPI_BYTE, &status);
    MPI_Get_count(&status, MPI_BYTE, &count);
    CHECK(count == length && memcmp(buffer, buffer + 1, length - 1) == 0);
    return buffer[0];
}

static void write_uniform(MPI_File file, MPI_Offset offset, int length, int value) {
    memset(buffer, value, length);
    MPI_File_write_at(file, offset, buffer, length, MPI_BYTE, MPI_STATUS_IGNORE);
}

/* All ranks overwrite and read one range of several stripes; nobody may see a mixture. */
static void atomic_mode(void) {
    MPI_File file = create("atomic");
    MPI_File_set_atomicity(file, 1);
    for (int turn = 0; turn < TURNS; turn++) {
        write_uniform(file, 13, BLOCK, 1 + turn * ranks + rank);
        CHECK(read_uniform(file, 13, BLOCK) != 0);
    }
    /* In this mode a barrier alone orders a write before a read. */
    for (int turn = 0; turn < TURNS; turn++) {
        MPI_Barrier(MPI_COMM_WORLD);
        if (rank == turn % ranks) write_uniform(file, 13, BLOCK, 200 + turn);
        MPI_Barrier(MPI_COMM_WORLD);
        CHECK(read_uniform(file, 13, BLOCK) == 200 + turn);
    }
    MPI_File_close(&file);
}

static void shared_pointer(void) {
    const int records = TURNS * ranks;
    int seen[256] = {0};
    MPI_Offset size;
    CHECK(records + ranks < 255);

    MPI_File file = create("shared");
    for (int turn = 0; turn < TURNS; turn++) {
        memset(buffer, 1 + turn * ranks + rank, RECORD);
        MPI_File_write_shared(file, buffer, RECORD, MPI_BYTE, MPI_STATUS_IGNORE);
    }
    MPI_Barrier(MPI_COMM_WORLD);
    memset(buffer, 1 + records + rank, RECORD);
    MPI_File_write_ordered(file, buffer, RECORD, MPI_BYTE, MPI_STATUS_IGNORE);
    MPI_File_close(&file);

    file = create("shared");
    MPI_File_get_size(file, &size);
    CHECK(size == (MPI_Offset)(records + ranks) * RECORD);
    for (int n = 0; n < records + ranks; n++) {
        int value = read_uniform(file, (MPI_Offset)n * RECORD, RECORD);
        CHECK(value != 0 && seen[value]++ == 0 && (n < records || value == 1 + n));
    }
    /* Between them, the ranks must read each record once. */
    memset(seen, 0, sizeof seen);
    for (int turn = 0; turn <= TURNS; turn++) {
        MPI_File_read_shared(file, buffer, RECORD, MPI_BYTE, MPI_STATUS_IGNORE);
        seen[buffer[0]]++;
    }
    MPI_Allreduce(MPI_IN_PLACE, seen, 256, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
    for (int value = 1; value <= records + ranks; value++) CHECK(seen[value] == 1);
    MPI_File_close(&file);
}

int main(int argc, char **argv) {
    start_job(&argc, &argv);
    atomic_mode();
    shared_pointer();
    return end_job();
}
