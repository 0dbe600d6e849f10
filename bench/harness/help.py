"""Prints a module's help before its packages are installed, by letting mocks stand in for them."""

import runpy
import sys
from unittest.mock import MagicMock

MODULES = (
    "gguf huggingface_hub llama_cpp matplotlib matplotlib.pyplot numpy peft safetensors safetensors.torch tokenizers "
    "torch torch.nn torch.nn.functional transformers fuse8 fuse8.torch"
)

if __name__ == "__main__":
    sys.modules.update({name: MagicMock() for name in MODULES.split()})
    module = sys.argv.pop(1)
    runpy.run_module(f"{__package__}.{module}", run_name="__main__")
