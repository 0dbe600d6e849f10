/* Collectives on MPI, a message at a time through a link's scratch. MPI only moves the terms of a sum: it has no 16-bit
 * floats, and the order in which it adds depends on the size of a message. */
#include "runtime/comm/mpi.h"

#include <stdlib.h>
#include <string.h>

#include "base/block.h"
#include "runtime/simd/kernel_sets.h"

enum { MESSAGE_BYTES = 4 << 20, ADDED_AT_ONCE = 1024 };

typedef struct MpiLink {
    Link link;
    MpiGroup *group;
    const SimdKernels *simd;
    MpiComm groups[AXES_SETS];     /* by mesh_spanned; NULL until connected */
    char *message, *terms;         /* the two halves of the scratch, each with a part for every rank of a group */
    int *sent, *received, *starts; /* of an all-to-all, in bytes: after those, with a number for every rank */
} MpiLink;

/* One collective under way. */
typedef struct Exchange {
    MpiLink *link;
    MpiComm comm;
    int rank, size; /* within the process group */
    DType dtype;
    int64_t element;   /* its bytes */
    int64_t most_part; /* in elements */
} Exchange;

#define AWAIT(e, ...) MPI_AWAIT((e)->link->group, &(e)->link->link.awaited, __VA_ARGS__)

static Status gather_parts(const Exchange *e, int64_t part, Diag *diag) {
    MpiType byte = e->link->group->mpi.byte;
    AWAIT(e, MPI_Iallgather, IN_PLACE, 0, byte, e->link->message, (int)(part * e->element), byte, e->comm);
    return OK;
}

/* Gives each rank the sum of its part of the message: in FP32, in the order of the ranks, and rounded once. */
static Status sum_parts(const Exchange *e, int64_t part, char *to, Diag *diag) {
    const MpiLink *link = e->link;
    MpiType byte = link->group->mpi.byte;
    int bytes = (int)(part * e->element);
    AWAIT(e, MPI_Ialltoall, link->message, bytes, byte, link->terms, bytes, byte, e->comm);
    float sums[ADDED_AT_ONCE], term[ADDED_AT_ONCE];
    for (int64_t at = 0; at < part; at += ADDED_AT_ONCE) {
        int64_t count = min64(ADDED_AT_ONCE, part - at);
        link->simd->decode(sums, link->terms + at * e->element, e->dtype, count);
        for (int rank = 1; rank < e->size; rank++) {
            link->simd->decode(term, link->terms + (rank * part + at) * e->element, e->dtype, count);
            link->simd->add_into(sums, term, count);
        }
        link->simd->encode(to + at * e->element, sums, e->dtype, count);
    }
    return OK;
}

static void copy_elements(const Exchange *e, char *to, int64_t to_at, const char *from, int64_t from_at,
                          int64_t count) {
    memcpy(to + to_at * e->element, from + from_at * e->element, (size_t)(count * e->element));
}

static Status gather(const Exchange *e, const Transfer *transfer, Diag *diag) {
    for (int64_t at = 0; at < transfer->count; at += e->most_part) {
        int64_t part = min64(e->most_part, transfer->count - at);
        copy_elements(e, e->link->message, e->rank * part, transfer->from, at, part);
        TRY(gather_parts(e, part, diag));
        for (int rank = 0; rank < e->size; rank++)
            copy_elements(e, transfer->to, rank * transfer->count + at, e->link->message, rank * part, part);
    }
    return OK;
}

static Status reduce_scatter(const Exchange *e, const Transfer *transfer, Diag *diag) {
    for (int64_t at = 0; at < transfer->count; at += e->most_part) {
        int64_t part = min64(e->most_part, transfer->count - at);
        for (int rank = 0; rank < e->size; rank++)
            copy_elements(e, e->link->message, rank * part, transfer->from, rank * transfer->count + at, part);
        TRY(sum_parts(e, part, transfer->to + at * e->element, diag));
    }
    return OK;
}

/* ---- The all-to-all, which moves only the rows that are used. All ranks know the routes, so no counts need travel. */

/* The part of every slot that one message covers. */
typedef struct Piece {
    int64_t row, rows;
    int64_t at, bytes; /* within each row */
} Piece;

typedef enum Way { TO_SCRATCH, FROM_SCRATCH } Way;

static bool visits(const Routes *routes, int home, int64_t row, int host) {
    const int32_t *experts = routes->experts + (home * routes->rows + row) * routes->choices;
    for (int64_t choice = 0; choice < routes->choices; choice++)
        if (experts[choice] >= 0 && experts[choice] / routes->held == host)
            return true;
    return false;
}

/* Copies the used rows between a slot and that peer's part of the scratch, and gives their bytes. With no slot, only
 * counts them. */
static int move_rows(const Exchange *e, const Routes *routes, Piece piece, int peer, Way way, char *slot,
                     int64_t row_bytes) {
    bool is_home = (way == TO_SCRATCH) != routes->returns;
    char *packed = (way == TO_SCRATCH ? e->link->message : e->link->terms) + e->link->starts[peer];
    int64_t moved = 0;
    for (int64_t row = piece.row; row < piece.row + piece.rows; row++) {
        if (!visits(routes, is_home ? e->rank : peer, row, is_home ? peer : e->rank))
            continue;
        if (slot && way == TO_SCRATCH)
            memcpy(packed + moved, slot + row * row_bytes + piece.at, (size_t)piece.bytes);
        else if (slot)
            memcpy(slot + row * row_bytes + piece.at, packed + moved, (size_t)piece.bytes);
        moved += piece.bytes;
    }
    return (int)moved;
}

static Status exchange_piece(const Exchange *e, const Collective *collective, Piece piece, Diag *diag) {
    const MpiLink *link = e->link;
    const Routes *routes = &collective->routes;
    const Transfer *slots = collective->transfers;
    int64_t slot_bytes = slots->count * e->element, row_bytes = slot_bytes / routes->rows;
    for (int peer = 0; peer < e->size; peer++) {
        char *from = (char *)slots->from + (routes->returns ? peer * slot_bytes : 0);
        link->starts[peer] = peer * (MESSAGE_BYTES / e->size);
        link->sent[peer] = move_rows(e, routes, piece, peer, TO_SCRATCH, from, row_bytes);
        link->received[peer] = move_rows(e, routes, piece, peer, FROM_SCRATCH, NULL, row_bytes);
    }
    MpiType byte = link->group->mpi.byte;
    AWAIT(e, MPI_Ialltoallv, link->message, link->sent, link->starts, byte, link->terms, link->received, link->starts,
          byte, e->comm);
    for (int peer = 0; peer < e->size; peer++)
        move_rows(e, routes, piece, peer, FROM_SCRATCH, slots->to + peer * slot_bytes, row_bytes);
    return OK;
}

static Status all_to_all(const Exchange *e, const Collective *collective, Diag *diag) {
    int64_t rows = collective->routes.rows, row_bytes = collective->transfers->count * e->element / rows;
    int64_t room = MESSAGE_BYTES / e->size, most_rows = max64(room / row_bytes, 1);
    for (int64_t row = 0; row < rows; row += most_rows)
        for (int64_t at = 0; at < row_bytes; at += room)
            TRY(exchange_piece(e, collective,
                               (Piece){row, min64(most_rows, rows - row), at, min64(room, row_bytes - at)}, diag));
    return OK;
}

/* ---- Sums and maxima */

/* A place among the transfers of a sum, which count as one run of elements. */
typedef struct Cursor {
    const Transfer *transfer, *end;
    int64_t at;
} Cursor;

/* Copies the next message, and returns its elements. */
static int64_t move_message(const Exchange *e, Cursor *cursor, Way way) {
    int64_t moved = 0, room = e->most_part * e->size;
    while (cursor->transfer < cursor->end && moved < room) {
        int64_t count = min64(cursor->transfer->count - cursor->at, room - moved);
        if (count && way == FROM_SCRATCH)
            copy_elements(e, cursor->transfer->to, cursor->at, e->link->message, moved, count);
        else if (count)
            copy_elements(e, e->link->message, moved, cursor->transfer->from, cursor->at, count);
        moved += count;
        cursor->at += count;
        if (cursor->at == cursor->transfer->count)
            *cursor = (Cursor){cursor->transfer + 1, cursor->end};
    }
    return moved;
}

static Status sum_message(const Exchange *e, int64_t count, Diag *diag) {
    int64_t part = ceil_div(count, e->size);
    memset(e->link->message + count * e->element, 0, (size_t)((part * e->size - count) * e->element));
    TRY(sum_parts(e, part, e->link->message + e->rank * part * e->element, diag));
    return gather_parts(e, part, diag);
}

static Status max_message(const Exchange *e, int64_t count, Diag *diag) {
    const Mpi *mpi = &e->link->group->mpi;
    AWAIT(e, MPI_Iallreduce, IN_PLACE, e->link->message, (int)count, mpi->int32, mpi->max, e->comm);
    return OK;
}

static Status reduce(const Exchange *e, const Collective *collective, Diag *diag) {
    Cursor read = {collective->transfers, collective->transfers + collective->count}, written = read;
    for (;;) {
        int64_t count = move_message(e, &read, TO_SCRATCH);
        if (!count)
            return OK;
        TRY((collective->kind == COLLECTIVE_ALL_MAX ? max_message : sum_message)(e, count, diag));
        move_message(e, &written, FROM_SCRATCH);
    }
}

static Status transport_check(Link *link, Diag *diag) {
    return mpi_check(((MpiLink *)link)->group, diag);
}

static Status exchange(MpiLink *link, const Collective *collective, Diag *diag) {
    TRY(mpi_check(link->group, diag));
    MeshAxes over = mesh_spanned(link->link.mesh, collective->over);
    if (!link->groups[over])
        return fail_unconnected(over, diag);
    DType dtype = collective->kind == COLLECTIVE_ALL_MAX ? DTYPE_I32 : collective->dtype;
    Exchange e = {
        .link = link,
        .comm = link->groups[over],
        .rank = link_index(&link->link, over),
        .size = link_ranks(&link->link, over),
        .dtype = dtype,
        .element = dtype_size(dtype),
    };
    e.most_part = MESSAGE_BYTES / e.size / e.element;
    if (collective->kind == COLLECTIVE_ALL_GATHER)
        return gather(&e, collective->transfers, diag);
    if (collective->kind == COLLECTIVE_ALL_TO_ALL)
        return all_to_all(&e, collective, diag);
    if (collective->kind != COLLECTIVE_ALL_MAX && !dtype_is_wide(dtype))
        return FAIL(diag, ERR_INTERNAL, "only f32, bf16 and f16 can be summed over ranks");
    return collective->kind == COLLECTIVE_REDUCE_SCATTER ? reduce_scatter(&e, collective->transfers, diag)
                                                         : reduce(&e, collective, diag);
}

static Status transport_run(Link *link, const Collective *collective, void *stream, Diag *diag) {
    (void)stream;
    Status status = exchange((MpiLink *)link, collective, diag);
    if (status != OK)
        link->broken = true;
    return status;
}

/* Open MPI frees a communicator without waiting for the other ranks. */
static void transport_close(Link *base) {
    MpiLink *link = (MpiLink *)base;
    for (MeshAxes over = 0; over < AXES_SETS && mpi_is_usable(link->group); over++)
        if (link->groups[over])
            link->group->mpi.MPI_Comm_free(&link->groups[over]);
    if (!link->group->failed)
        block_destroy(link->message);
    free(link);
}

static Status transport_connect(Link *base, MeshAxes over, Diag *diag) {
    MpiLink *link = (MpiLink *)base;
    if (link->groups[over])
        return OK;
    return mpi_split(link->group, mesh_group(base->mesh, over, base->rank), &link->groups[over], diag);
}

static Status open_link(MpiLink *link, Diag *diag) {
    MpiGroup *group = link->group;
    int64_t ranks = link_ranks(&link->link, AXES_ALL),
            bytes = (int64_t)2 * MESSAGE_BYTES + 3 * ranks * (int64_t)sizeof(int);
    TRY(block_create(bytes, "the scratch for MPI", &link->message, diag));
    link->terms = link->message + MESSAGE_BYTES;
    link->sent = (int *)(link->terms + MESSAGE_BYTES);
    link->received = link->sent + ranks;
    link->starts = link->received + ranks;
    TRY(link_connect(&link->link, AXES_ALL, diag));
    int threads = 0;
    group->mpi.MPI_Query_thread(&threads);
    link->link.any_thread = threads >= THREADS_IN_TURN;
    return OK;
}

Status mpi_link(MpiGroup *group, Mesh mesh, Link **opened, Diag *diag) {
    static const Transport transport = {transport_connect, transport_run, transport_check, transport_close};
    MpiLink *link = malloc(sizeof *link);
    if (!link)
        return FAIL_MEMORY(diag);
    *link = (MpiLink){
        .link =
            {.transport = &transport, .rank = group->rank, .mesh = mesh, .timeout = group->timeout, .awaited = true},
        .group = group,
        .simd = best_simd(),
    };
    Status status = open_link(link, diag);
    if (status == OK)
        *opened = &link->link;
    else
        transport_close(&link->link);
    return status;
}
