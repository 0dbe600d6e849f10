/* Which ops a rank can compute for its own part of one axis, and which part of each operand that takes. */
#ifndef FUSE8_PASSES_SPLIT_AXES_H
#define FUSE8_PASSES_SPLIT_AXES_H

#include "ir/graph.h"

bool is_elementwise(const Graph *g, const Node *node);
bool keeps_tokens(const Graph *g, const Node *node); /* each row of its result comes from that row of its operands */
bool only_rearranges(const Node *node);              /* or is a param */

/* Into equal parts. Only a reshape can do so with its last axis. */
bool can_split_axis(const Graph *g, const Node *node, int axis, int ranks);

/* The axis of the operand that is then split with it; NONE if every rank needs all of it. */
int operand_split_axis(const Graph *g, const Node *node, int operand, int axis);

#endif
