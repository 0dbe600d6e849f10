/* From an audit's JSON to the table on the plan's page. */
#include <jansson.h>
#include <math.h>
#include <stdlib.h>

#include "cli/cli.h"

enum { FIGURES = 3 }; /* for each of forward and backward */

static const char *const directions[] = {"forward", "backward"};
static const char *const keys[FIGURES] = {"share", "most_underflow", "most_drift"};
static const char *const columns[2 * FIGURES] = {"Results' error, %",   "Underflow, %",       "Drift, %",
                                                 "Gradients' error, %", "Their underflow, %", "Their drift, %"};
/* By a bit for each direction. */
static const char *const remarks[] = {NULL, "first in forward", "first in backward", "first in both"};

static f8_error_row row_of(const json_t *layer, double figures[2 * FIGURES]) {
    int firsts = 0;
    for (int backward = 0; backward < 2; backward++) {
        const json_t *direction = json_object_get(layer, directions[backward]);
        firsts |= json_is_true(json_object_get(direction, "is_first_bad")) << backward;
        for (int i = 0; i < FIGURES; i++) {
            const json_t *share = json_object_get(direction, keys[i]);
            figures[backward * FIGURES + i] = json_is_number(share) ? round(1e4 * json_number_value(share)) / 100 : NAN;
        }
    }
    return (f8_error_row){json_string_value(json_object_get(layer, "name")),
                          json_string_value(json_object_get(layer, "file")),
                          json_integer_value(json_object_get(layer, "line")), figures, remarks[firsts]};
}

f8_status model_save_audit_page(Model *model, const Arguments *arguments, const f8_audit *audit) {
    char *text;
    TRY(f8_audit_report(audit, F8_EXPLAIN_JSON, &text, &model->error));
    json_t *report = json_loads(text, 0, NULL);
    f8_text_destroy(text);
    const json_t *layers = json_object_get(report, "layers");
    size_t count = json_array_size(layers);
    f8_error_row *rows = calloc(count + 1, sizeof *rows);
    double(*figures)[2 * FIGURES] = calloc(count + 1, sizeof *figures);
    for (size_t i = 0; rows && figures && i < count; i++)
        rows[i] = row_of(json_array_get(layers, i), figures[i]);
    bool trains = json_is_object(json_object_get(json_array_get(layers, 0), "backward"));
    f8_error_table table = {sizeof table, json_string_value(json_object_get(report, "findings")),
                            columns,      trains ? 2 * FIGURES : FIGURES,
                            rows,         count};
    f8_status status = report && rows && figures ? model_save_page(model, arguments, &table) : model_fail_memory(model);
    free(figures);
    free(rows);
    json_decref(report);
    return status;
}
