"""The modules of fuse8.te under FSDP2."""

import copy
from pathlib import Path

import torch
import torch.distributed.checkpoint as checkpoints
from ranks import on_ranks
from te_reference import distance
from torch import distributed
from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from fuse8 import te


def network() -> torch.nn.Sequential:
    layers = [te.TransformerLayer(32, 48, 2, hidden_dropout=0, attention_dropout=0) for _ in range(2)]
    return torch.nn.Sequential(*layers, te.RMSNorm(32), te.Linear(32, 32, bias=False))


def sharded(model: torch.nn.Sequential, **settings: object) -> torch.nn.Sequential:
    mesh = init_device_mesh("cpu", (2,))
    for part in (*model[:2], model):
        fully_shard(part, mesh=mesh, **settings)
    return model


def step(model: torch.nn.Module, x: torch.Tensor) -> float:
    model.zero_grad()
    with te.autocast(recipe=te.recipe.DelayedScaling(amax_history_len=4)):
        loss = (model(x).float() - x).square().mean()
    loss.backward()
    return loss.item()


def train(folder: Path) -> None:
    torch.manual_seed(0)
    whole = network()
    model = sharded(copy.deepcopy(whole))
    batches = torch.randn(5, 2, 6, 3, 32)[:, distributed.get_rank()]
    optimizers = [torch.optim.SGD(each.parameters(), lr=0.5) for each in (whole, model)]
    for x in batches[:4]:
        assert step(model, x) == step(whole, x)
        for param, part in zip(whole.parameters(), model.parameters(), strict=True):
            distributed.all_reduce(param.grad.div_(2))
            assert distance(part.grad.full_tensor(), param.grad) < 1e-6
        for optimizer in optimizers:
            optimizer.step()

    # The checkpoint has one rank's histories, which is exact since they are reduced.
    checkpoints.save(get_model_state_dict(model), checkpoint_id=folder)
    with torch.device("meta"):
        resumed = network()
    sharded(resumed).to_empty(device="cpu")
    checkpoints.load(state := get_model_state_dict(resumed), checkpoint_id=folder)
    set_model_state_dict(resumed, state)
    assert model[3].amax_histories().all()
    assert torch.equal(resumed[3].amax_histories(), model[3].amax_histories())
    wanted = step(model, batches[4])
    assert step(resumed, batches[4]) == wanted

    narrow = sharded(whole, mp_policy=MixedPrecisionPolicy(param_dtype=torch.bfloat16))
    assert abs(step(narrow, batches[4]) / wanted - 1) < 0.05


def test_it_trains_as_data_parallelism_does_and_resumes(tmp_path: Path) -> None:
    on_ranks(2, train, tmp_path)
