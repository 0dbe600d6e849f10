/* The words that every description of a plan shares. */
#ifndef FUSE8_REPORT_EXPLAIN_WORDS_H
#define FUSE8_REPORT_EXPLAIN_WORDS_H

#include "plan/costs.h"

extern const char *const stage_titles[STAGE_COUNT];
Phrase bytes_text(int64_t bytes);
Phrase flops_text(double flops);
Phrase seconds_text(double seconds);
Phrase settings_text(const Plan *plan);
int kernel_number(const Plan *plan, const PlanKernel *kernel); /* within its stage, from 1 */
Phrase kernel_title(const Plan *plan, const PlanKernel *kernel);
Phrase gemm_name(const Plan *plan, const PlanGemm *gemm); /* of its linears */
Phrase gemm_text(const Plan *plan, const PlanGemm *gemm);
Phrase stream_title(const PlanKernel *kernel);

/* Takes the first line of a kernel's refusals, and moves `list` past it. False at the end. */
bool next_refusal(const char **list, Implementation *refuser, Phrase *reason);

#endif
