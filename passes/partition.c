#include "passes/partition.h"

#include "ir/spare_rows.h"

/* What gathers rows must see them in its own groups, and a GEMM finishes them group by group. */
static Banding banding_of(const Target *target, const Node *node, Ref used_by) {
    bool gathers_rows = node->attrs.groups || node_completes_last(node) || node->op == OP_FEW_ROWS_AMAX;
    Banding banding = {gathers_rows || node->op == OP_MATMUL, node->attrs.groups, node_offsets(node),
                       .used_by = used_by};
    if (node->op == OP_MATMUL && node->attrs.gemm == GEMM_WGRAD)
        banding.offsets = 0;
    if (node->op == OP_QUANTIZE_BLOCKS && blocking_rows(node->attrs.blocking) > 1)
        banding.rows = blocking_rows(node->attrs.blocking);
    else if (node->op == OP_TRANSPOSE && target->architecture)
        banding.rows = MX_BLOCK; /* shared memory holds no more */
    return banding;
}

bool partition_bands_agree(const Group *a, const Group *b) {
    Banding x = a->banding, y = b->banding;
    if (x.used_by != y.used_by)
        return false;
    return !x.is_fixed || !y.is_fixed ||
           (x.groups == y.groups && x.offsets == y.offsets && (!x.rows || !y.rows || x.rows == y.rows));
}

/* Positions are even at first, which leaves room before each. */
Partition partition_create(Graph *g, const Target *target) {
    Partition p = {g, target, NEW(g->scratch, Group *, g->nodes.count), NEW(g->scratch, Indices, g->nodes.count)};
    const Ref *used_by = graph_spare_rows(g, g->scratch);
    for (Ref ref = 1; ref < g->nodes.count; ref++) {
        Node *node = node_at(g, ref);
        if (!node_does_work(node))
            continue;
        for (int i = 0; i < MAX_OPERANDS; i++)
            if (node->operands[i])
                PUSH(g->scratch, p.users[graph_storage(g, node->operands[i])], ref);
        bool is_core = node_class(node) >= CLASS_CONTRACTION;
        node->phase = node->op == OP_RESULT ? node_at(g, node->operands[0])->phase : is_core ? PHASE_CORE : PHASE_ROWS;
        Group *group = node->op == OP_RESULT ? p.group_of[node->operands[0]] : NULL;
        if (!group) {
            group = NEW(g->scratch, Group, 1);
            *group = (Group){2 * (int64_t)ref, node->stage, node_domain(g, node), is_core ? ref : 0,
                             .banding = banding_of(target, node, used_by[ref])};
        }
        group->checks_data |= node_checks_data(node);
        group->writes_cache |= node->op == OP_STORE_ROWS;
        PUSH(g->scratch, group->members, ref);
        p.group_of[ref] = group;
    }
    return p;
}

Group *partition_producer(const Partition *p, const Node *node, int operand) {
    return p->group_of[graph_storage(p->g, node->operands[operand])];
}

bool partition_can_hoist(const Partition *p, const Group *earlier, const Group *later) {
    for (int m = 0; m < later->members.count; m++)
        for (int i = 0; i < MAX_OPERANDS; i++) {
            const Group *producer = partition_producer(p, node_at(p->g, later->members.items[m]), i);
            if (producer && producer != later && producer->position > earlier->position)
                return false;
        }
    return true;
}

bool partition_can_sink(const Partition *p, const Group *earlier, const Group *later) {
    for (int m = 0; m < earlier->members.count; m++) {
        const Indices *users = &p->users[earlier->members.items[m]];
        for (int u = 0; u < users->count; u++) {
            const Group *user = p->group_of[users->items[u]];
            if (user != earlier && user->position < later->position)
                return false;
        }
    }
    return true;
}

bool partition_streams(const Partition *p, const Group *earlier, Phase phase, const Group *later) {
    for (int m = 0; m < later->members.count; m++) {
        const Node *node = node_at(p->g, later->members.items[m]);
        for (int i = 0; i < MAX_OPERANDS; i++) {
            Ref from = graph_storage(p->g, node->operands[i]);
            if (p->group_of[from] == earlier && node_at(p->g, from)->phase == phase &&
                !node_streams_operand(p->g, node, i))
                return false;
        }
    }
    return true;
}

void partition_merge(Partition *p, Group *into, Group *from, Phase phase) {
    for (int m = 0; m < from->members.count; m++) {
        Ref ref = from->members.items[m];
        PUSH(p->g->scratch, into->members, ref);
        p->group_of[ref] = into;
        if (phase != PHASE_COUNT)
            node_at(p->g, ref)->phase = phase;
        else
            node_at(p->g, ref)->part = from->members.items[0];
    }
    if (phase <= PHASE_CORE && from->banding.is_fixed) {
        int32_t rows = (int32_t)max64(into->banding.rows, from->banding.rows);
        into->banding = from->banding;
        into->banding.rows = rows;
    }
    into->checks_data |= from->checks_data;
    into->writes_cache |= from->writes_cache;
    from->members.count = 0;
}

void partition_finish(Partition *p) {
    Graph *g = p->g;
    int64_t positions = 2 * (int64_t)g->nodes.count;
    const Group **at = NEW(g->scratch, const Group *, positions);
    for (Ref ref = 1; ref < g->nodes.count; ref++)
        if (p->group_of[ref])
            at[p->group_of[ref]->position] = p->group_of[ref];
    for (int64_t position = 0; position < positions; position++) {
        g->region_count += at[position] != NULL;
        for (int m = 0; at[position] && m < at[position]->members.count; m++)
            node_at(g, at[position]->members.items[m])->region = g->region_count;
    }
}
