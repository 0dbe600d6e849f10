"""Text from a model folder, or from a spec that serves."""

import functools
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from numpy.typing import NDArray
from typing_extensions import Unpack

from . import _abi
from ._hub import locate, locate_model
from ._library import PathLike, integer
from ._overlay import GivenWeights, Overlay
from ._sampling import GenerationConfig, Sampling, given_keywords, id_array, token_ids
from ._streams import Streams
from .engine import Engine
from .errors import FileError, OptionError
from .instance import Instance
from .plan import Plan, compile
from .tokenizer import Messages, Tokenizer

DEFAULT_NEW_TOKENS = 128


def serving_options(weights: Overlay, **options: Any) -> dict[str, Any]:
    """Those for `compile`, with the weights' model as its path."""
    mode = "serve" if weights.is_folder else None
    return dict(mode=mode, weights=weights.merged if weights.has_given else None, **options)


class LanguageModel:
    """Generates text for any number of threads, whose requests share steps and cached prefixes.

    The model is a folder or a hub id, or a spec or a plan that has the serving interface. `weights` replace a folder's
    own of the same names: they are tensors, or a list of paths as for `--weights`. Those of a whole folder bring its
    generation config and tokenizer. The model keeps the present values of tensors, until `instance.weights.changed()`.

    A hub id is a string, and never a Path. By default a request takes up to 128 tokens, greedily, with a new seed.
    The tokenizer is read at its first use, so `generate_ids` and `logits` need none.

    `adapter` is the folder or the hub id of a LoRA adapter.
    """

    def __init__(
        self,
        folder: PathLike | Plan,
        *,
        target: str | None = None,
        weights: "GivenWeights | Overlay | None" = None,
        adapter: PathLike | None = None,
        tokenizer: PathLike | None = None,
        threads: int = 0,
        cuda_device: int = 0,
        generation_config: str = "default",
        context_limit: int | None = None,
        step_tokens: int = 0,
        reuse_prefixes: bool = True,
        **options: Any,
    ) -> None:
        if context_limit is not None and integer("context_limit", context_limit) < 1:
            raise OptionError(f"context_limit must be at least 1, but it is {context_limit}")
        if not isinstance(weights, Overlay):
            path = None if isinstance(folder, Plan) else locate_model(folder, options.get("family"))
            weights = Overlay(path, weights, needs_own=True, adapter=adapter)
        self.folder = None if weights.model is None else Path(weights.model)
        if not isinstance(folder, Plan):
            plan = compile(weights.model or folder, **serving_options(weights, target=target, **options))
        elif given := [name for name, value in {"target": target, **options}.items() if value is not None]:
            raise OptionError(f"a Plan is already compiled, so {given[0]} does not apply to it")
        else:
            plan = folder
        params = weights.fit(plan._handle)

        sources = weights.settings_folders()
        self._tokenizer_folder = next((path for path in sources if (path / "tokenizer.json").is_file()), self.folder)
        if tokenizer is not None:
            self._tokenizer_folder = Path(locate(tokenizer, "tokenizer"))
            sources.append(self._tokenizer_folder)
        self._config = GenerationConfig(sources, generation_config)
        self.end_tokens = self._config.end_tokens
        self.context_limit: int | None = (
            context_limit or self._config.info.context_limit or plan.info.context_limit or None
        )

        self.instance = Instance(
            plan, params, threads=threads, cuda_device=cuda_device, context_limit=self.context_limit
        )
        new_engine = functools.partial(Engine, self.instance, step_tokens=step_tokens, reuse_prefixes=reuse_prefixes)
        self.engine = new_engine()  # for `submit`
        self._streams = Streams(new_engine())  # apart, so that neither takes the other's outputs
        self.max_length = self.engine.info.max_length

    @functools.cached_property
    def tokenizer(self) -> Tokenizer:
        if self._tokenizer_folder is None:
            raise FileError("a Plan has no tokenizer; give tokenizer=FOLDER, or the weights of a whole folder")
        return Tokenizer(self._tokenizer_folder)

    def generate(self, prompt: str | Messages, **sampling: Unpack[Sampling]) -> str:
        """What follows a text, or the reply to a list of chat messages."""
        return "".join(self.stream(prompt, **sampling))

    def stream(self, prompt: str | Messages, **sampling: Unpack[Sampling]) -> Iterator[str]:
        """The same, in pieces as they come."""
        if isinstance(prompt, str):
            ids = self.tokenizer.encode(prompt)
            return self.tokenizer.decode_stream(self.generate_ids(ids, **sampling), after=ids)
        ids = self.tokenizer.encode_chat(prompt)
        return self.tokenizer.decode_stream(self.generate_ids(ids, **sampling))

    def generate_ids(self, prompt: Sequence[int], **sampling: Unpack[Sampling]) -> Iterator[int]:
        """Yields new ids, and stops after an end token: by default the folder's. A temperature of 0 is greedy."""
        ids, given = token_ids("the prompt", prompt), given_keywords(sampling)
        defaults = self._defaults(given)
        if given.get("max_new_tokens") == 0:
            return iter(())
        if not defaults.max_new_tokens and not defaults.max_length:
            defaults.max_new_tokens = DEFAULT_NEW_TOKENS
        outputs = self._streams.open(lambda engine: engine._submit(ids, defaults, **given), len(ids))
        return (output.token for output in outputs)

    def logits(self, ids: Sequence[int]) -> NDArray[Any]:
        """The logits of the token that follows `ids`."""
        ids = token_ids("the prompt", ids)
        (output,) = self._streams.open(lambda engine: engine.submit(ids, wants_logits=True, max_new_tokens=1), len(ids))
        assert output.logits is not None
        return output.logits

    def submit(self, prompt: Sequence[int], **keywords: Any) -> int:
        """`engine.submit`, with the folder's settings beneath the keywords. `engine.step` gives the outputs."""
        return self.engine._submit(prompt, self._defaults(keywords), **keywords)

    def _defaults(self, keywords: Mapping[str, Any]) -> _abi.f8_sampling:
        defaults, info = self._config.sampling(), self._config.info
        ends = token_ids("end_tokens", self.end_tokens)
        defaults.end_tokens, defaults.end_token_count = id_array(ends), len(ends)
        for is_unfollowed, keys, name in (
            (info.unfollowed_temperature, "do_sample", "temperature"),
            (info.unfollowed_top_p and keywords.get("temperature"), "top_p", "top_p"),
            (info.unfollowed_length, "max_new_tokens or max_length", "max_new_tokens"),
        ):
            if is_unfollowed and keywords.get(name) is None:
                advice = f'give {name}, or set the generation config to "all"'
                warnings.warn(f"the folder's {keys} is not followed by default; {advice}", stacklevel=3)
        return defaults
