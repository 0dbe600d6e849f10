/* What a random spec is written with: the tensors so far, with enough of their types to keep each new line valid.
 *
 * C leaves the order of a call's arguments open, so no call takes more than one that draws a random number. */
#ifndef FUSE8_TESTS_RANDOM_WRITER_H
#define FUSE8_TESTS_RANDOM_WRITER_H

#include "tests/random/program.h"

enum { MOST_AXES = 4, MOST_VALUES = 384 };

typedef struct Axis {
    const char *text; /* equal texts are equal sizes */
    int bound;
    bool varies;
} Axis;

typedef struct Axes {
    int rank;
    Axis items[MOST_AXES];
} Axes;

typedef enum Origin { ORIGIN_COMPUTED, ORIGIN_INPUT, ORIGIN_PARAM, ORIGIN_FROZEN } Origin;

typedef struct Variable {
    const char *name;
    DType dtype;
    Axes axes;
    Origin origin;
    int last_read;   /* by the writer's clock; 0 if never */
    bool is_private; /* it lies on the rank of an expert, so only the next line may read it */
} Variable;

typedef struct Writer {
    uint64_t random;
    bool trains;
    bool is_all_f32;
    bool has_rope_by_rows; /* which no cache may follow */
    bool has_fp4;
    int tp, ep;
    int routers;
    bool is_sharded;   /* some linear is */
    DType dtype;       /* of most tensors */
    int mixing;        /* one in so many has another; 0 for none */
    int most_elements; /* of a tensor */
    Variable values[MOST_VALUES];
    int count, clock;
    const char *inputs, *body; /* of the entry, and of the layer that is being written */
    const char *layers;        /* that those call */
} Writer;

/* ---- writer.c */

int draw(Writer *w, int count);
bool one_in(Writer *w, int count);
const char *perhaps(Writer *w, int one_of, const char *text); /* or "" */
const char *draw_word(Writer *w, const char *const *words, int count);
#define ONE_OF(w, ...) draw_word(w, (const char *const[]){__VA_ARGS__}, COUNT_OF(((const char *const[]){__VA_ARGS__})))
DType draw_dtype(Writer *w);
int draw_size(Writer *w, int most); /* often just at or beside the edge of a vector, a tile or a block */

int draw_shardable(Writer *w, int most); /* such a size that tp mostly divides, and its halves too */

Axis fixed_axis(int size);
Axis join_axes(Axis a, char sign, Axis b); /* '+' or '*' */
Axes vector_of(Axis length);
Axes matrix_of(Axis rows, Axis columns);
Axis last_axis(Axes axes);
Axes leading_axes(Axes axes);
Axes with_last_axis(Axes axes, Axis last); /* appended */
Axes with_columns(Axes axes, Axis columns);
int axes_bound(Axes axes); /* of the elements, with an empty axis as 1 */
const char *axes_text(Axes axes);

void write_line(Writer *w, const char *format, ...) PRINTF_LIKE(2);
const char *use(Writer *w, Variable *value); /* its name; notes that it is read */
Variable *add_variable(Writer *w, DType dtype, Axes axes);
Variable *assign(Writer *w, DType dtype, Axes axes, const char *format, ...) PRINTF_LIKE(4);
Variable *add_input(Writer *w, const char *stem, DType dtype, Axes axes);
Variable *add_param(Writer *w, Axes axes, Origin origin);

Variable *draw_operand(Writer *w);              /* any tensor of floats, and mostly a recent one */
const char *draw_partner(Writer *w, Axes axes); /* floats of that shape: an earlier tensor, a new param or an input */

Variable *last_named(Writer *w, const char *name);

int columns_of(const Variable *x);
bool has_fixed_row(const Variable *x);
bool fits(const Writer *w, Axes axes, int times);
Axis draw_width(Writer *w, const Variable *x);
int draw_divisor(Writer *w, int number);

/* ---- ops.c */

void write_op(Writer *w);

/* ---- linears.c */

/* Writes a few lines that use x, or returns false if x does not suit it. */
typedef bool OpWriter(Writer *w, Variable *x);
OpWriter write_linear, write_sibling_linears, write_mlp, write_grouped_linear, write_experts, write_cross_entropy,
    write_head;

Variable *project(Writer *w, Variable *x, Axis width);
void write_sharded_linear(Writer *w);                     /* for a program that has drawn none */
void write_adapted_linear(Writer *w, const char *result); /* nothing else reads its weight, so LoRA can adapt it */
const char *draw_precision(Writer *w);                    /* the options of a linear or a layer call */

#endif
