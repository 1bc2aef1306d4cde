/* What the MPI programs share. usage: PROGRAM DIR0 DIR1, one directory through two mounts. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

static int rank, ranks;

#define CHECK(condition)                                                                     \
    do {                                                                                     \
        if (!(condition)) {                                                                  \
            fprintf(stderr, "rank %d, %s:%d: %s\n", rank, __FILE__, __LINE__, #condition);   \
            MPI_Abort(MPI_COMM_WORLD, 1);                                                    \
        }                                                                                    \
    } while (0)

/* With relative names, a library's own side files go through the rank's mount too. */
static void start_job(int *argc, char ***argv) {
    MPI_Init(argc, argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    CHECK(*argc == 3 && chdir((*argv)[1 + rank % 2]) == 0);
    MPI_File_set_errhandler(MPI_FILE_NULL, MPI_ERRORS_ARE_FATAL);
}

static int end_job(void) {
    printf("rank %d verified\n", rank);
    return MPI_Finalize();
}
