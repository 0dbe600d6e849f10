/* What peft's adapter_config.json says. A module has the name that it has in a model of transformers. */
#ifndef FUSE8_HF_LOAD_ADAPTER_CONFIG_H
#define FUSE8_HF_LOAD_ADAPTER_CONFIG_H

#include "base/json.h"

#define ADAPTER_CONFIG "adapter_config.json"
#define ADAPTER_TENSORS "adapter_model.safetensors"
#define ADAPTER_PREFIX "base_model.model." /* of every tensor's name */

/* Refuses whatever is not plain LoRA. The other calls take only a config that has passed. */
MUST_USE Status adapter_config_check(const Json *config, const char *path, Diag *diag);

/* Whether peft would give the module an adapter, or the parameter with that full name. */
bool adapter_config_targets_module(const Json *config, const char *module);
bool adapter_config_targets_parameter(const Json *config, const char *parameter);

bool adapter_config_saves_module(const Json *config, const char *module); /* by modules_to_save */

typedef struct LoraSetting {
    int64_t rank;
    double scale;
} LoraSetting;

MUST_USE Status adapter_config_setting(const Json *config, const char *module, LoraSetting *setting, Diag *diag);

#endif
