/* codegen/ turns fused graphs into the tables of a plan: the schedule, the memory plan, and each region lowered to a
 * body. A back end, from cpu/ or cuda/, makes code of the bodies. */
#ifndef FUSE8_CODEGEN_CODEGEN_H
#define FUSE8_CODEGEN_CODEGEN_H

#include "base/precision.h"
#include "ir/graph.h"
#include "ir/remarks.h"
#include "plan/plan.h"

typedef struct Backend Backend; /* see kernels.h */

/* A tile instruction until the plan is sealed. All layers have the same few forms, so this is a fifth of the size. */
typedef struct PackedInstr {
    int32_t form; /* the rest of it, with registers that count from its program's first */
    int32_t first_register, buffer, helper, scales;
} PackedInstr;

/* A plan under construction, in the compiler's arena. */
typedef struct PlanBuilder {
    Arena *arena;   /* for tables: see arena_open_for_tables */
    Arena *scratch; /* of the graph whose code is being made */
    Backend *backend;
    Sizes *sizes; /* shared by the graphs of all variants */
#define DECLARE_VECTOR(Type, name) VEC(Type)(name);
    PLAN_TABLES(DECLARE_VECTOR)
#undef DECLARE_VECTOR
    VEC(PackedInstr) packed_instrs; /* in place of `instrs`, which has only its count */
    VEC(TileInstr) instr_forms;
    Map form_index, string_index, extent_index, tensor_index;
    Indices peers;             /* by tensor, as its node has them. The others of each list are added at the end */
    VEC(const char *) sources; /* of the modules, until they are compiled */
    bool keeps_no_copies;      /* of the params that only prepare stages read */
    bool places_params;        /* see passes.h */
    PrecisionFacts precision;
    int64_t weight_bytes;
    bool scales_span_tokens;
} PlanBuilder;

PlanBuilder *builder_create(Sizes *sizes, Backend *backend);
void builder_add_dims(PlanBuilder *b); /* those that the passes have added since the last call too */
Text builder_text(PlanBuilder *b, const char *text);

/* The plan keeps only the sizes that it uses, under numbers of its own. A run checks each to be zero or more. */
Extent builder_extent(PlanBuilder *b, Extent extent);

/* These two take one of the plan's own numbers: the graphs' number for that size, and its largest value. */
Extent builder_graph_extent(const PlanBuilder *b, Extent own);
int64_t builder_bound(const PlanBuilder *b, Extent own);

/* The index of the tensor that an input, param, state or output node names. NONE if another has that name. */
int32_t builder_tensor(PlanBuilder *b, const Node *node);

/* Its registers count from `first_register`. */
void builder_add_instr(PlanBuilder *b, TileInstr instr, int32_t first_register);

void builder_add_remarks(PlanBuilder *b, const Remarks *remarks);

/* Moves the tables into a plan one at a time, so that none is held twice for long. That is the builder's end. */
MUST_USE Status builder_seal(PlanBuilder *b, PlanSource source, Plan **plan, Diag *diag);

/* Schedules a fused graph, plans its memory and lowers its regions. */
MUST_USE Status codegen_variant(PlanBuilder *b, const Graph *g, const Target *target, Guard guard);

/* Gives each module its machine code. Does nothing for the CPU. */
MUST_USE Status codegen_compile_modules(PlanBuilder *b, const Target *target, Diag *diag);

#endif
