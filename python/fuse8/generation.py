"""Text from a model folder, on its paged cache."""

import contextlib
import dataclasses
import functools
import secrets
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from typing_extensions import Unpack

from ._abi import Events, Role
from ._library import PathLike, integer, resolve
from ._sampler import GenerationConfig, Sampler, Sampling, token_ids
from .errors import DataError, OptionError, OutOfMemoryError
from .instance import Instance
from .plan import compile
from .tensor import Tensor, TensorLike, as_tensors, check_overlay, check_sources, load_tensors, named_as, whole_sources
from .tokenizer import Messages, Tokenizer
from .weights import Weights

DEFAULT_NEW_TOKENS = 128


def _replace_weights(own: dict[str, Tensor], given: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """A wide weight in place of an FP8 one takes that one's scales away too."""
    for name, tensor in given.items():
        if name.endswith(".weight") and tensor.dtype not in ("e4m3", "e5m2"):
            for scale in ("weight_scale", "weight_scale_inv", "input_scale", "activation_scale"):
                own.pop(name.removesuffix("weight") + scale, None)
    return {**{name: each for name, each in own.items() if name not in given}, **given}  # whose config is the last


@dataclasses.dataclass
class _Cache:
    """An instance, and the tokens whose keys and values it holds."""

    instance: Instance
    ids: list[int] = dataclasses.field(default_factory=list)
    prompt_length: int = 0  # those were fed in full steps, and the ids after them one by one
    versions: tuple[int, int] = (0, 0)  # of the weights and the instance, when those gave finite logits
    requests: set[object] = dataclasses.field(default_factory=set)  # that are using it

    def shared_length(self, ids: Sequence[int]) -> int:
        """Never all of them, since the last must be run for its logits."""
        most = min(len(self.ids), max(len(ids) - 1, 0))
        if self.ids[:most] == ids[:most]:
            return most
        return next(at for at in range(most) if self.ids[at] != ids[at])

    def logits(self, ids: list[int], prompt_length: int) -> NDArray[Any]:
        """Where tokens share scales, the ids go through the very steps that they would take in an empty cache."""
        instance = self.instance
        most, steps_matter = instance.plan.tensors["input_ids"].shape[0], instance.plan.info.scales_span_tokens
        with instance.weights._lock, instance._lock:
            is_current = self.versions == (instance.weights._version, instance._version)
            kept = self.shared_length(ids) if is_current else 0
            if steps_matter and not (self.prompt_length == prompt_length <= kept):
                kept = min(kept, self.prompt_length, prompt_length) // most * most
            del self.ids[kept:]
            self.prompt_length = prompt_length if steps_matter else len(ids)
            while (start := len(self.ids)) < len(ids):
                end = max(min(start + most, self.prompt_length), start + 1)
                self._feed(ids[start:end], wants_logits=end == len(ids))
            logits = np.array(instance["logits"].numpy()[0])
            # An overflow can spoil what earlier tokens of its step have cached. So a run that fails in any way leaves
            # `versions` behind, and nothing is reused.
            if np.isfinite(logits).all():
                self.versions = (instance.weights._version, instance._version)
            elif kept:  # a sliding window may have hidden another request's overflow from its logits
                return self.logits(ids, prompt_length)
            return logits

    def _feed(self, ids: list[int], wants_logits: bool) -> None:
        start = len(self.ids)
        self.instance.forward(
            {
                "input_ids": np.array(ids, np.int32),
                "positions": np.arange(start, start + len(ids), dtype=np.int32),
                "offsets": np.array([0, len(ids)], np.int32),
                "pages": np.arange(self.instance.plan.tensors["pages"].shape[1], dtype=np.int32)[None],
                "logit_rows": np.array([len(ids) - 1] if wants_logits else [], np.int32),
            }
        )
        if self.instance.wait() & Events.NONFINITE_CAST:
            raise DataError("the model overflowed: a value that is not finite met a cast to FP8")
        self.ids += ids


class LanguageModel:
    """Generates text, for any number of threads. A prompt reuses what it can of an earlier one's cache.

    `weights` replace the folder's own of the same names, and those of a whole folder bring its generation config and
    tokenizer. The model keeps their present values, until `instance.weights.changed()`.
    Requests that overlap in time get a cache each, up to `caches` of them; further ones share those, and are slower.
    """

    def __init__(
        self,
        folder: PathLike,
        *,
        target: str | None = None,
        weights: Mapping[str, TensorLike] | None = None,
        threads: int = 0,
        cuda_device: int = 0,
        generation_config: str = "default",
        context_limit: int | None = None,
        caches: int = 4,
        **options: Any,
    ) -> None:
        for name, count in (("caches", caches), ("context_limit", context_limit)):
            if count is not None and integer(name, count) < 1:
                raise OptionError(f"{name} must be at least 1, but it is {count}")
        folder = resolve(folder)
        self.folder = Path(folder)
        own = load_tensors(folder)
        params = _replace_weights(dict(own), named_as(own, as_tensors(weights or {})))
        plan = compile(folder, mode="serve", target=target, weights=params if weights else None, **options)
        check_sources(plan._handle, weights)
        check_overlay(plan._handle, own, weights)
        others = [path for path in reversed(whole_sources(weights)) if path.is_dir()]
        self._tokenizer_folder = next((path for path in others if (path / "tokenizer.json").is_file()), self.folder)
        self._config = GenerationConfig([*others, folder], generation_config)
        self.context_limit: int | None = context_limit or self._config.info.context_limit or None
        self._new_instance = functools.partial(
            Instance, plan, Weights(params), threads=threads, cuda_device=cuda_device, context_limit=self.context_limit
        )
        self.instance = self._new_instance()
        self.end_tokens = self._config.end_tokens
        page_count, page_size, _ = plan.with_role(Role.LAYER_STATE)[0].shape
        self.max_length: int = min(plan.tensors["pages"].shape[1], page_count) * page_size
        self._most_caches = 1 if plan.with_role(Role.STATE) else caches  # FP8 state is loaded into `instance` alone
        self._caches = [_Cache(self.instance)]

    @functools.cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer(self._tokenizer_folder)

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

    def generate_ids(self, prompt: Sequence[int], **sampling: Unpack[Sampling]) -> Iterator[int]:
        """Yields new ids, and stops after an end token: by default the folder's. A temperature of 0 is greedy."""
        if unknown := sampling.keys() - Sampling.__annotations__:
            raise TypeError(f"'{unknown.pop()}' is not a keyword of sampling: {', '.join(Sampling.__annotations__)}")
        ids = token_ids("the prompt", prompt)
        given = {name: value for name, value in sampling.items() if value is not None}
        sampler = self._sampler(ids, given)
        return iter(()) if given.get("max_new_tokens") == 0 else self._continue(ids, sampler)

    def logits(self, ids: Sequence[int]) -> NDArray[Any]:
        """The logits of the token that follows `ids`."""
        ids = token_ids("the prompt", ids)
        self._need_room(len(ids))
        with self._cache_for(ids) as cache:
            return cache.logits(ids, len(ids))

    def _sampler(self, prompt: list[int], given: Mapping[str, Any]) -> Sampler:
        vocabulary, info = self.instance.plan.tensors["logits"].shape[1], self._config.info
        sampling = self._config.sampling({"seed": secrets.randbits(64), "end_tokens": self.end_tokens, **given})
        if not sampling.max_new_tokens and not sampling.max_length:
            sampling.max_new_tokens = DEFAULT_NEW_TOKENS
        for name, idle in (("top_k", 0), ("top_p", 1), ("min_p", 0)):
            if given.get(name, idle) != idle and not sampling.temperature and "temperature" not in given:
                raise OptionError(f"{name} needs a temperature above 0")
        for at in range(sampling.end_token_count if "end_tokens" in given else 0):
            if sampling.end_tokens[at] >= vocabulary:
                raise OptionError(f"the end token {sampling.end_tokens[at]} is not among the model's {vocabulary}")
        for is_unfollowed, keys, name in (
            (info.unfollowed_temperature, "do_sample", "temperature"),
            (info.unfollowed_top_p and sampling.temperature, "top_p", "top_p"),
            (info.unfollowed_length, "max_new_tokens or max_length", "max_new_tokens"),
        ):
            if is_unfollowed and name not in given:
                advice = f'give {name}, or set the generation config to "all"'
                warnings.warn(f"the folder's {keys} is not followed by default; {advice}", stacklevel=3)
        return Sampler(sampling, vocabulary, prompt)

    def _continue(self, ids: list[int], sampler: Sampler) -> Iterator[int]:
        with self._cache_for(ids) as cache:
            is_last, prompt_length = False, len(ids)
            while not is_last:
                self._need_room(len(ids))
                token, is_last = sampler.extend(cache.logits(ids, prompt_length))
                ids.append(token)
                yield token

    def _need_room(self, count: int) -> None:
        if not count:
            raise DataError("the prompt is empty")
        if self.context_limit and count > self.context_limit:
            raise DataError(
                f"the context is full: {count} tokens pass the model's limit of {self.context_limit} "
                "(max_position_embeddings); see context_limit"
            )
        if count > self.max_length:
            raise DataError(
                f"the cache is full: {count} tokens do not fit in its {self.max_length}; raise the define max_length"
            )

    @contextlib.contextmanager
    def _cache_for(self, ids: list[int]) -> Iterator[_Cache]:
        """The least busy one, and of those the one that holds most of the ids."""
        request = object()
        with self.instance.weights._lock:
            if len(self._caches) < self._most_caches and all(cache.requests for cache in self._caches):
                with contextlib.suppress(OutOfMemoryError):  # sharing one is only slower
                    self._caches.append(_Cache(self._new_instance()))
            chosen = min(self._caches, key=lambda cache: (len(cache.requests), -cache.shared_length(ids)))
            chosen.requests.add(request)
        try:
            yield chosen
        finally:
            chosen.requests.discard(request)  # with no lock, since the collector may end a generator in any thread
