/* Keeps spare rows out of sums over rows, such as the gradient of a gain that all experts share.
 *
 *     %s = column_sum(%rows)    =>    %t = column_sum(%rows, %offsets) groups=2
 *                                     %s = column_sum(%t)
 */
#include "ir/build.h"
#include "ir/spare_rows.h"
#include "passes/passes.h"

void pass_sum_used_rows(Graph *g, UNUSED PassContext *cx) {
    const Ref *used_by = graph_spare_rows(g, g->scratch);
    for (Ref ref = 1, count = g->nodes.count; ref < count; ref++) {
        Node sum = *node_at(g, ref);
        if (sum.op != OP_COLUMN_SUM || sum.attrs.groups || !used_by[ref])
            continue;
        graph_cursor_at(g, ref);
        Ref by_group = graph_add(g, (Node){OP_COLUMN_SUM,
                                           DTYPE_F32,
                                           {sum.operands[0], used_by[ref]},
                                           .attrs.groups = count_groups(g, used_by[ref])});
        node_at(g, ref)->operands[0] = by_group;
    }
    graph_reorder(g, NULL);
}
