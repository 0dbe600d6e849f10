"""Megatron-Core's GPTModel with its Transformer Engine layer spec."""

import functools
from typing import Any
from unittest import mock

import pytest
import torch
from ranks import on_ranks
from torch import distributed

import fuse8.te

STEPS, WORDS, LENGTH, HISTORY = 30, 64, 16, 4
FP8 = {"fp8": "hybrid", "fp8_amax_history_len": HISTORY}
Settings = dict[str, Any]


def train(settings: Settings) -> list[float]:
    """From the same weights at any number of ranks."""
    from megatron.core import parallel_state
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_with_transformer_engine_spec
    from megatron.core.transformer import TransformerConfig

    ranks = distributed.get_world_size()
    parallel_state.initialize_model_parallel(ranks)
    torch.manual_seed(0)
    sizes = {"num_layers": 2, "hidden_size": 64, "num_attention_heads": 4, "num_query_groups": 2}
    usual = {"hidden_dropout": 0, "attention_dropout": 0, "use_cpu_initialization": True}
    config = TransformerConfig(tensor_model_parallel_size=ranks, **sizes | usual | settings)
    spec = get_gpt_layer_with_transformer_engine_spec(
        config.num_moe_experts, config.moe_grouped_gemm, config.qk_layernorm
    )
    model = GPTModel(config, spec, WORDS, LENGTH)
    optimizer, losses = torch.optim.AdamW(model.parameters(), lr=3e-3), []
    for tokens in (torch.randint(WORDS, (STEPS, 8, 1)) + torch.arange(LENGTH + 1)) % WORDS:
        loss = model(tokens[:, :-1], torch.arange(LENGTH).expand(8, -1), None, labels=tokens[:, 1:]).mean()
        loss.backward()
        for param in model.parameters():
            if getattr(param, "sequence_parallel", False):
                distributed.all_reduce(param.grad)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())

    kinds = fuse8.te.Linear, fuse8.te.LayerNormLinear, fuse8.te.GroupedLinear
    histories = [each.amax_histories() for each in model.modules() if isinstance(each, kinds)]
    assert len(histories) == 2 * 4
    assert all(each.all() and each.shape[1] == HISTORY * ("fp8_amax_history_len" in settings) for each in histories)
    model.load_state_dict(model.state_dict())
    parallel_state.destroy_model_parallel()
    return losses


def train_each(runs: list[Settings]) -> list[list[float]]:
    fuse8.te.install()
    with torch.compiler.set_stance("force_eager"):  # or Megatron compiles its pointwise functions
        return [train(settings) for settings in runs]


def train_each_as_if_on_a_gpu(runs: list[Settings]) -> list[list[float]]:
    """Megatron's own sequence parallelism, experts and dropout allocate on the current GPU, and fork its generator."""
    fuse8.te.install()
    from megatron.core.tensor_parallel import random

    random.initialize_rng_tracker(use_te_rng_tracker=True)
    for seed, name in enumerate(["model-parallel-rng", random.get_expert_parallel_rng_tracker_name()]):
        random.get_cuda_rng_tracker().add(name, 10 * distributed.get_rank() + seed)
    with mock.patch("torch.cuda.current_device", lambda: "cpu"):
        return train_each(runs)


@functools.cache
def one_rank() -> list[list[float]]:
    return on_ranks(1, train_each, [FP8, {}])[0]


def test_the_loss_falls() -> None:
    fp8, wide = one_rank()
    assert fp8[-1] < fp8[0] / 4
    assert fp8 != wide
    assert fp8 == pytest.approx(wide, rel=0.05)


@pytest.mark.parametrize("sequence_parallel", [False, True])
def test_two_ranks_agree_with_one(sequence_parallel: bool) -> None:
    runs = [settings | {"sequence_parallel": sequence_parallel} for settings in (FP8, {})]
    first, second = on_ranks(2, train_each_as_if_on_a_gpu if sequence_parallel else train_each, runs)
    assert first == second
    assert first[1] == pytest.approx(one_rank()[1], rel=1e-3)
    # Each rank scales its own shard, so the roundings differ.
    assert first[0] == pytest.approx(one_rank()[0], rel=0.05)


def test_other_models_and_recipes() -> None:
    llama = {"normalization": "RMSNorm", "gated_linear_unit": True, "activation_func": torch.nn.functional.silu}
    runs = [
        FP8 | llama | {"add_bias_linear": False, "qk_layernorm": True, "window_size": (5, 0)},
        FP8 | {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1},
        FP8 | {"attention_dropout": 0.1, "layernorm_zero_centered_gamma": True},
        FP8
        | {
            "num_moe_experts": 2,
            "moe_grouped_gemm": True,
            "moe_token_dispatcher_type": "allgather",
            "add_bias_linear": False,
        },
        *({"fp8": "e4m3", "fp8_recipe": recipe} for recipe in ("tensorwise", "blockwise", "mxfp8")),
    ]
    for losses in on_ranks(1, train_each_as_if_on_a_gpu, runs)[0]:
        assert losses[-1] < losses[0] / 4
