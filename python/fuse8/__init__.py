"""A compiler and runtime for FP8 transformer layers. `fuse8.torch` has the PyTorch module."""

from ._abi import Events, Finish, OptionType, Outcome, Role, Verdict
from ._library import library as _loaded_library
from ._sampling import Sampling
from .adapters import export_adapter, load_adapter
from .audit import Audit
from .devices import Communicator, GpuInfo, describe_gpu, free_gpu_memory
from .engine import Engine, EngineInfo, Output
from .errors import (
    ArgumentError,
    DataError,
    DeviceError,
    Error,
    FileError,
    FormatError,
    InternalError,
    OptionError,
    OrderError,
    OutOfMemoryError,
    SpecError,
    TensorError,
    UnsupportedError,
)
from .evaluation import Estimate, Evaluation, Score, evaluate
from .example_file import write_example_file
from .folders import bundled_spec, export, import_spec, quantize
from .generation import LanguageModel
from .instance import AdamW, Choice, Health, Instance, Progress, Tape
from .options import CompileOptions, LayerOptions, OptionInfo, compile_options
from .plan import Plan, PlanInfo, TensorInfo, compile, compile_text
from .tensor import Tensor, TensorLike, as_tensor, load_tensors, save_tensors
from .token_file import write_token_file
from .tokenizer import Decoder, Tokenizer
from .weights import Weights

__all__ = [
    "AdamW",
    "ArgumentError",
    "Audit",
    "Choice",
    "Communicator",
    "CompileOptions",
    "DataError",
    "Decoder",
    "DeviceError",
    "Engine",
    "EngineInfo",
    "Error",
    "Estimate",
    "Evaluation",
    "Events",
    "FileError",
    "Finish",
    "FormatError",
    "GpuInfo",
    "Health",
    "Instance",
    "InternalError",
    "LanguageModel",
    "LayerOptions",
    "OptionError",
    "OptionInfo",
    "OptionType",
    "OrderError",
    "OutOfMemoryError",
    "Outcome",
    "Output",
    "Plan",
    "PlanInfo",
    "Progress",
    "Role",
    "Sampling",
    "Score",
    "SpecError",
    "Tape",
    "Tensor",
    "TensorError",
    "TensorInfo",
    "TensorLike",
    "Tokenizer",
    "UnsupportedError",
    "Verdict",
    "Weights",
    "as_tensor",
    "bundled_spec",
    "compile",
    "compile_options",
    "compile_text",
    "describe_gpu",
    "evaluate",
    "export",
    "export_adapter",
    "free_gpu_memory",
    "import_spec",
    "load_adapter",
    "load_tensors",
    "quantize",
    "save_tensors",
    "version",
    "write_example_file",
    "write_token_file",
]


def version() -> str:
    """The version of the library."""
    return str(_loaded_library().f8_version().decode())
