"""Lightning's TransformerEnginePrecision."""

from pathlib import Path

import lightning
import pytest
import torch
from lightning.fabric.plugins import TransformerEnginePrecision as FabricPrecision
from lightning.pytorch.plugins import TransformerEnginePrecision
from torch import Tensor, nn

from fuse8 import te

RECIPE = {"fp8_format": "HYBRID", "amax_history_len": 8}


def network() -> nn.Sequential:
    return nn.Sequential(nn.Linear(16, 64), nn.GELU(), nn.LayerNorm(64), nn.Linear(64, 16, bias=False))


def loss_of(model: nn.Module, x: Tensor) -> Tensor:
    return (model(x).float() - x.flip(-1).float()).square().mean()


@pytest.mark.parametrize("replace_layers", [None, True])
def test_fabric_converts_and_trains(replace_layers: bool | None) -> None:
    torch.manual_seed(0)
    precision = FabricPrecision(weights_dtype=torch.bfloat16, recipe=RECIPE, replace_layers=replace_layers)
    fabric = lightning.Fabric(accelerator="cpu", plugins=precision)
    with fabric.init_module():
        layers = network()
    model = fabric.setup_module(layers)
    optimizer = fabric.setup_optimizers(torch.optim.AdamW(model.parameters(), lr=1e-2))
    losses = []
    for x in torch.randn(60, 32, 16):
        fabric.backward(loss := loss_of(model, x))
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    assert [type(each) for each in layers] == [te.Linear, nn.GELU, te.LayerNorm, te.Linear]
    assert layers[0].weight.dtype == torch.bfloat16
    assert layers[0].amax_histories().dtype == torch.float32
    assert layers[0].amax_histories().all()
    assert losses[-1] < losses[0] / 10


class Task(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.body, self.head = te.LayerNormMLP(16, 64), nn.Linear(16, 16)
        self.losses: list[float] = []

    def training_step(self, x: Tensor) -> Tensor:
        loss = loss_of(lambda x: self.head(self.body(x)), x)
        self.losses.append(loss.item())
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=1e-2)


def test_the_trainer_keeps_a_model_that_has_such_modules(tmp_path: Path) -> None:
    torch.manual_seed(0)
    precision, task = TransformerEnginePrecision(weights_dtype=torch.bfloat16, recipe=RECIPE), Task()
    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    trainer = lightning.Trainer(accelerator="cpu", plugins=precision, max_epochs=1, default_root_dir=tmp_path, **quiet)
    trainer.fit(task, torch.utils.data.DataLoader(torch.randn(80 * 32, 16), batch_size=32))
    assert type(task.head) is nn.Linear
    assert task.losses[-1] < task.losses[0] / 4
    trainer.save_checkpoint(tmp_path / "task.ckpt")
    assert task.body.amax_histories().all()
    assert torch.equal(
        Task.load_from_checkpoint(tmp_path / "task.ckpt").body.amax_histories(), task.body.amax_histories()
    )
