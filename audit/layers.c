/* Sums the figures of the GEMMs by layer, which is what a picture has room for. */
#include <math.h>
#include <string.h>

#include "audit/audit.h"

/* The chain of calls up to its first number, as in "model.layers.3". A linear outside any such layer stands alone. */
static const char *layer_of(Arena *arena, const Site *site) {
    for (const char *part = site->place.layer; *part;) {
        size_t length = strcspn(part, ".");
        if (length && strspn(part, "0123456789") == length)
            return arena_string(arena, site->place.layer, (size_t)(part - site->place.layer) + length);
        part += length + (part[length] == '.');
    }
    return site->linear;
}

void sum_by_layer(Audit *audit) {
    Map by_name = {0};
    for (int i = 0; i < audit->subject.site_count; i++) {
        const Site *site = &audit->subject.sites[i];
        const char *name = layer_of(audit->arena, site);
        int32_t *index = map_name_slot(audit->arena, &by_name, name);
        if (*index == NONE) {
            *index = audit->layers.count;
            PUSH(audit->arena, audit->layers, (LayerFigures){name, &site->place});
        }
        LayerFigures *layer = &audit->layers.items[*index];
        Direction direction = direction_of(site);
        layer->costs.in[direction] += audit->gemms[i].cost;
        for (int side = MATMUL_A; side <= MATMUL_B; side++) {
            const OperandFigures *operand = &audit->gemms[i].operands[side];
            Direction made = site->operands[side].part == PART_GRADIENT ? IN_BACKWARD : IN_FORWARD;
            layer->underflow[made] = fmax(layer->underflow[made], underflow_share(&operand->cast));
            layer->drift[made] = fmax(layer->drift[made], operand->drift);
        }
        layer->is_first_bad[direction] |= audit->first_bad[direction].site == i;
    }
}
