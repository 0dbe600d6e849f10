#include "runtime/tensors/pretrained.h"

#include <string.h>

#include "base/lora.h"
#include "runtime/tensors/fp8_layout.h"

/* ---- Names */

const Naming *naming_of(const Json *config) {
    const char *type = json_string_value(json_get(config, "model_type"));
    int index = type ? names_find(model_types, type) : NONE;
    return index == NONE ? NULL : &namings[index];
}

const char *const naming_fields[] = {"body",    "table",     "head", "restore_body", "harmless", "harmless_layers",
                                     "experts", "in_memory", NULL};

const char **naming_word(Naming *naming, int index) {
    return (const char **[]){&naming->body, &naming->table, &naming->head}[index];
}

const char *const **naming_list(Naming *naming, int index) {
    return (const char *const **[]){&naming->restore_body, &naming->harmless, &naming->harmless_layers,
                                    &naming->experts, &naming->in_memory}[index];
}

/* Its settings come right after the first, so the rest, which can be many, are not searched. */
const Naming *plan_naming(const Plan *plan, PlanNaming *room) {
    if (!plan || !plan->options.family.text || !plan_is_pretrained(plan))
        return NULL;
    *room = (PlanNaming){{"", "", ""}};
    int counts[NAMING_LISTS] = {0};
    const char *setting = plan->source.options;
    while (setting += strlen(setting) + 1, !strncmp(setting, NAMING_SETTING, strlen(NAMING_SETTING)))
        for (int field = 0, list = -NAMING_WORDS; naming_fields[field]; field++, list++) {
            const char *value = setting_value(setting + strlen(NAMING_SETTING), naming_fields[field]);
            if (value && list < 0)
                *naming_word(&room->naming, field) = value;
            else if (value && counts[list] < MAX_NAMING_PATTERNS)
                room->patterns[list][counts[list]++] = value;
        }
    for (int list = 0; list < NAMING_LISTS; list++)
        *naming_list(&room->naming, list) = room->patterns[list];
    return &room->naming;
}

/* A set that is from no folder of a known family may be of any. */
static bool may_be_of(const Tensors *tensors, const Naming *naming) {
    const Naming *own = naming_of(tensors->model_config);
    return !own || own == naming;
}

const Tensor *pretrained_find_table(const Tensors *tensors, const Naming *naming) {
    const Tensor *table = tensors_find(tensors, phrase("%s%s", naming->body, naming->table).text);
    return table ? table : tensors_find(tensors, naming->table);
}

Phrase with_prefix_replaced(const char *name, const char *from, const char *to) {
    return strncmp(name, from, strlen(from)) != 0 ? (Phrase){""} : phrase("%s%.200s", to, name + strlen(from));
}

/* Here and below, a name that is taken stays as it is, and is then refused as a stray. */
static Status restore_stored_names(Tensors *tensors, const Naming *naming, Diag *diag) {
    for (size_t i = 0; i < tensors->count; i++)
        for (const char *const *pair = naming->in_memory; pair[0] && pair[1]; pair += 2) {
            Phrase stored = with_prefix_replaced(tensors->items[i].name, pair[1], pair[0]);
            if (*stored.text && !tensors_find(tensors, stored.text)) {
                TRY(tensors_rename(tensors, tensors->items[i].name, stored.text, diag));
                break;
            }
        }
    return OK;
}

static Status restore_body(Tensors *tensors, const Naming *naming, Diag *diag) {
    for (size_t i = 0; i < tensors->count; i++) {
        Phrase full = phrase("%s%.200s", naming->body, tensors->items[i].name);
        if (matches_any(naming->restore_body, tensors->items[i].name) && !tensors_find(tensors, full.text))
            TRY(tensors_rename(tensors, tensors->items[i].name, full.text, diag));
    }
    return OK;
}

static bool has_body(const Tensors *tensors, const char *body) {
    for (size_t i = 0; i < tensors->count; i++)
        if (!strncmp(tensors->items[i].name, body, strlen(body)))
            return true;
    return false;
}

Status pretrained_rename(Tensors *tensors, const Naming *naming, bool ties_head, Diag *diag) {
    TRY(restore_stored_names(tensors, naming, diag));
    TRY(restore_body(tensors, naming, diag));
    if (!ties_head || pretrained_find_table(tensors, naming) || !tensors_find(tensors, naming->head))
        return OK;
    const char *body = has_body(tensors, naming->body) ? naming->body : "";
    return tensors_rename(tensors, naming->head, phrase("%s%s", body, naming->table).text, diag);
}

Status pretrained_rename_for(Tensors *tensors, const Plan *plan, Diag *diag) {
    PlanNaming room;
    const Naming *naming = plan_naming(plan, &room);
    return naming ? pretrained_rename(tensors, naming, plan_find_tensor(plan, naming->head) == NONE, diag) : OK;
}

const char *pretrained_name_in(const Tensors *own, const char *name) {
    const NamedTensor *item = tensors_find_named(own, name);
    for (const Naming *naming = namings; !item && model_types[naming - namings]; naming++) {
        size_t length = strlen(naming->body);
        if (!may_be_of(own, naming))
            continue;
        item = strncmp(name, naming->body, length) != 0
                   ? tensors_find_named(own, phrase("%s%.200s", naming->body, name).text)
                   : tensors_find_named(own, name + length);
        for (const char *const *pair = naming->in_memory; !item && *pair; pair += 2)
            item = tensors_find_named(own, with_prefix_replaced(name, pair[1], pair[0]).text);
    }
    return item ? item->name : NULL;
}

Status pretrained_match_names(Tensors *tensors, const Tensors *own, Diag *diag) {
    if (tensors_find(tensors, "checkpoint.format"))
        return OK;
    for (size_t i = 0; i < tensors->count; i++) {
        const char *name = pretrained_name_in(own, tensors->items[i].name);
        if (name && !tensors_find(tensors, name))
            TRY(tensors_rename(tensors, tensors->items[i].name, name, diag));
    }
    /* For what `own` does not store, such as a tied head. */
    for (const Naming *naming = namings; model_types[naming - namings]; naming++)
        if (may_be_of(own, naming) && tensors_find(own, phrase("%s%s", naming->body, naming->table).text))
            TRY(restore_stored_names(tensors, naming, diag));
    return OK;
}

/* Codes say nothing without their scales, and a device's memory is not read here. */
static bool have_same_values(const Tensor *a, const Tensor *b) {
    if (!tensor_same_shape(a, b) || number_format(a->dtype)->bits <= 8 || number_format(b->dtype)->bits <= 8)
        return false;
    if (a->data == b->data || a->on_device || b->on_device)
        return a->data == b->data && a->dtype == b->dtype;
    if (a->dtype == b->dtype)
        return !memcmp(a->data, b->data, (size_t)tensor_bytes(a));
    for (int64_t i = 0, count = tensor_count(a); i < count; i++)
        if (dtype_load(a->dtype, a->data, i) != dtype_load(b->dtype, b->data, i))
            return false;
    return true;
}

bool pretrained_has_copied_head(const Tensors *tensors, const Naming *naming) {
    const Tensor *head = tensors_find(tensors, naming->head), *table = pretrained_find_table(tensors, naming);
    return head && table && have_same_values(head, table);
}

/* ---- What a plan leaves out */

/* A training checkpoint also serves as weights. */
static const char *const training_state[] = {"checkpoint.*", "optimizer.*", "dropout.*", "train.*",
                                             "*.adamw.*",    "*.fp8.*",     NULL};

/* A layer's names share all up to the dot after their first number. */
static bool is_in_harmless_layer(const Tensors *tensors, const Naming *naming, const char *name) {
    size_t before = strcspn(name, "0123456789"), length = before + strspn(name + before, "0123456789");
    for (const char *const *mark = naming->harmless_layers; *mark && name[length] == '.'; mark++)
        if (tensors_find(tensors, phrase("%.*s.%s", (int)length, name, *mark).text))
            return true;
    return false;
}

static bool is_harmless_by(const Tensors *tensors, const Naming *naming, const char *name) {
    return matches_any(naming->harmless, name) || is_in_harmless_layer(tensors, naming, name) ||
           (!strcmp(name, naming->head) && pretrained_has_copied_head(tensors, naming));
}

bool pretrained_is_harmless(const Tensors *tensors, const char *name) {
    if (!strncmp(name, "fp8_state.", strlen("fp8_state."))) /* in the state_dict of a PyTorch layer */
        return true;
    if (checkpoint_is_cache_scale(name) ||
        (tensors_find(tensors, "checkpoint.format") && matches_any(training_state, name)))
        return true;
    for (const Naming *naming = namings; model_types[naming - namings]; naming++)
        if (may_be_of(tensors, naming) && is_harmless_by(tensors, naming, name))
            return true;
    return false;
}

static bool is_head(const Tensors *tensors, const char *name) {
    for (const Naming *naming = namings; model_types[naming - namings]; naming++)
        if (may_be_of(tensors, naming) && !strcmp(name, naming->head))
            return true;
    return false;
}

bool plan_is_pretrained(const Plan *plan) {
    return !strcmp(plan_option(plan, "file"), IMPORTED_SPEC);
}

/* Only a model folder can say that a weight of a wide type has a scale. */
bool plan_accounts_for(const Plan *plan, const Tensors *tensors, const char *name) {
    if (plan_find_tensor(plan, name) != NONE)
        return true;
    const NamedTensor *owner = checkpoint_owner(tensors, name);
    bool is_scale = owner && (checkpoint_holds_codes(tensors, owner) || plan_is_pretrained(plan));
    PlanNaming room;
    const Naming *naming = plan_naming(plan, &room);
    return (is_scale && plan_find_tensor(plan, owner->name) != NONE) || pretrained_is_harmless(tensors, name) ||
           (naming && is_harmless_by(tensors, naming, name));
}

/* -D depth=N asks for the first layers alone. A later one's tensor has a namesake in the first. */
static bool is_cut_off(const Plan *plan, const Tensors *tensors, const char *name) {
    bool sets_depth = options_defined(&plan->options, "depth");
    int before = (int)strcspn(name, "0123456789");
    const char *after = name + before + strspn(name + before, "0123456789");
    return sets_depth && *after && plan_accounts_for(plan, tensors, phrase("%.*s0%s", before, name, after).text);
}

Status pretrained_check_experts(const Plan *plan, const Tensors *own, const Tensors *tensors, Diag *diag) {
    static const char *const fused[] = {"*.experts.gate_up_proj", "*.experts.down_proj", NULL};
    for (size_t i = 0; i < tensors->count; i++)
        if (matches_any(fused, tensors->items[i].name) && !(own && tensors_find(own, tensors->items[i].name)) &&
            !(plan && plan_find_tensor(plan, tensors->items[i].name) != NONE))
            return FAIL(diag, ERR_TENSOR,
                        "'%s' holds a layer's experts fused, as transformers 5 has them in memory, and the model needs "
                        "a tensor for each; write the weights with save_pretrained, and load that folder",
                        tensors->items[i].name);
    return OK;
}

Status pretrained_check_strays(const Plan *plan, const Tensors *tensors, Diag *diag) {
    const char *first = NULL;
    size_t count = 0;
    for (size_t i = 0, end = plan_is_pretrained(plan) ? tensors->count : 0; i < end; i++) {
        const char *name = tensors->items[i].name;
        if (!plan_accounts_for(plan, tensors, name) && !is_cut_off(plan, tensors, name) && !count++)
            first = name;
    }
    if (!first)
        return OK;
    TRY(pretrained_check_experts(plan, NULL, tensors, diag));
    if (is_lora_name(first))
        return FAIL(diag, ERR_TENSOR,
                    "the weights have '%s', which is of another adapter than the plan was compiled for", first);
    if (is_head(tensors, first))
        return FAIL(diag, ERR_TENSOR,
                    "'%s' differs from the embedding's table, but the plan ties the two (tie_word_embeddings); "
                    "compile the model for these weights",
                    first);
    return FAIL(diag, ERR_TENSOR, "the weights have '%s'%s, which the model of config.json has no param for", first,
                count > 1 ? phrase(" and %zu more", count - 1).text : "");
}

/* Suggests only a tensor that the plan has no other use for. */
Status report_missing_param(const Plan *plan, const Tensors *tensors, const char *name, Diag *diag) {
    if (plan_is_pretrained(plan))
        TRY(pretrained_check_experts(plan, NULL, tensors, diag));
    int others = -1; /* the count includes `name` */
    for (const PlanTensor *param = plan->tensors.items; param < plan->tensors.items + plan->tensors.count; param++)
        others += param->role == ROLE_PARAM && !tensors_find(tensors, plan_text(plan, param->name));
    Guess guess = {name};
    for (size_t i = 0; i < tensors->count; i++)
        if (plan_find_tensor(plan, tensors->items[i].name) == NONE)
            guess_consider(&guess, tensors->items[i].name);
    return FAIL(diag, ERR_TENSOR, "the weights have no '%s'%s%s", name,
                others ? phrase(", nor %d more of the params", others).text : "",
                guess.best ? phrase("; they do have '%s'", guess.best).text : "");
}

Status pretrained_check_whole(const Plan *plan, const Tensors *tensors, Diag *diag) {
    const char *missing = NULL;
    bool has_any = false;
    for (const PlanTensor *param = plan->tensors.items; param < plan->tensors.items + plan->tensors.count; param++) {
        if (param->role != ROLE_PARAM || (plan->options.lora_rank && is_lora_name(plan_text(plan, param->name))))
            continue;
        bool is_there = tensors_find(tensors, plan_text(plan, param->name));
        has_any |= is_there;
        missing = missing || is_there ? missing : plan_text(plan, param->name);
    }
    return plan_is_pretrained(plan) && has_any && missing ? report_missing_param(plan, tensors, missing, diag) : OK;
}
