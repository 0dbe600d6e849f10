/* --trace: every rank records its kernels, and rank 0 writes the timeline. */
#include "cli/cli.h"

f8_status model_start_trace(Model *model, const Arguments *arguments) {
    return arguments->trace ? f8_instance_start_trace(model->instance, 0, &model->error) : F8_OK;
}

f8_status model_finish_trace(Model *model, const Arguments *arguments) {
    char **text = model->place.rank ? NULL : &model->trace;
    return arguments->trace ? f8_instance_finish_trace(model->instance, text, &model->error) : F8_OK;
}

f8_status model_save_trace(Model *model, const Arguments *arguments) {
    return model->trace ? f8_text_save(model->trace, arguments->trace, &model->error) : F8_OK;
}
