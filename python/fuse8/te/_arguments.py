"""Which of Transformer Engine's arguments are accepted without effect, and which are refused."""

from collections.abc import Collection, Mapping
from typing import Any

from ..errors import UnsupportedError

# They tune its kernels and collectives, and no result depends on them.
SPEED_ONLY = frozenset(
    {
        "cp_comm_type",
        "fast_zero_fill",
        "micro_batch_size",
        "num_splits",
        "save_original_input",
        "seq_length",
        "sm_margin",
        "symmetric_ar_type",
        "thd_attention_policy_dispatch",
        "ub_bulk_dgrad",
        "ub_bulk_wgrad",
        "ub_name",
        "ub_overlap_ag",
        "ub_overlap_rs",
        "ub_overlap_rs_dgrad",
        "ub_tp_comm_overlap",
    }
)

# Features that fuse8 lacks, each with the value that turns it off.
DEFAULT_ONLY: Mapping[str, Any] = {
    "cp_global_ranks": None,
    "cp_group": None,
    "cp_rank": 0,
    "cp_size": 1,
    "cp_stream": None,
    "delay_wgrad_compute": False,
    "distribute_saved_activations": False,
    "elementwise_affine": True,
    "fp8_grad": False,
    "fp8_output": False,
    "inference_params": None,
    "return_max_logit": False,
    "single_grouped_bias": False,
    "single_grouped_weight": False,
    "softmax_type": "vanilla",
    "thd_attention_policies": None,
}


def require(name: str, value: object, *supported: object) -> None:
    if value not in supported:
        raise UnsupportedError(f"fuse8.te supports only {name}={' or '.join(map(repr, supported))}, not {value!r}")


def check_others(others: Mapping[str, Any]) -> None:
    """For the keywords that a signature does not name."""
    for name, value in others.items():
        if name in DEFAULT_ONLY:
            require(name, value, DEFAULT_ONLY[name])
        elif name not in SPEED_ONLY:
            raise TypeError(f"fuse8.te does not know the argument '{name}'")


def one_of(name: str, value: Any, choices: Collection[Any]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")


def divide(name: str, whole: int, parts: int) -> int:
    if parts < 1 or whole % parts:
        raise ValueError(f"{name} is {whole}, which cannot be divided into {parts} equal parts")
    return whole // parts
