/* Finds the head of a cross-entropy: the nodes whose values have the shape of its logits, and those that read them.
 * That takes in the linear, a bias, a soft cap or an adapter, and the gradients of all those. */
#ifndef FUSE8_PASSES_HEAD_H
#define FUSE8_PASSES_HEAD_H

#include "ir/graph.h"

/* What a node is to the head. From HEAD_INNER on it is part of it. Views never are. */
typedef enum HeadPart {
    HEAD_NONE,
    HEAD_FOLLOWER, /* it depends on a result that the head has in forward, as the mean of the losses does */
    HEAD_INNER,    /* it has the shape of the logits, and only the head reads it */
    HEAD_ROWS,     /* a result with a row for each token, such as the losses or the input's gradient */
    HEAD_SUM,      /* a result that is a sum over the tokens, such as the weight's gradient */
} HeadPart;

typedef struct Head {
    Ref loss;
    Extent tokens, classes;
    HeadPart *parts;               /* by node */
    Ref first_result[STAGE_COUNT]; /* or 0. All that the head reads in that stage comes before it */
    bool needs_only_labelled_rows; /* the others add zeros to every result, and it reads no integers but the labels */
    const char *obstacle;          /* why it cannot run on some of the tokens at a time; NULL if it can */
} Head;

Ref find_widest_loss(const Graph *g); /* the cross-entropy with the most logits, or 0 */
Head find_head(const Graph *g, Ref loss);

/* Looks through views. */
static inline bool head_has(const Graph *g, const Head *head, Ref seen) {
    return head->parts[graph_storage(g, seen)] >= HEAD_INNER;
}

/* Whether that operand of one of its nodes has a row for each token. */
bool head_reads_rows(const Graph *g, const Head *head, Ref ref, int operand);

#endif
