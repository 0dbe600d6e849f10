"""Makes the package answer to `import transformer_engine`."""

import enum
import importlib.machinery
import importlib.metadata
import os
import pathlib
import sys
import types
from collections.abc import Iterator, Mapping
from typing import Any, NoReturn

from ..errors import UnsupportedError

VERSION = "2.21.0"  # callers choose by it what they import and pass
_ROOT = "transformer_engine"


class _Distribution(importlib.metadata.Distribution):
    """Accelerate and Lightning look for the metadata, and not for the package."""

    def read_text(self, filename: str) -> str | None:
        return f"Metadata-Version: 2.1\nName: {_ROOT}\nVersion: {VERSION}\n" if filename == "METADATA" else None

    def locate_file(self, path: str | os.PathLike[str]) -> Any:
        return pathlib.Path(__file__).parent / path


class _Finder(importlib.metadata.DistributionFinder):
    def find_spec(self, *_arguments: object) -> None:
        return None

    def find_distributions(self, context: Any = None) -> Iterator[importlib.metadata.Distribution]:
        name = context.name if context else None
        if name is None or name.lower().replace("-", "_") == _ROOT:
            yield _Distribution()


def _absent(*names: str) -> dict[str, type]:
    """Names that callers import whether or not they use them. Each is a class, for `isinstance` and annotations."""

    def refuse(cls: type, *_arguments: object, **_keywords: object) -> NoReturn:
        raise UnsupportedError(f"fuse8.te does not have Transformer Engine's {cls.__name__}")

    return {name: type(name, (), {"__new__": refuse}) for name in names}


def _public(module: types.ModuleType) -> dict[str, Any]:
    """What the module defines itself."""
    own = {name: each for name, each in vars(module).items() if getattr(each, "__module__", None) == module.__name__}
    return {name: each for name, each in own.items() if not name.startswith("_")}


def _contents() -> Mapping[str, Mapping[str, Any]]:
    """Each module's names, with a package before its modules."""
    from .. import te
    from . import _module, distributed, quantization, recipe, rope

    names = {name: getattr(te, name) for name in te.__all__ if name not in ("install", "recipe")}
    modules = {name: each for name, each in names.items() if isinstance(each, type)}
    quantized = _absent("QuantizedTensor")
    router = "fused_topk_with_score_function", "fused_moe_aux_loss", "fused_compute_score_for_moe_aux_loss"
    operations = "Sequential", "FusibleOperation", "RMSNorm", "BasicLinear", "Bias"
    return {
        _ROOT: {"__version__": VERSION},
        f"{_ROOT}.common": {},
        f"{_ROOT}.common.recipe": _public(recipe),
        f"{_ROOT}.pytorch": names,
        f"{_ROOT}.pytorch.attention": {name: each for name, each in modules.items() if "Attention" in name}
        | _public(rope),
        f"{_ROOT}.pytorch.attention.rope": _public(rope),
        f"{_ROOT}.pytorch.distributed": _public(distributed) | _absent("activation_recompute_forward"),
        f"{_ROOT}.pytorch.fp8": _public(quantization),
        f"{_ROOT}.pytorch.module": modules,
        f"{_ROOT}.pytorch.module.base": {"TransformerEngineBaseModule": _module.TransformerEngineBaseModule},
        f"{_ROOT}.pytorch.ops": _absent(*operations),
        f"{_ROOT}.pytorch.quantization": _public(quantization),
        f"{_ROOT}.pytorch.quantized_tensor": quantized,
        f"{_ROOT}.pytorch.router": _absent(*router),
        f"{_ROOT}.pytorch.tensor": quantized,
        f"{_ROOT}.pytorch.tensor.mxfp8_tensor": _absent("MXFP8Tensor", "MXFP8Quantizer"),
        f"{_ROOT}_torch": {"DType": enum.Enum("DType", ["kFloat8E4M3", "kFloat8E5M2"])},
    }


def install() -> None:
    """Call it before anything imports `transformer_engine`. It hides one that is installed, and changes no file."""
    if any(isinstance(finder, _Finder) for finder in sys.meta_path):
        return
    contents = _contents()
    if imported := [name for name in contents if name in sys.modules]:
        raise ImportError(f"{imported[0]} is already imported: call fuse8.te.install() before that", name=imported[0])
    for name, members in contents.items():
        module = sys.modules[name] = types.ModuleType(name)
        module.__spec__ = importlib.machinery.ModuleSpec(name, None, is_package=True)
        vars(module).update(members, __path__=[], __package__=name)
        parent, _, leaf = name.rpartition(".")
        if parent:
            setattr(sys.modules[parent], leaf, module)
    # Lightning knows Transformer Engine's modules by this, and then converts nothing.
    for each in contents[f"{_ROOT}.pytorch.module"].values():
        each.__module__ = f"{_ROOT}.pytorch"
    sys.meta_path.insert(0, _Finder())
