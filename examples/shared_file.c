/*
 * An MPI-IO job on one shared file.
 *
 * usage: mpirun -n RANKS shared_file RECORDS DIR0 DIR1
 *
 * DIR0 and DIR1 are one directory, seen through two mounts; even ranks use the first and odd
 * ranks the second, as if they ran on two nodes. The file has three regions, in each of which
 * the ranks' records alternate. Each rank writes RECORDS records to each region in a different
 * way, and then reads those of the next rank, which went through the other mount.
 */
#include <mpi.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

/* IO500's size for hard cases: neighbouring ranks share pages and stripes. */
enum { RECORD_BYTES = 47008, MAX_RECORDS = 10000 };
enum region { COLLECTIVE, STRIDED, ONE_BY_ONE, REGIONS };

static const char *const region_names[] = {
    "collective writes", "independent strided writes", "independent writes, record by record"};

static int rank, ranks, records;
/* Differs from run to run, so that an earlier run's bytes cannot pass. */
static uint64_t salt;

static void require(int condition, const char *complaint)
{
    if (!condition) {
        fprintf(stderr, "rank %d: %s\n", rank, complaint);
        MPI_Abort(MPI_COMM_WORLD, 1);
    }
}

static void require_bytes(MPI_Status *status, int expected)
{
    int count;
    MPI_Get_count(status, MPI_BYTE, &count);
    require(count == expected, "a read or write was short");
}

static MPI_Offset record_offset(enum region region, int owner, int record)
{
    return (((MPI_Offset)region * records + record) * ranks + owner) * RECORD_BYTES;
}

/* Every word of the file is different, so a misplaced one is noticed. */
static void fill_record(char *record, MPI_Offset offset)
{
    for (int at = 0; at < RECORD_BYTES; at += sizeof(uint64_t)) {
        uint64_t word = (salt + offset + at) * UINT64_C(0x9e3779b97f4a7c15);
        memcpy(record + at, &word, sizeof word);
    }
}

/* Makes the owner's records in a region look contiguous. Collective. */
static void view_records(MPI_File file, enum region region, int owner)
{
    MPI_Datatype stride;
    MPI_Type_vector(records, RECORD_BYTES, ranks * RECORD_BYTES, MPI_BYTE, &stride);
    MPI_Type_commit(&stride);
    MPI_Offset start = record_offset(region, owner, 0);
    MPI_File_set_view(file, start, MPI_BYTE, stride, "native", MPI_INFO_NULL);
    MPI_Type_free(&stride);
}

static void write_region(MPI_File file, enum region region, char *buffer)
{
    MPI_Status status;
    for (int n = 0; n < records; n++)
        fill_record(buffer + n * RECORD_BYTES, record_offset(region, rank, n));
    view_records(file, region, rank);
    int call_bytes = region == ONE_BY_ONE ? RECORD_BYTES : records * RECORD_BYTES;
    for (int at = 0; at < records * RECORD_BYTES; at += call_bytes) {
        if (region == COLLECTIVE)
            MPI_File_write_at_all(file, at, buffer + at, call_bytes, MPI_BYTE, &status);
        else
            MPI_File_write_at(file, at, buffer + at, call_bytes, MPI_BYTE, &status);
        require_bytes(&status, call_bytes);
    }
}

/* Not collective, which could have the writer's own mount do the reading. */
static void verify_region(MPI_File file, enum region region, int owner, char *buffer)
{
    static char expected[RECORD_BYTES];
    MPI_Status status;
    view_records(file, region, owner);
    MPI_File_read_at(file, 0, buffer, records * RECORD_BYTES, MPI_BYTE, &status);
    require_bytes(&status, records * RECORD_BYTES);
    for (int n = 0; n < records; n++) {
        MPI_Offset offset = record_offset(region, owner, n);
        fill_record(expected, offset);
        char complaint[200];
        snprintf(complaint, sizeof complaint, "%s: rank %d's record at byte %lld is wrong",
                 region_names[region], owner, (long long)offset);
        require(memcmp(buffer + n * RECORD_BYTES, expected, RECORD_BYTES) == 0, complaint);
    }
}

int main(int argc, char **argv)
{
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    MPI_File_set_errhandler(MPI_FILE_NULL, MPI_ERRORS_ARE_FATAL);
    require(argc == 4, "usage: shared_file RECORDS DIR0 DIR1");
    records = atoi(argv[1]);
    require(records > 0 && records <= MAX_RECORDS, "RECORDS must be from 1 to 10000");
    require(ranks % 2 == 0, "run an even number of ranks, half for each mount");
    /* MPI wants one file name from all ranks. */
    require(chdir(argv[2 + rank % 2]) == 0, "cannot enter DIR0 or DIR1");
    char *buffer = malloc((size_t)records * RECORD_BYTES);
    require(buffer != NULL, "out of memory");
    salt = (uint64_t)time(NULL) << 32 ^ (uint64_t)getpid() << 8;
    MPI_Bcast(&salt, 1, MPI_UINT64_T, 0, MPI_COMM_WORLD);

    MPI_File file;
    int mode = MPI_MODE_CREATE | MPI_MODE_RDWR;
    MPI_File_open(MPI_COMM_WORLD, "shared_file.dat", mode, MPI_INFO_NULL, &file);
    MPI_File_set_size(file, 0);
    MPI_Barrier(MPI_COMM_WORLD);
    for (enum region region = 0; region < REGIONS; region++) {
        write_region(file, region, buffer);
        /* What the MPI standard asks for between one rank's write and another's read. */
        MPI_File_sync(file);
        MPI_Barrier(MPI_COMM_WORLD);
        MPI_File_sync(file);

        MPI_Offset size;
        MPI_File_get_size(file, &size);
        require(size == record_offset(region + 1, 0, 0), "the file has the wrong size");
        verify_region(file, region, (rank + 1) % ranks, buffer);
        MPI_Barrier(MPI_COMM_WORLD);
        if (rank == 0)
            printf("%s: %d ranks verified %lld bytes through the other mount\n",
                   region_names[region], ranks, (long long)record_offset(1, 0, 0));
    }
    MPI_File_close(&file);
    free(buffer);
    return MPI_Finalize();
}
