"""A layer and the backend of torch.compile, under FSDP2 and DistributedDataParallel."""

import copy
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as checkpoints
from ranks import on_ranks
from test_layer import MLP, Mlp
from torch import distributed, nn
from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import fuse8.torch


class Block(Mlp):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + super().forward(x)


def network(way: str) -> nn.Sequential:
    return nn.Sequential(*(fuse8.torch.Layer(MLP) if way == "layer" else Block() for _ in range(3)))


def compiled(model: nn.Sequential, way: str) -> nn.Sequential:
    for block in model if way == "backend" else ():
        block.compile(backend=fuse8.torch.backend)
    return model


def sharded(model: nn.Sequential) -> nn.Sequential:
    for part in (*model, model):
        fully_shard(part, mesh=init_device_mesh("cpu", (2,)), reshard_after_forward=True)
    return model


def train(way: str, folder: Path) -> None:
    torch.manual_seed(0)
    whole = network(way)
    model, replica = compiled(sharded(copy.deepcopy(whole)), way), compiled(copy.deepcopy(whole), way)
    models = compiled(whole, way), model, nn.parallel.DistributedDataParallel(replica)
    optimizers = [torch.optim.SGD(each.parameters(), lr=0.05) for each in models]
    for x in torch.randn(4, 2, 8, 32)[:, distributed.get_rank()]:
        for each in models:
            each.zero_grad()
            each(x).square().mean().backward()
        for param, part, copied in zip(*(each.parameters() for each in models), strict=True):
            distributed.all_reduce(param.grad.div_(2))
            torch.testing.assert_close((part.grad.full_tensor(), copied.grad), (param.grad, param.grad), atol=0, rtol=0)
        for optimizer in optimizers:
            optimizer.step()
    assert way == "layer" or fuse8.torch.explain().fp8_share == 1

    checkpoints.save(get_model_state_dict(model), checkpoint_id=folder)
    with torch.device("meta"):
        resumed = network(way)
    sharded(resumed).to_empty(device="cpu")
    checkpoints.load(state := get_model_state_dict(resumed), checkpoint_id=folder)
    set_model_state_dict(resumed, state)
    torch.testing.assert_close([each.full_tensor() for each in resumed.parameters()], list(whole.parameters()))
    assert way != "layer" or all(each.count_nonzero() == 4 for each in resumed[0].fp8_state().values())


@pytest.mark.parametrize("way", ["layer", "backend"])
def test_it_trains_as_one_rank_would_and_resumes(way: str, tmp_path: Path) -> None:
    on_ranks(2, train, way, tmp_path)
