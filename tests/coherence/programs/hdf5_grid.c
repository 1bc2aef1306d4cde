/* Ranks write interleaved columns of a grid; then each checks all of it with serial HDF5. */
#include <hdf5.h>

#include "job.h"

enum { ROWS = 150, COLUMNS = 1996, STEPS = 2 };

static const char *const NAMES[] = {"collective", "independent", "chunked"};
static int cells[ROWS * COLUMNS];

static int value(int step, int set, int row, int column) {
    return ((step * 3 + set) * ROWS + row) * COLUMNS + column + 1;
}

static void write_columns(hid_t file, int step, int set) {
    const int width = COLUMNS / ranks;
    const hsize_t grid[] = {ROWS, COLUMNS}, chunk[] = {50, 300};
    const hsize_t start[] = {0, rank * width}, mine[] = {ROWS, width};
    for (int n = 0; n < ROWS * width; n++)
        cells[n] = value(step, set, n / width, rank * width + n % width);

    hid_t space = H5Screate_simple(2, grid, NULL), memory = H5Screate_simple(2, mine, NULL);
    hid_t shape = H5Pcreate(H5P_DATASET_CREATE), transfer = H5Pcreate(H5P_DATASET_XFER);
    if (set == 2) H5Pset_chunk(shape, 2, chunk);
    H5Pset_dxpl_mpio(transfer, set == 1 ? H5FD_MPIO_INDEPENDENT : H5FD_MPIO_COLLECTIVE);
    hid_t data = H5Dcreate2(file, NAMES[set], H5T_NATIVE_INT, space, H5P_DEFAULT, shape, H5P_DEFAULT);
    H5Sselect_hyperslab(space, H5S_SELECT_SET, start, NULL, mine, NULL);
    CHECK(H5Dwrite(data, H5T_NATIVE_INT, memory, space, transfer, cells) >= 0);
    CHECK(H5Dclose(data) >= 0);
    H5Pclose(transfer), H5Pclose(shape), H5Sclose(memory), H5Sclose(space);
}

/* The serial driver takes a flock without waiting, a moment after another rank has closed. */
static void verify(int step) {
    hid_t file = H5Fopen("grid.h5", H5F_ACC_RDWR, H5P_DEFAULT);
    CHECK(file >= 0);
    for (int set = 0; set < 3; set++) {
        hid_t data = H5Dopen2(file, NAMES[set], H5P_DEFAULT);
        CHECK(H5Dread(data, H5T_NATIVE_INT, H5S_ALL, H5S_ALL, H5P_DEFAULT, cells) >= 0);
        for (int n = 0; n < ROWS * COLUMNS; n++)
            CHECK(cells[n] == value(step, set, n / COLUMNS, n % COLUMNS));
        H5Dclose(data);
    }
    CHECK(H5Fclose(file) >= 0);
}

int main(int argc, char **argv) {
    start_job(&argc, &argv);
    CHECK(COLUMNS % ranks == 0);
    hid_t access = H5Pcreate(H5P_FILE_ACCESS);
    H5Pset_fapl_mpio(access, MPI_COMM_WORLD, MPI_INFO_NULL);
    /* The second step replaces a file that every mount has cached. */
    for (int step = 0; step < STEPS; step++) {
        hid_t file = H5Fcreate("grid.h5", H5F_ACC_TRUNC, H5P_DEFAULT, access);
        CHECK(file >= 0);
        for (int set = 0; set < 3; set++) write_columns(file, step, set);
        CHECK(H5Fclose(file) >= 0);
        for (int turn = 0; turn <= ranks; turn++) {
            MPI_Barrier(MPI_COMM_WORLD);
            if (turn == rank) verify(step);
        }
    }
    H5Pclose(access);
    return end_job();
}
