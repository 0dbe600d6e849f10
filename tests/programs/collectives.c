/* Under mpirun on three ranks: the MPI transport against plain loops, on sizes that take several messages. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "runtime/comm/mpi.h"

enum { RANKS = 3, PART = 750001, COUNT = RANKS * PART };

static Diag diag;
static char own[COUNT * 4], got[COUNT * 4], want[COUNT * 4];

static void require(bool holds, const char *what) {
    if (!holds) {
        fprintf(stderr, "%s %s\n", what, diag.message);
        exit(1);
    }
}

/* Terms of such different sizes that their order matters. They repeat with a prime period, to be quick to make. */
enum { PERIOD = 1009 };

static float term(DType dtype, int rank, int64_t index) {
    uint32_t bits = (uint32_t)(index * RANKS + rank + 1) * 2654435761U;
    return (float)dtype_round(dtype, (int32_t)bits * 0x1p-31 * (1 << bits % 13));
}

static void repeat(char *values, int64_t size) {
    for (int64_t at = PERIOD; at < COUNT; at += PERIOD)
        memcpy(values + at * size, values, (size_t)(min64(PERIOD, COUNT - at) * size));
}

static void run(Link *link, CollectiveKind kind, DType dtype, const Transfer *transfers, int count) {
    require(link->transport->run(link, &(Collective){kind, AXES_ALL, dtype, transfers, count}, NULL, &diag) == OK,
            "run:");
}

static void check_sums(Link *link, DType dtype) {
    int64_t size = dtype_size(dtype), part = PART * size;
    for (int i = 0; i < PERIOD; i++) {
        dtype_store(dtype, own, i, term(dtype, link->rank, i));
        dtype_store(dtype, want, i, term(dtype, 0, i) + term(dtype, 1, i) + term(dtype, 2, i));
    }
    repeat(own, size);
    repeat(want, size);

    run(link, COLLECTIVE_REDUCE_SCATTER, dtype, &(Transfer){own, got + link->rank * part, PART}, 1);
    run(link, COLLECTIVE_ALL_GATHER, dtype, &(Transfer){got + link->rank * part, got, PART}, 1);
    require(!memcmp(got, want, (size_t)(COUNT * size)), "a scatter and a gather differ");

    const int64_t cuts[] = {0, 1, 1, 1000, COUNT - 7, COUNT};
    Transfer transfers[COUNT_OF(cuts) - 1];
    for (int i = 0; i < COUNT_OF(transfers); i++)
        transfers[i] = (Transfer){own + cuts[i] * size, own + cuts[i] * size, cuts[i + 1] - cuts[i]};
    run(link, COLLECTIVE_ALL_REDUCE, dtype, transfers, 2);
    run(link, COLLECTIVE_ALL_REDUCE, dtype, transfers + 2, COUNT_OF(transfers) - 2);
    require(!memcmp(own, want, (size_t)(COUNT * size)), "a sum in place differs");
}

/* Each rank has one expert. Rows go out and come back, and those that are not used stay as they were. */
static void check_all_to_all(Link *link, int rows, int64_t width) {
    enum { CHOICES = 2 };
    static int32_t experts[RANKS * PERIOD][CHOICES];
    for (int row = 0; row < RANKS * rows; row++) {
        experts[row][0] = row % 4 - 1;
        experts[row][1] = row % 5 == 0 ? 2 : NONE;
    }
    for (int returns = 0; returns < 2; returns++) {
        for (int64_t row = 0; row < (int64_t)RANKS * rows; row++) {
            int peer = (int)(row / rows), at = (int)(row % rows), host = returns ? peer : link->rank;
            const int32_t *chosen = experts[(returns ? link->rank : peer) * rows + at];
            memset(own + row * width, 1 + link->rank + (int)(row % 7) * RANKS, (size_t)width);
            int sent = 1 + peer + (returns ? link->rank * rows + at : at) % 7 * RANKS;
            memset(want + row * width, chosen[0] == host || chosen[1] == host ? sent : 0, (size_t)width);
        }
        memset(got, 0, sizeof got);
        Transfer slots = {own, got, rows * width};
        Collective all = {
            COLLECTIVE_ALL_TO_ALL, AXES_ALL, DTYPE_E4M3, &slots, 1, {*experts, rows, CHOICES, 1, returns}};
        require(link->transport->run(link, &all, NULL, &diag) == OK, "run:");
        require(!memcmp(got, want, (size_t)(RANKS * slots.count)), "an all-to-all differs");
    }
}

int main(void) {
    MpiGroup *group;
    Link *link;
    diag_init(&diag);
    require(mpi_join(NULL, 100, &group, &diag) == OK && group->size == RANKS, "join:");
    require(mpi_link(group, mesh_of(RANKS, 1), &link, &diag) == OK && link->any_thread, "link:");
    for (DType dtype = DTYPE_F32; dtype <= DTYPE_F16; dtype++)
        check_sums(link, dtype);
    check_all_to_all(link, PERIOD, 2500);
    check_all_to_all(link, 2, 1450000); /* a row is more than a message */
    int32_t values[] = {link->rank, -1 - link->rank};
    run(link, COLLECTIVE_ALL_MAX, DTYPE_I32, &(Transfer){(char *)values, (char *)values, 2}, 1);
    require(values[0] == RANKS - 1 && values[1] == -1, "a maximum differs");
    link->transport->close(link);
    mpi_leave(group);
    return 0;
}
