/* Finds buffers that a call would write while it reads them. This runs in every step, so it allocates nothing. */
#include "runtime/instance/instance.h"

/* Shell's sort, since qsort allocates. */
static void sort_by_start(Occupied *items, int count) {
    int gap = 1;
    while (gap < count / 3)
        gap = 3 * gap + 1;
    for (; gap; gap /= 3)
        for (int i = gap; i < count; i++) {
            Occupied item = items[i];
            int at = i;
            for (; at >= gap && items[at - gap].start > item.start; at -= gap)
                items[at] = items[at - gap];
            items[at] = item;
        }
}

static int list_occupied(const Instance *instance, TensorRole read, TensorRole written) {
    int count = 0;
    for (int i = 0; i < instance->plan->tensors.count; i++) {
        TensorRole role = instance->plan->tensors.items[i].role;
        if ((role != read && role != written) || !device_holds(instance->device, i))
            continue;
        uintptr_t start = (uintptr_t)instance->addresses[i], bytes = (uintptr_t)instance_bytes_now(instance, i);
        if (bytes)
            instance->occupied[count++] = (Occupied){start, start + bytes, i};
    }
    sort_by_start(instance->occupied, count);
    return count;
}

/* Where both have the role that is read, the plan's first is named as the one that is. */
static Status report_overlap(const Plan *plan, TensorRole read, int a, int b, Diag *diag) {
    const PlanTensor *first = &plan->tensors.items[min64(a, b)], *second = &plan->tensors.items[max64(a, b)];
    bool reads_first = first->role == (int32_t)read;
    return FAIL(diag, ERR_TENSOR, "'%s' would be written over '%s' while that is read; bind it to a buffer of its own",
                plan_text(plan, (reads_first ? second : first)->name),
                plan_text(plan, (reads_first ? first : second)->name));
}

/* In the order of addresses, a buffer need only be held against the one of the other role that reaches furthest. */
Status instance_check_overlap(const Instance *instance, TensorRole read, TensorRole written, Diag *diag) {
    const Plan *plan = instance->plan;
    Occupied furthest[ROLE_COUNT] = {0};
    for (int i = 0, count = list_occupied(instance, read, written); i < count; i++) {
        Occupied own = instance->occupied[i];
        TensorRole role = plan->tensors.items[own.tensor].role;
        Occupied other = furthest[role == read ? written : read];
        if (other.end > own.start)
            return report_overlap(plan, read, own.tensor, other.tensor, diag);
        if (own.end > furthest[role].end)
            furthest[role] = own;
    }
    return OK;
}
