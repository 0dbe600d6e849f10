#include "runtime/tensors/overlay.h"

#include "runtime/tensors/fp8_layout.h"
#include "runtime/tensors/frozen.h"
#include "runtime/tensors/pretrained.h"

static bool is_weight(const Plan *plan, const Tensors *own, const char *name) {
    if (checkpoint_owner(own, name))
        return false;
    return plan ? plan_find_tensor(plan, name) != NONE : !pretrained_is_harmless(own, name);
}

/* A selection, such as all linears, rarely has either. */
static bool has_table_or_head(const Tensors *given) {
    for (const Naming *naming = namings; model_types[naming - namings]; naming++)
        if (pretrained_find_table(given, naming) || tensors_find(given, naming->head))
            return true;
    return false;
}

bool overlay_outdates(const Tensors *own, const Tensors *given, const char *name) {
    const NamedTensor *owner = checkpoint_owner(own, name);
    const Tensor *replacement = owner && checkpoint_holds_codes(own, owner) ? tensors_find(given, owner->name) : NULL;
    return replacement && (number_format(replacement->dtype)->bits > 8 || checkpoint_has_scale(given, owner->name));
}

Status overlay_check(const Plan *plan, const Tensors *own, const Tensors *given, Diag *diag) {
    TRY(pretrained_check_experts(plan, own, given, diag));
    if (tensors_find(given, "checkpoint.format") && !frozen_has_record(given))
        return OK; /* an older one does not tell what it leaves out on purpose */
    const char *first = NULL;
    size_t all = 0, left = 0;
    for (size_t i = 0; i < own->count; i++) {
        const NamedTensor *item = &own->items[i];
        if (!is_weight(plan, own, item->name))
            continue;
        all++;
        if (!pretrained_name_in(given, item->name) && !frozen_is_listed(given, item) && !left++)
            first = item->name;
    }
    if (!left || left * (has_table_or_head(given) ? 2 : 10) >= all)
        return OK;
    return FAIL(diag, ERR_TENSOR,
                "the weights replace %zu of the folder's %zu, but not '%s'%s, so two models would be mixed; use their "
                "own folder as the model, or to keep the rest on purpose, give the folder's weights too, before them",
                all - left, all, first, left > 1 ? phrase(" nor %zu more", left - 1).text : "");
}

static Status check_parts(const Plan *plan, const Tensors *all, Tensors *own, Tensors *given, Diag *diag) {
    for (const NamedTensor *item = all->items; item && item < all->items + all->count; item++) {
        if (!item->is_added)
            TRY(tensors_put(own, item->name, &item->tensor, NULL, diag));
        if (item->is_given)
            TRY(tensors_put(given, item->name, &item->tensor, NULL, diag));
    }
    return own->count && given->count ? overlay_check(plan, own, given, diag) : OK;
}

Status overlay_check_merged(const Plan *plan, const Tensors *tensors, Diag *diag) {
    Tensors *own, *given = NULL;
    TRY(tensors_create(&own, diag));
    Status status = tensors_create(&given, diag);
    if (status == OK)
        status = check_parts(plan, tensors, own, given, diag);
    tensors_destroy(given);
    tensors_destroy(own);
    return status;
}
