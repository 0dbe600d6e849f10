"""Text from a model folder, on its paged cache."""

import functools
import math
import operator
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypedDict

import numpy as np
from numpy.typing import NDArray
from typing_extensions import Unpack

from ._abi import Role
from ._library import PathLike
from .errors import DataError, OptionError
from .instance import Instance
from .plan import LayerOptions, compile
from .tensor import TensorLike, load_tensors
from .tokenizer import Messages, Tokenizer, read_end_tokens


class Sampling(TypedDict, total=False):
    """The keywords of `LanguageModel.generate_ids`."""

    max_new_tokens: int
    temperature: float
    top_p: float
    seed: int | None
    end_tokens: Collection[int] | None


def sample(logits: NDArray[Any], temperature: float, top_p: float, random: np.random.Generator) -> int:
    best = int(logits.argmax())  # the first NaN, if there is one
    if not math.isfinite(logits[best]):
        raise DataError("the logits are not finite")
    if temperature == 0:
        return best
    weights = np.exp((logits.astype(np.float64) - logits[best]) / temperature)
    weights /= weights.sum()
    # The light ones together hold less than 1 - top_p, so they need no sorting.
    ids = np.flatnonzero(weights >= min((1 - top_p) / len(weights), weights[best]))
    if top_p < 1:
        ids = ids[np.argsort(-weights[ids], kind="stable")]
        ids = ids[: np.searchsorted(weights[ids].cumsum(), top_p) + 1]
    return int(random.choice(ids, p=weights[ids] / weights[ids].sum()))


class LanguageModel:
    """Generates one sequence at a time, for one thread. A prompt reuses the cache as far as it repeats the last.

    `weights` replace the folder's own of the same names.
    """

    def __init__(
        self,
        folder: PathLike,
        *,
        target: str | None = None,
        weights: Mapping[str, TensorLike] | None = None,
        threads: int = 0,
        cuda_device: int = 0,
        **options: Unpack[LayerOptions],
    ) -> None:
        self.folder = Path(folder)
        params = {**load_tensors(folder), **(weights or {})}
        plan = compile(folder, mode="serve", target=target, weights=params if weights else None, **options)
        self.instance = Instance(plan, params, threads=threads, cuda_device=cuda_device)
        self.end_tokens = read_end_tokens(self.folder)
        page_count, page_size, _ = plan.with_role(Role.LAYER_STATE)[0].shape
        self._pages = np.arange(plan.tensors["pages"].shape[1], dtype=np.int32)[None]
        self.max_length: int = min(self._pages.size, page_count) * page_size
        self._cached: list[int] = []
        self._cached_version = self.instance.weights._version

    @functools.cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer(self.folder)

    def generate(self, prompt: str | Messages, **sampling: Unpack[Sampling]) -> str:
        """What follows a text, or the reply to a list of chat messages."""
        return "".join(self.stream(prompt, **sampling))

    def stream(self, prompt: str | Messages, **sampling: Unpack[Sampling]) -> Iterator[str]:
        """The same, in pieces as they come."""
        if isinstance(prompt, str):
            ids = self.tokenizer.encode(prompt)
            return self.tokenizer.decode_stream(self.generate_ids(ids, **sampling), after=ids)
        chat = self.tokenizer.render_chat(prompt)
        ids = self.tokenizer.encode(chat, add_special_tokens=False)  # the template has written its own
        return self.tokenizer.decode_stream(self.generate_ids(ids, **sampling))

    def generate_ids(
        self,
        prompt: Sequence[int],
        *,
        max_new_tokens: int = 128,
        temperature: float = 0.0,
        top_p: float = 1.0,
        seed: int | None = None,
        end_tokens: Collection[int] | None = None,
    ) -> Iterator[int]:
        """Yields new ids, and stops after an end token: by default the folder's. A temperature of 0 is greedy."""
        if max_new_tokens < 0 or not 0 <= temperature < math.inf or not 0 < top_p <= 1:
            raise OptionError("max_new_tokens and temperature must be at least 0, and top_p above 0 and at most 1")
        ids, random = list(map(operator.index, prompt)), np.random.default_rng(seed)
        ends = self.end_tokens if end_tokens is None else end_tokens

        def continue_prompt() -> Iterator[int]:
            for _ in range(max_new_tokens):
                ids.append(sample(self.logits(ids), temperature, top_p, random))
                yield ids[-1]
                if ids[-1] in ends:
                    return

        return continue_prompt()

    def logits(self, ids: Sequence[int]) -> NDArray[Any]:
        """The logits of the token that follows `ids`."""
        ids = list(map(operator.index, ids))
        if not ids:
            raise DataError("the prompt is empty")
        if len(ids) > self.max_length:
            raise DataError(
                f"the cache is full: {len(ids)} tokens do not fit in its {self.max_length}; raise the define max_length"
            )
        if self._cached_version != self.instance.weights._version:
            self._cached, self._cached_version = [], self.instance.weights._version
        kept = min(len(self._cached), len(ids) - 1)
        if self._cached[:kept] != ids[:kept]:
            kept = next(at for at in range(kept) if self._cached[at] != ids[at])
        del self._cached[kept:]
        most = self.instance.plan.tensors["input_ids"].shape[0]
        for start in range(kept, len(ids), most):
            self._feed(ids[start : start + most], wants_logits=start + most >= len(ids))
        return np.array(self.instance["logits"].numpy()[0])

    def _feed(self, ids: list[int], wants_logits: bool) -> None:
        if wide := [token for token in ids if not -(2**31) <= token < 2**31]:
            raise DataError(f"the id {wide[0]} is out of range")
        start = len(self._cached)
        self.instance.forward(
            {
                "input_ids": np.array(ids, np.int32),
                "positions": np.arange(start, start + len(ids), dtype=np.int32),
                "offsets": np.array([0, len(ids)], np.int32),
                "pages": self._pages,
                "logit_rows": np.array([len(ids) - 1] if wants_logits else [], np.int32),
            }
        )
        self.instance.wait()
        self._cached += ids
