"""GroupedLinear."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..errors import TensorError
from ._arguments import check_others, require
from ._gemm_module import GemmModule, Results
from ._module import Device, Group, Initializer, Trackers


class GroupedLinear(GemmModule):
    """A linear for each run of rows. A parallel mode only shards the weights: the caller does the communication."""

    def __init__(
        self,
        num_gemms: int,
        in_features: int,
        out_features: int,
        sequence_parallel: bool = False,
        fuse_wgrad_accumulation: bool = False,
        tp_group: Group | None = None,
        tp_size: int = 1,
        get_rng_state_tracker: Trackers | None = None,
        rng_tracker_name: str | None = None,
        init_method: Initializer | None = None,
        bias: bool = True,
        return_bias: bool = False,
        params_dtype: torch.dtype | None = None,
        parallel_mode: str | None = None,
        device: Device = None,
        *,
        name: str | None = None,
        **others: Any,
    ) -> None:
        check_others(others)
        super().__init__(
            1,
            experts=num_gemms,
            bias=bias,
            return_bias=return_bias,
            fuse_wgrad_accumulation=fuse_wgrad_accumulation,
            tp_group=tp_group,
            tp_size=tp_size,
            sequence_parallel=sequence_parallel,
            get_rng_state_tracker=get_rng_state_tracker,
            rng_tracker_name=rng_tracker_name,
            params_dtype=params_dtype,
            device=device,
            name=name,
        )
        if self.tp_size > 1 and parallel_mode == "row":  # each rank would add it
            require("bias, in a sharded row linear,", self.apply_bias, False)
        self.num_gemms, self.parallel_mode = num_gemms, parallel_mode
        self.in_features, self.out_features = self._shard(parallel_mode, in_features, out_features)
        self._defines = f"groups={num_gemms} inputs={self.in_features} outputs={self.out_features}"
        shape = self.out_features, self.in_features
        for at in range(num_gemms):
            self._add_gemm(f"weight{at}", f"bias{at}", shape, parallel_mode, init_method)
        self.reset_parameters()
        # With these false, Megatron's sharded checkpoint stores `_extra_state` whole, and does not take it apart.
        self.fp8, self.fp8_calibration, self.fp8_meta = False, False, {"fp8_checkpoint": False}

    def init_fp8_metadata(self, num_gemms: int = 1) -> None:
        """Megatron calls it before it loads a state. The histories exist from the start."""
        require("num_gemms", num_gemms, self.num_gemms)

    def forward(
        self, inp: Tensor, m_splits: Sequence[int] | Tensor, is_first_microbatch: bool | None = None
    ) -> Results:
        if len(m_splits) != self.num_gemms:
            raise TensorError(f"m_splits has {len(m_splits)} counts, and the module {self.num_gemms} weights")
        counts = m_splits if isinstance(m_splits, Tensor) else torch.tensor(m_splits, dtype=torch.int32, device="cpu")
        weights = [getattr(self, gemm.weight) for gemm in self._gemms]
        biases = [getattr(self, gemm.bias) for gemm in self._gemms]
        dtype = self._activation_dtype(inp, weights[0])
        tensors = [
            inp.reshape(-1, inp.shape[-1]),
            counts.to(inp.device),
            torch.stack([self._tracked(weight, is_first_microbatch) for weight in weights]),
            *([torch.stack(biases)] if self.apply_bias else []),
        ]
        y = self._run_by_recipe("grouped.f8", dtype, f"{self._defines} biased={self.apply_bias}", tensors)
        y = y.view(*inp.shape[:-1], self.out_features)
        return (y, [bias.to(dtype) for bias in biases]) if self.return_bias else y

    def extra_repr(self) -> str:
        return f"{self.num_gemms}, {self.in_features}, {self.out_features}, bias={self.use_bias}"
