"""fuse8.te under Transformer Engine's names. Installing lasts for a process, so it is done in another."""

import re
import subprocess
import sys
import types
from pathlib import Path

import pytest

import fuse8.te

MANUAL = Path(__file__).parents[2] / "docs" / "transformer-engine.md"
CHECKS = """
import importlib.metadata, importlib.util, pickle, pytest
import transformer_engine, transformer_engine_torch
from transformer_engine.pytorch.fp8 import FP8GlobalStateManager, check_mxfp8_support, fp8_model_init
from transformer_engine.pytorch.router import fused_moe_aux_loss
from transformer_engine.pytorch.tensor import QuantizedTensor

fuse8.te.install()
assert importlib.metadata.version("transformer-engine") == transformer_engine.__version__ == "2.21.0"
assert importlib.util.find_spec("transformer_engine.pytorch")
assert transformer_engine.common.recipe.DelayedScaling is fuse8.te.recipe.DelayedScaling
assert transformer_engine.pytorch.Linear is fuse8.te.Linear
assert type(pickle.loads(pickle.dumps(fuse8.te.RMSNorm(4)))).__module__ == "transformer_engine.pytorch"
assert check_mxfp8_support() == (True, "")
assert not isinstance(torch.ones(1), QuantizedTensor)
with pytest.raises(fuse8.UnsupportedError, match="fused_moe_aux_loss"):
    fused_moe_aux_loss(1, coefficient=2)
with pytest.raises(ImportError):
    import transformer_engine.pytorch.optimizers
"""


def test_the_manuals_example_and_the_names_that_callers_import() -> None:
    examples = re.findall(r"```python\n(.*?)```", MANUAL.read_text(), re.DOTALL)
    subprocess.run([sys.executable, "-c", "\n".join([*examples, CHECKS])], check=True)


def test_it_does_not_replace_one_that_is_imported(monkeypatch: pytest.MonkeyPatch) -> None:
    real = types.ModuleType("transformer_engine")
    monkeypatch.setitem(sys.modules, "transformer_engine", real)
    with pytest.raises(ImportError, match="already imported"):
        fuse8.te.install()
    assert sys.modules["transformer_engine"] is real
    assert "transformer_engine.pytorch" not in sys.modules
