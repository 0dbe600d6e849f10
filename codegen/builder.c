#include <string.h>

#include "codegen/codegen.h"

PlanBuilder *builder_create(Sizes *sizes) {
    PlanBuilder *b = NEW(sizes->arena, PlanBuilder, 1);
    *b = (PlanBuilder){sizes->arena, sizes};
    builder_text(b, "");
    builder_extent(b, EXTENT_ZERO);
    builder_extent(b, EXTENT_ONE);
    for (int dim = 0; dim < sizes->dim_count; dim++)
        PUSH(b->arena, b->dims, (PlanDim){sizes->bounds[dim], builder_text(b, sizes->dim_names[dim])});
    return b;
}

Text builder_text(PlanBuilder *b, const char *text) {
    int32_t *offset = map_name_slot(b->arena, &b->string_index, text);
    if (*offset == NONE) {
        *offset = b->strings.count;
        for (size_t i = 0, length = strlen(text); i <= length; i++)
            PUSH(b->arena, b->strings, text[i]);
    }
    return *offset;
}

Extent builder_extent(PlanBuilder *b, Extent extent) {
    if (extent <= EXTENT_ONE && extent < b->extents.count)
        return extent;
    int32_t *index = map_slot(b->arena, &b->extent_index, &extent, sizeof extent);
    if (*index == NONE) {
        *index = b->extents.count;
        PUSH(b->arena, b->extents, b->sizes->extents.items[extent]);
    }
    return *index;
}

static TensorRole role_of(const Node *node) {
    return node->op == OP_PARAM ? ROLE_PARAM : node->op == OP_STATE ? ROLE_STATE : (TensorRole)node->attrs.role;
}

int32_t builder_tensor(PlanBuilder *b, const Node *node) {
    int32_t *index = map_name_slot(b->arena, &b->tensor_index, node->name);
    if (*index != NONE)
        return b->tensors.items[*index].role == (int32_t)role_of(node) ? *index : NONE;
    *index = b->tensors.count;
    PlanTensor tensor = {node->attrs.value,       builder_text(b, node->name),
                         role_of(node),           node->dtype,
                         node->attrs.fill,        .frozen = node->op == OP_PARAM && node->attrs.frozen,
                         .rank = node->shape.rank};
    for (int axis = 0; axis < node->shape.rank; axis++)
        tensor.shape[axis] = builder_extent(b, node->shape.axes[axis]);
    PUSH(b->arena, b->tensors, tensor);
    return *index;
}

void builder_add_remarks(PlanBuilder *b, const Remarks *remarks) {
    for (int i = 0; i < remarks->list.count; i++) {
        const Remark *remark = &remarks->list.items[i];
        Text pass = builder_text(b, remark->pass), text = builder_text(b, remark->text);
        PUSH(b->arena, b->remarks, (PlanRemark){pass, text, remark->line, remark->applied, remark->count});
    }
}

Plan builder_draft(const PlanBuilder *b, PlanSource source) {
#define BORROW_TABLE(Type, name) .name = {b->name.items, b->name.count},
    return (Plan) {
        source, PLAN_TABLES(BORROW_TABLE)
    };
}
