"""fuse8.h, for ctypes. A sized struct may stop short of the header's; tests/test_abi.py holds the rest against it."""

import enum
from collections.abc import Sequence
from ctypes import (
    CFUNCTYPE,
    POINTER,
    Structure,
    c_bool,
    c_char,
    c_char_p,
    c_double,
    c_float,
    c_int,
    c_int32,
    c_int64,
    c_size_t,
    c_uint32,
    c_uint64,
    c_void_p,
    sizeof,
)
from typing import Any, ClassVar

MAX_RANK = 8
TRUE_ZERO = 1e-300
HOST, CUDA = range(2)
ACCUMULATE, SAME_INPUTS, DEFER_REDUCTION = 1, 2, 4
EXPLAIN_TEXT, EXPLAIN_JSON, EXPLAIN_FULL_TEXT = range(3)
MAX_TOP_LOGPROBS = 20
READ_AHEAD, READ_IN_FORWARD, READ_IN_BACKWARD = range(3)


class DType(enum.IntEnum):
    F32 = 0
    BF16 = 1
    F16 = 2
    I32 = 3
    E4M3 = 4
    E5M2 = 5
    E8M0 = 6
    F64 = 7
    I64 = 8
    I16 = 9
    I8 = 10
    U64 = 11
    U32 = 12
    U16 = 13
    U8 = 14
    BOOL = 15


class Role(enum.IntEnum):
    """What a tensor is to a plan."""

    INPUT = 0
    PARAM = 1
    RESULT = 2
    RESULT_GRAD = 3
    INPUT_GRAD = 4
    PARAM_GRAD = 5
    STATE = 6
    LAYER_STATE = 7
    OPTIMIZER_STATE = 8
    SETTING = 9
    HEALTH = 10


class Verdict(enum.IntEnum):
    """What became of an update."""

    APPLIED = 0
    SKIPPED_OVERFLOW = 1
    SKIPPED_NONFINITE = 2
    SKIPPED_EMPTY = 3


class OptionType(enum.IntEnum):
    FLAG = 0
    INTEGER = 1
    WORD = 2
    LIST = 3
    PATH = 4


class Outcome(enum.IntEnum):
    """What became of an optional library. It runs only if it is trusted."""

    TRUSTED = 0
    DISABLED = 1
    ABSENT = 2
    REFUSED = 3
    DISAGREED = 4
    UNTRIED = 5


class Events(enum.IntFlag):
    """What the steps met since the last wait."""

    NONFINITE_CAST = 1


class Finish(enum.IntEnum):
    """Why an output is the last of its request."""

    NONE = 0
    END_TOKEN = 1
    LENGTH = 2
    CONTEXT = 3
    ERROR = 4


def _fields(kind: Any, names: str) -> list[tuple[str, Any]]:
    return [(name, kind) for name in names.split()]


class Sized(Structure):
    _fields_: ClassVar[Sequence[Any]] = _fields(c_size_t, "size")

    def __init__(self, **fields: object) -> None:
        super().__init__(size=sizeof(self), **fields)


TextCallback = CFUNCTYPE(None, c_void_p, c_char_p, c_char_p)
ProgressCallback = CFUNCTYPE(None, c_void_p, c_char_p, c_int64, c_int64)


class f8_error(Structure):
    _fields_ = (("status", c_int), ("message", c_char * 4096))


class f8_tensor(Structure):
    _fields_ = (
        ("data", c_void_p),
        ("dtype", c_int),
        ("rank", c_int32),
        ("shape", c_int64 * MAX_RANK),
        ("device", c_int),
    )


class f8_setting(Structure):
    _fields_ = (("name", c_char_p), ("value", c_char_p))


class f8_option_info(Sized):
    _fields_ = (
        *_fields(c_char_p, "name flag operand help"),
        ("words", POINTER(c_char_p)),
        *_fields(c_int32, "least most"),
        ("type", c_int),
        ("default_value", c_char * 60),
    )


class f8_compile_options(Sized):
    _fields_ = (
        *_fields(c_char_p, "mode target recipe format amax_compute_algo"),
        *_fields(c_int32, "amax_history_len margin"),
        ("defines", POINTER(c_char_p)),
        ("define_count", c_size_t),
        ("dump_after", c_char_p),
        ("dump", TextCallback),
        ("dump_context", c_void_p),
        ("emit", TextCallback),
        ("emit_context", c_void_p),
        *_fields(c_int32, "no_fast_accum no_fuse strict no_use_gmm_fp8"),
        ("mx_rounding", c_char_p),
        *_fields(c_int32, "zero_redundancy_weights reserved"),
        ("weights", c_void_p),
        *_fields(c_int32, "tp dp sequence_parallel overlap_chunks"),
        ("optimizer", c_char_p),
        ("freeze", POINTER(c_char_p)),
        ("freeze_count", c_size_t),
        ("recompute", POINTER(c_char_p)),
        ("recompute_count", c_size_t),
        ("precision", c_char_p),
        *_fields(c_int32, "health also_reserved"),
        ("settings", POINTER(f8_setting)),
        ("setting_count", c_size_t),
    )


class f8_quantize_options(Sized):
    _fields_ = (
        *_fields(c_char_p, "recipe mx_rounding"),
        ("shard_bytes", c_int64),
        *_fields(c_int32, "weights_only quantize_head"),
        ("precision", c_char_p),
        ("family", c_char_p),
    )


class f8_plan_info(Sized):
    _fields_ = (
        *_fields(c_char_p, "spec mode target recipe"),
        *_fields(c_size_t, "tensor_count dim_count kernel_count"),
        ("flops", c_double),
        *_fields(c_int64, "workspace_bytes saved_bytes prepared_bytes"),
        *_fields(c_int32, "tp dp"),
        *_fields(c_char_p, "optimizer precision"),
        ("context_limit", c_int64),
        ("scales_span_tokens", c_bool),
        ("unused_options", c_char_p),
        ("weight_bytes", c_int64),
    )


class f8_tensor_info(Sized):
    _fields_ = (
        ("name", c_char_p),
        *_fields(c_int, "role dtype"),
        ("rank", c_int32),
        *_fields(c_bool, "frozen optional"),
        ("varies", c_bool * MAX_RANK),
        ("shape", c_int64 * MAX_RANK),
        *_fields(c_int32, "is_share split_axis"),
        *_fields(c_int64, "index_limit last_read whole_count"),
        *_fields(c_int32, "has_holder holder"),
    )


class f8_cluster(Sized):
    _fields_ = (
        *_fields(c_int32, "ranks_per_node micro_batches"),
        *_fields(c_double, "link_speed link_latency network_speed network_latency efficiency"),
        ("memory_bytes", c_int64),
    )


class f8_communicator_options(Sized):
    _fields_ = (*_fields(c_void_p, "mpi_comm nccl_comm"), ("timeout_seconds", c_double))


class f8_communicator_info(Sized):
    _fields_ = _fields(c_int32, "rank rank_count local_rank threads")


class f8_instance_options(Sized):
    _fields_ = (
        ("cpu_kernels", c_char_p),
        ("threads", c_int64),
        ("cuda_stream", c_void_p),
        ("cuda_device", c_int64),
        ("communicator", c_void_p),
        ("disable", c_char_p),
        ("context_limit", c_int64),
    )


class f8_call(Sized):
    _fields_ = (
        *_fields(c_void_p, "dims tensors tape workspace receipt cuda_stream"),
        ("seed", c_uint64),
        *_fields(c_int32, "dropout weights_changed histories_filled reserved"),
    )


class f8_gpu_info(Sized):
    _fields_ = (("name", c_char * 128), ("architecture", c_int32), *_fields(c_char_p, "target native_recipes"))


class f8_optimizer_options(Sized):
    _fields_ = _fields(c_double, "beta1 beta2 epsilon weight_decay max_gradient_norm")


class f8_progress(Sized):
    _fields_ = (
        *_fields(c_int64, "applied skipped"),
        *_fields(c_double, "loss_scale loss labels gradient_norm"),
        ("verdict", c_int),
        ("reserved", c_int32),
    )


class f8_choice(Sized):
    _fields_ = (
        ("stage", c_char_p),
        ("kernel", c_int64),
        *_fields(c_char_p, "layer ops library running sizes reason"),
        ("outcome", c_int),
        ("reserved", c_int32),
    )


class f8_health(Sized):
    _fields_ = (
        ("name", c_char_p),
        ("group", c_int64),
        *_fields(c_double, "amax scale peak_amax"),
        *_fields(c_int64, "steps saturated_steps nonfinite_steps"),
    )


class f8_logit_bias(Structure):
    _fields_ = (("tokens", POINTER(c_int32)), ("token_count", c_size_t), ("bias", c_double))


class f8_sampling(Sized):
    _fields_ = (
        ("biases", POINTER(f8_logit_bias)),
        ("bias_count", c_size_t),
        *_fields(c_double, "repetition_penalty presence_penalty frequency_penalty"),
        *_fields(c_int32, "no_repeat_ngram_size top_k"),
        *_fields(c_double, "top_p min_p"),
        ("seed", c_uint64),
        ("temperature", c_double),
        ("end_tokens", POINTER(c_int32)),
        ("end_token_count", c_size_t),
        *_fields(c_int32, "min_new_tokens max_new_tokens min_length max_length"),
    )


class f8_generation_info(Sized):
    _fields_ = (
        ("context_limit", c_int64),
        *_fields(c_bool, "unfollowed_temperature unfollowed_top_p unfollowed_length was_found"),
    )


class f8_engine_options(Sized):
    _fields_ = (("step_tokens", c_int64), *_fields(c_int32, "no_prefix_reuse reserved"))


class f8_request(Sized):
    _fields_ = (
        ("prompt", POINTER(c_int32)),
        ("prompt_length", c_size_t),
        ("sampling", POINTER(f8_sampling)),
        ("mask", POINTER(c_uint32)),
        *_fields(c_int32, "top_logprobs logprobs score_prompt logits"),
    )


class f8_output(Sized):
    _fields_ = (
        ("request", c_uint64),
        *_fields(c_int32, "position token finish is_prompt reused_tokens top_count"),
        ("logprob", c_double),
        ("top_tokens", POINTER(c_int32)),
        *_fields(POINTER(c_float), "top_logprobs logits"),
        ("message", c_char_p),
    )


class f8_engine_info(Sized):
    _fields_ = (
        *_fields(c_int64, "vocabulary max_length max_running page_size pages used_pages running waiting"),
        *_fields(c_int64, "steps prompt_tokens reused_tokens generated_tokens preemptions"),
    )


class f8_audit_options(Sized):
    _fields_ = (
        ("state", c_void_p),
        ("measure", c_char_p),
        ("budget", c_double),
        *_fields(c_int32, "static_scales no_comparison"),
        ("seed", c_uint64),
        ("threads", c_int64),
        ("cpu_kernels", c_char_p),
        ("progress", ProgressCallback),
        ("progress_context", c_void_p),
        *_fields(c_int64, "storable budget_bytes fp4"),
    )


_HANDLE, _OUT, _TEXT, _TENSOR = c_void_p, POINTER(c_void_p), c_char_p, POINTER(f8_tensor)

# The arguments of the calls that return a status, without the f8_error that ends each.
FALLIBLE: dict[str, tuple[Any, ...]] = {
    "f8_tensors_create": (_OUT,),
    "f8_tensors_load": (_HANDLE, _TEXT),
    "f8_tensors_load_weights": (_HANDLE, _TEXT),
    "f8_tensors_overlay": (_HANDLE, _HANDLE),
    "f8_folder_of_weights": (_TEXT, _TEXT, _OUT),
    "f8_tensors_copy_quantization": (_HANDLE, _HANDLE),
    "f8_tensors_save": (_HANDLE, _TEXT),
    "f8_tensors_put": (_HANDLE, _TEXT, _TENSOR),
    "f8_tensors_convert": (_HANDLE, _TEXT, c_int),
    "f8_tensors_get": (_HANDLE, _TEXT, _TENSOR),
    "f8_tensors_load_adapter": (_HANDLE, _TEXT),
    "f8_tensors_fill_adapter": (_HANDLE, _HANDLE, c_uint64),
    "f8_tensors_fill": (_HANDLE, _HANDLE, c_int, c_uint64),
    "f8_option_describe": (c_size_t, POINTER(f8_option_info)),
    "f8_compile": (_TEXT, POINTER(f8_compile_options), _OUT),
    "f8_compile_text": (_TEXT, _TEXT, POINTER(f8_compile_options), _OUT),
    "f8_outline": (_TEXT, POINTER(f8_compile_options), _OUT),
    "f8_import": (_TEXT, _OUT),
    "f8_import_family": (_TEXT, _TEXT, _OUT),
    "f8_json_read": (_TEXT, _OUT),
    "f8_quantize": (_TEXT, _TEXT, POINTER(f8_quantize_options)),
    "f8_export": (_TEXT, _HANDLE, _TEXT),
    "f8_plan_export_adapter": (_HANDLE, _TEXT, _HANDLE, _TEXT),
    "f8_plan_export": (_HANDLE, _TEXT, _HANDLE, _TEXT),
    "f8_plan_check_folder": (_HANDLE, _TEXT, _HANDLE),
    "f8_plan_precision": (_HANDLE, _HANDLE, _OUT),
    "f8_tensors_name_for": (_HANDLE, _HANDLE),
    "f8_tensors_match_names": (_HANDLE, _HANDLE),
    "f8_plan_check_overlay": (_HANDLE, _HANDLE, _HANDLE),
    "f8_plan_check_weights": (_HANDLE, _HANDLE, _HANDLE),
    "f8_plan_check_export": (_HANDLE, _TEXT),
    "f8_plan_save": (_HANDLE, _TEXT),
    "f8_plan_load": (_TEXT, _OUT),
    "f8_plan_load_bytes": (c_void_p, c_size_t, _OUT),
    "f8_plan_describe": (_HANDLE, POINTER(f8_plan_info)),
    "f8_plan_tensor": (_HANDLE, c_size_t, POINTER(f8_tensor_info)),
    "f8_plan_size_term": (_HANDLE, c_size_t, c_size_t, c_size_t, POINTER(c_int64), POINTER(c_int32)),
    "f8_plan_dim": (_HANDLE, c_size_t, POINTER(c_char_p), POINTER(c_int64)),
    "f8_plan_explain_on": (_HANDLE, POINTER(f8_cluster), c_int, _OUT),
    "f8_weights_create": (_HANDLE, _OUT),
    "f8_communicator_create": (POINTER(f8_communicator_options), _OUT),
    "f8_communicator_describe": (_HANDLE, POINTER(f8_communicator_info)),
    "f8_gpu_free_memory": (c_size_t, POINTER(c_size_t)),
    "f8_gpu_describe": (c_size_t, POINTER(f8_gpu_info)),
    "f8_instance_create": (_HANDLE, _HANDLE, POINTER(f8_instance_options), _OUT),
    "f8_instance_set_stream": (_HANDLE, c_void_p),
    "f8_instance_bind": (_HANDLE, _TEXT, _TENSOR),
    "f8_instance_get": (_HANDLE, _TEXT, _TENSOR),
    "f8_instance_shape": (_HANDLE, _TEXT, _TENSOR),
    "f8_instance_prepare": (_HANDLE,),
    "f8_instance_read_state": (_HANDLE, _HANDLE),
    "f8_instance_write_state": (_HANDLE, _HANDLE),
    "f8_tape_create": (_HANDLE, _OUT),
    "f8_forward": (_HANDLE, _HANDLE),
    "f8_backward": (_HANDLE, _HANDLE, c_uint32),
    "f8_step": (_HANDLE, c_uint32),
    "f8_evaluate": (_HANDLE, _HANDLE),
    "f8_call_forward": (_HANDLE, POINTER(f8_call), POINTER(c_uint32)),
    "f8_call_backward": (_HANDLE, POINTER(f8_call), POINTER(c_uint32)),
    "f8_wait": (_HANDLE, POINTER(c_uint32)),
    "f8_optimize": (_HANDLE, c_double, POINTER(f8_optimizer_options)),
    "f8_train_step": (_HANDLE, c_uint32, c_double, POINTER(f8_optimizer_options)),
    "f8_instance_progress": (_HANDLE, POINTER(f8_progress)),
    "f8_instance_read_checkpoint": (_HANDLE, _HANDLE),
    "f8_instance_save_checkpoint": (_HANDLE, _HANDLE, c_uint32, _TEXT),
    "f8_instance_write_checkpoint": (_HANDLE, _HANDLE),
    "f8_instance_gather": (_HANDLE, _TEXT, _TENSOR, _HANDLE),
    "f8_instance_health": (_HANDLE, POINTER(f8_health), c_size_t, POINTER(c_size_t)),
    "f8_instance_choice": (_HANDLE, c_size_t, POINTER(f8_choice)),
    "f8_instance_clear_health": (_HANDLE,),
    "f8_engine_create": (_HANDLE, POINTER(f8_engine_options), _OUT),
    "f8_engine_submit": (_HANDLE, POINTER(f8_request), POINTER(c_uint64)),
    "f8_engine_cancel": (_HANDLE, c_uint64),
    "f8_engine_set_mask": (_HANDLE, c_uint64, POINTER(c_uint32)),
    "f8_engine_step": (_HANDLE,),
    "f8_engine_describe": (_HANDLE, POINTER(f8_engine_info)),
    "f8_generation_config_load": (POINTER(c_char_p), c_size_t, _TEXT, _OUT),
    "f8_generation_config_sampling": (_HANDLE, POINTER(f8_sampling)),
    "f8_generation_config_describe": (_HANDLE, POINTER(f8_generation_info)),
    "f8_audit_create": (_HANDLE, _HANDLE, _HANDLE, POINTER(f8_audit_options), _OUT),
    "f8_audit_report": (_HANDLE, c_int, _OUT),
    "f8_audit_save_precision": (_HANDLE, _TEXT),
    "f8_instance_agree": (_HANDLE, POINTER(c_int32)),
}

# The result, and then the arguments, of every call.
PROTOTYPES: dict[str, tuple[Any, ...]] = {
    **{name: (c_int, *arguments, POINTER(f8_error)) for name, arguments in FALLIBLE.items()},
    **{
        f"f8_{kind}_destroy": (None, _HANDLE)
        for kind in ("text", "tensors", "plan", "weights", "communicator", "instance", "tape", "audit")
    },
    "f8_engine_destroy": (None, _HANDLE),
    "f8_engine_output": (c_bool, _HANDLE, c_size_t, POINTER(f8_output)),
    "f8_generation_config_destroy": (None, _HANDLE),
    "f8_version": (_TEXT,),
    "f8_dtype_size": (c_size_t, c_int),
    "f8_is_hub_id": (c_bool, _TEXT),
    "f8_plan_accounts_for": (c_bool, _HANDLE, _HANDLE, c_char_p),
    "f8_tensors_are_quantized": (c_bool, _HANDLE),
    "f8_tensors_count": (c_size_t, _HANDLE),
    "f8_tensors_evict": (None, _HANDLE, _TEXT),
    "f8_tensors_name": (_TEXT, _HANDLE, c_size_t),
    "f8_plan_option": (_TEXT, _HANDLE, _TEXT, c_size_t),
    "f8_plan_bytes": (c_void_p, _HANDLE, POINTER(c_size_t)),
    "f8_weights_changed": (None, _HANDLE),
    "f8_instance_choice_count": (c_size_t, _HANDLE),
    "f8_instance_seed": (None, _HANDLE, c_uint64),
    "f8_instance_set_dropout": (None, _HANDLE, c_bool),
}
