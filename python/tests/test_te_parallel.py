"""fuse8.te on two gloo ranks. Starting those is what takes the time, so the checks share them."""

import torch
from ranks import on_ranks
from te_reference import distance, randomized
from torch import Tensor, distributed

from fuse8 import te
from fuse8.te.recipe import DelayedScaling


def shard(whole: Tensor, param: Tensor) -> Tensor:
    if not getattr(param, "tensor_model_parallel", False):
        return whole
    return whole.chunk(2, param.partition_dim)[distributed.get_rank()]


def a_sharded_layer_equals_a_whole_one(sequence_parallel: bool, **arguments: object) -> None:
    torch.manual_seed(0)
    sizes = 24, 40, 4, 2, 1e-5, 0, 0
    whole = randomized(te.TransformerLayer(*sizes, **arguments))
    part = te.TransformerLayer(
        *sizes, tp_size=2, set_parallel_mode=True, sequence_parallel=sequence_parallel, **arguments
    )
    part.set_tensor_parallel_group(distributed.group.WORLD)
    pairs = list(zip(whole.parameters(), part.parameters(), strict=True))
    for source, param in pairs:
        param.data.copy_(shard(source, param))

    def own(tokens: Tensor) -> Tensor:
        return tokens.chunk(2)[distributed.get_rank()] if sequence_parallel else tokens

    x, dy = torch.randn(6, 2, 24, requires_grad=True), torch.randn(6, 2, 24)
    local = own(x).detach().requires_grad_()
    wanted, y = whole(x), part(local)
    torch.autograd.backward([wanted, y], [dy, own(dy)])
    assert max(distance(y, own(wanted)), distance(local.grad, own(x.grad))) < 1e-4
    for source, param in pairs:
        if getattr(param, "sequence_parallel", False):
            distributed.all_reduce(param.grad)
        assert torch.allclose(param.grad, shard(source.grad, param), rtol=1e-3, atol=1e-4)


def the_norms_output_can_be_gathered() -> None:
    x = torch.full((3, 8), 1.0 + distributed.get_rank())
    for gathered in (False, True):
        module = te.LayerNormLinear(
            *(8, 4, 3, True),
            tp_group=distributed.group.WORLD,
            normalization="RMSNorm",
            parallel_mode="column",
            return_layernorm_output=True,
            return_layernorm_output_gathered=gathered,
        )
        y, normed = module(x)
        wanted = torch.tensor([1 / 2, 2 / 7**0.5]).repeat_interleave(3)
        assert y.shape == (6, 2)
        assert distance(normed[:, 0], wanted if gathered else wanted.chunk(2)[distributed.get_rank()]) < 1e-5


def amaxes_are_reduced() -> None:
    rank, alone = distributed.get_rank(), distributed.new_subgroups(1)[0]
    for reduce_amax, group, wanted in ((True, None, 2), (False, None, 1 + rank), (True, alone, 1 + rank)):
        modules = [te.Linear(8, 8), te.LayerNormMLP(8, 8)]
        for scale in (1, 10):
            with te.fp8_autocast(
                fp8_recipe=DelayedScaling(amax_history_len=3, reduce_amax=reduce_amax), fp8_group=group
            ):
                y = modules[1](modules[0](torch.full((2, 8), scale * (1.0 + rank))))
            (y * (1 + rank)).sum().backward()
        assert modules[0].amax_histories()[0].tolist() == [10 * wanted, wanted, 0]
        assert modules[1].amax_histories()[-1].tolist() == [wanted, wanted, 0]


def a_compiled_module_communicates_too() -> None:
    rank = distributed.get_rank()
    module = te.Linear(
        8, 4, True, tp_group=distributed.group.WORLD, parallel_mode="row", init_method=torch.nn.init.ones_
    )
    x = torch.full((2, 4), 1.0 + rank, requires_grad=True)
    with te.autocast():
        y = torch.compile(module, backend="aot_eager", fullgraph=True)(x)
    y.sum().backward()
    assert max(distance(y, torch.full((1, 4), 12)), distance(x.grad, torch.full((2, 4), 4))) < 1e-3
    assert module.amax_histories()[0, :2].tolist() == [2, 0]


def check_all() -> None:
    for sequence_parallel in (False, True):
        a_sharded_layer_equals_a_whole_one(sequence_parallel)
        a_sharded_layer_equals_a_whole_one(
            sequence_parallel, fuse_qkv_params=True, apply_residual_connection_post_layernorm=True
        )
    a_sharded_layer_equals_a_whole_one(True, parallel_attention_mlp=True)
    the_norms_output_can_be_gathered()
    amaxes_are_reduced()
    a_compiled_module_communicates_too()


def test_two_ranks() -> None:
    on_ranks(2, check_all)
