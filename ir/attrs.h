/* The compile-time settings of a node. One flat struct serves every op, and zero means "not set". */
#ifndef FUSE8_IR_ATTRS_H
#define FUSE8_IR_ATTRS_H

#include "base/mesh.h"
#include "base/polynomial.h"
#include "base/recipe.h"
#include "base/scaling.h"
#include "base/terms.h"

typedef enum Accumulate { ACCUMULATE_UNSET, ACCUMULATE_FAST, ACCUMULATE_PRECISE } Accumulate;
typedef enum Parallel { PARALLEL_UNSET, PARALLEL_COLUMN, PARALLEL_ROW } Parallel;

extern const char *const accumulate_names[];
extern const char *const parallel_names[];

/* The layout in which the same bytes are the transposed matrix. */
static inline Layout layout_flipped(Layout layout) {
    return layout == LAYOUT_K_INNER ? LAYOUT_K_OUTER : LAYOUT_K_INNER;
}

/* Has no padding, so equal settings have equal bytes. */
typedef struct Attrs {
    double value;           /* a constant; a fill; the target of a scale; a linear's static input amax */
    double eps;             /* norms */
    double theta;           /* rope_table */
    double scale, softcap;  /* attention */
    double amax_limit;      /* matmul: a larger amax of the input counts as this */
    double dropout;         /* attention: the probability for each weight */
    int32_t role;           /* TensorRole, of an input or output */
    int32_t fill;           /* Fill, of an input or param */
    int32_t frozen;         /* param */
    int32_t index;          /* result; prepared; a param in its stack; the operand of a pointwise_grad; a chunk */
    int32_t of;             /* the Op that this one applies or differentiates */
    int32_t zero_centered;  /* norms */
    int32_t inverse;        /* rope */
    int32_t heads;          /* attention */
    int32_t causal, window; /* attention */
    int32_t value_size;     /* paged_attention: of a head */
    int32_t is_latent;      /* paged_attention: a head's value is the start of its key, and is not stored again */
    int32_t gemm;           /* GemmRole */
    int32_t a_layout, b_layout;
    int32_t recipe, format;                /* matmul: what the spec asks for */
    int32_t gemm_recipes[GEMM_ROLE_COUNT]; /* matmul: each GEMM's own, which comes before `recipe` */
    int32_t input_recipe;  /* matmul: if set, the input is cast by this one, and only the weight by `recipe` */
    int32_t is_head;       /* matmul: it takes the options' recipe, whatever a checkpoint stores */
    int32_t is_lora;       /* matmul: it is an adapter's, and none of the model's linears */
    int32_t shares_weight; /* matmul: its weight is frozen, and one copy serves Fprop and Dgrad */
    int32_t accumulate;
    int32_t parallel;
    int32_t padded;    /* matmul: PADDED_ bits. Others: the buffer is padded along both axes, with zeros */
    int32_t multiple;  /* of a padded size */
    int32_t few_rows;  /* matmul: it runs only for up to FEW_ROWS, as a generated kernel */
    int32_t groups;    /* how many the rows are divided into: by the offsets operand, or without one evenly */
    Blocking blocking; /* of a cast by blocks, and of its scales */
    int32_t rule;      /* ScaleRule */
    int32_t transposed;
    MeshAxes over;    /* an op between ranks: the axes of its process group */
    MeshAxes sharded; /* a named tensor: along these axes each rank has its own shard of `split_axis` */
    MeshAxes partial; /* the same, but each has a term of a sum or a maximum. all_gather: its result's gradient is so */
    int32_t in_place; /* all_reduce, all_max: it overwrites its operand. Those of one region travel together */
    int32_t deferred; /* all_reduce: it runs only after the last micro-batch */
    int32_t segments; /* of a split axis: one more than their place among the graph's sizes */
    int32_t split_axis; /* param, and its gradient */
    MeshAxes sliced;    /* a named tensor: along these axes each rank has only a slice of its shard, as in PlanTensor */
    int32_t unsliced;   /* the shape of that shard, as sizes_intern_segments numbers it */
    int32_t peers;      /* a named tensor that only one rank along ep holds: see sizes_add_peers */
    Extent used_rows;   /* offsets that leave rows spare: how many the groups fill if the routing is even */
    Extent chunk;       /* the rows that its kernel takes at a time, between collectives */
    Extent start, size, inner;
    int32_t recomputed; /* a second copy of a node, which fusion leaves for its reader to take */
    int32_t power;      /* moment */
    int32_t axis;       /* slice_rows, place_rows */
    int32_t order;      /* permute_rows */
    int32_t unused;     /* always 0: it takes the place of padding */
} Attrs;

typedef enum AttrKind { ATTR_NUMBER, ATTR_INTEGER, ATTR_WORD, ATTR_EXTENT, ATTR_AXES } AttrKind;

/* Describes a field, for the text form. */
typedef struct AttrField {
    const char *name;
    size_t offset;
    AttrKind kind;
    const char *const *words;
} AttrField;

extern const AttrField attr_fields[]; /* ends with a NULL name */

#endif
