"""The targets for serving: beside llama.cpp, at the same width of weights, and each with its error."""

import json
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import median

import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer
from torch import Tensor

from . import fuse8
from .corpus import model_folder, tom_sawyer
from .llama_peer import Llama, write_gguf
from .random_llama import write_random_llama
from .scores import Bench, Figures, Score, require
from .turns import ratios


@dataclass(frozen=True)
class Precision:
    name: str
    options: tuple[str, ...]
    peers: tuple[str, ...]  # llama.cpp's types, of which the fastest counts
    weight_bytes: float
    largest_divergence: float = 0.1  # roundings to that width stay well below it, and a wrong model is far above


FP8 = Precision("FP8", ("--fp8-recipe", "rowwise", "--quantize-head"), ("Q8_0",), 1)
WEIGHTS_ONLY = Precision("FP8 weights", ("--weights-only", "--quantize-head"), ("Q8_0",), 1)
BF16 = Precision("BF16", (), ("BF16", "F16"), 2)
FP4 = tuple(
    Precision(recipe.upper() + suffix, ("--recipe", recipe, "--quantize-head", *more), ("Q4_0",), bits / 8, 0.5)
    for recipe, bits in (("nvfp4", 4.5), ("mxfp4", 4.25))
    for suffix, more in ((" weights", ("--weights-only",)), ("", ()))
)
PRECISIONS = (FP8, WEIGHTS_ONLY, BF16, *FP4)


@dataclass(frozen=True)
class Workload:
    name: str
    prompt: int  # of the prefill that is timed
    context: int  # after which decoding starts
    new_tokens: int
    judged_tokens: int  # for the divergence
    precisions: Sequence[Precision] = PRECISIONS


SHORT = Workload("", prompt=512, context=16, new_tokens=128, judged_tokens=512)
LONG = Workload(", context of 4,096", 3968, 3968, 128, 512, (FP8,))
LARGE = Workload(", 1.2B random weights", 512, 16, 32, 64)
TARGETS = {
    (SHORT, FP8, "prefill"): 2.1,
    (SHORT, FP8, "decode"): 1.4,
    (SHORT, BF16, "prefill"): 1,
    (SHORT, BF16, "decode"): 1,
    **{(LARGE, precision, "decode"): 1 for precision in FP4},
}


def _log_probabilities(bench: Bench, model: Path, ids: Sequence[int], *options: object) -> Tensor:
    ids_file, logits_file = bench.folder / "ids.safetensors", bench.folder / "logits.safetensors"
    save_file({"input_ids": torch.tensor([ids])}, ids_file)
    fuse8.call("run", model, "--target", "cpu", *options, "--input", ids_file, "-o", logits_file)
    return load_file(logits_file)["logits"][0].float().log_softmax(-1)


def _divergence(name: str, original: Tensor, other: Tensor, largest: float) -> float:
    divergence = float((original.exp() * (original - other)).sum(-1).mean())
    require(divergence < largest, f"the KL divergence of {name} from FP32 is {divergence:.5f}")
    return divergence


def _report(model: Path, precision: Precision, prompt: int, new_tokens: int, sequences: int = 1) -> Figures:
    sizes: list[object] = ["--prompt", prompt, "--generate", new_tokens, "--sequences", sequences]
    length = max(prompt + new_tokens, 256)
    sizes += fuse8.defines(
        {"seqs": sequences, "wanted": sequences, "max_length": length, "cache_tokens": sequences * length}
    )
    report: Figures = json.loads(
        fuse8.call("bench", model, "--target", "cpu", *precision.options, "--json", "--steps", 1, *sizes)
    )
    return report


def _our_rates(model: Path, precision: Precision, work: Workload) -> Figures:
    decoding = _report(model, precision, work.context, work.new_tokens)
    prefilling = decoding if work.prompt == work.context else _report(model, precision, work.prompt, 1)
    return {
        f"{precision.name} prefill": prefilling["prefill_tokens_per_s"],
        f"{precision.name} decode": decoding["decode_tokens_per_s"],
    }


def _peer_rates(peer: Llama, ids: Sequence[int], work: Workload) -> Figures:
    prefill, decode = peer.tokens_per_s(ids[: work.context], work.new_tokens)
    if work.prompt != work.context:
        prefill = peer.tokens_per_s(ids[: work.prompt], 0)[0]
    return {f"{peer.name} prefill": prefill, f"{peer.name} decode": decode}


def _fastest_peers(files: Sequence[Path], ids: Sequence[int], work: Workload) -> dict[str, Llama]:
    """For each phase, by a first trial of each type with each of llama.cpp's two attentions."""
    peers = [
        Llama(file, work.prompt + work.new_tokens, flash_attention=flash) for file in files for flash in (False, True)
    ]
    trial: Figures = {}
    for peer in peers:
        peer.tokens_per_s(ids[:16], 1)
        trial |= _peer_rates(peer, ids, work)
    print("  In a first trial:", ", ".join(f"{name} {rate:.1f}" for name, rate in trial.items()), file=sys.stderr)
    return {phase: max(peers, key=lambda peer: trial[f"{peer.name} {phase}"]) for phase in ("prefill", "decode")}


def _race(bench: Bench, model: Path, ids: Sequence[int], work: Workload) -> Iterator[Score]:
    judged = ids[: work.judged_tokens]
    original = _log_probabilities(bench, model, judged, "-D", "dtype=f32")
    fastest = {
        kinds: _fastest_peers([write_gguf(model, bench.folder, kind) for kind in kinds], ids, work)
        for kinds in dict.fromkeys(precision.peers for precision in work.precisions)
    }
    peers = {peer.name: peer for phases in fastest.values() for peer in phases.values()}
    errors: Figures = {}
    for own in work.precisions:
        found = _log_probabilities(bench, model, judged, *own.options)
        errors[own.name] = _divergence(own.name, original, found, own.largest_divergence)
        for peer in fastest[own.peers].values():
            if peer.name not in errors:
                found = peer.log_probabilities(judged)
                errors[peer.name] = _divergence(peer.name, original, found, own.largest_divergence)
    ours = [partial(_our_rates, model, precision, work) for precision in work.precisions]
    theirs = [partial(_peer_rates, peer, ids, work) for peer in peers.values()]
    series = bench.take_turns([*ours, bench.read_ceilings, *theirs])

    # A token reads each matrix once, but for an embedding table that is not the head. The cache is not counted.
    matrices = {name: w.numel() for name, w in load_file(model / "model.safetensors").items() if w.dim() == 2}
    weights = sum(matrices.values()) - ("lm_head.weight" in matrices) * matrices["model.embed_tokens.weight"]
    for precision in work.precisions:
        for phase in ("prefill", "decode"):
            peer = max(fastest[precision.peers].values(), key=lambda each: median(series[f"{each.name} {phase}"]))
            rates, other = series[f"{precision.name} {phase}"], series[f"{peer.name} {phase}"]
            figures = (
                f"{median(rates):.1f} tokens/s at a KL of {errors[precision.name]:.4f}; "
                f"{peer.name}: {median(other):.1f} at {errors[peer.name]:.4f}"
            )
            target = TARGETS.get((work, precision, phase))
            yield Score(f"{precision.name} {phase}{work.name}", figures, "times as fast", ratios(rates, other), target)
        if precision in FP4:
            gains = ratios(series[f"{precision.name} decode"], series[f"{FP8.name} decode"])
            figures = f"{FP8.name}: {median(series[f'{FP8.name} decode']):.1f} tokens/s"
            yield Score("The same", figures, "times as fast", gains, 1.5 if work == LARGE else None)
        gbps = [rate * weights * precision.weight_bytes / 1e9 for rate in series[f"{precision.name} decode"]]
        target = 0.8 if (work, precision) == (SHORT, FP8) else None
        yield Score(
            "The same",
            f"{median(gbps):.1f} GB/s of weights",
            "of the read ceiling",
            ratios(gbps, series["read_gbps"]),
            target,
        )


def _text_ids(model: Path, count: int) -> list[int]:
    return list(Tokenizer.from_file(str(model / "tokenizer.json")).encode(tom_sawyer()[: 16 * count]).ids[:count])


def serving(bench: Bench) -> Iterator[Score]:
    model = model_folder(bench.model)
    yield from _race(bench, model, _text_ids(model, SHORT.prompt), SHORT)


def long_context(bench: Bench) -> Iterator[Score]:
    model = model_folder(bench.model)
    yield from _race(bench, model, _text_ids(model, LONG.prompt), LONG)


def large_model(bench: Bench) -> Iterator[Score]:
    model = write_random_llama(bench.folder / "random-llama")
    yield from _race(bench, model, _text_ids(model_folder(bench.model), LARGE.prompt), LARGE)


def batches(bench: Bench) -> Iterator[Score]:
    model, counts = model_folder(bench.model), (1, 2, 4, 8, 16)

    def rate(precision: Precision, count: int) -> Figures:
        report = _report(model, precision, SHORT.context, SHORT.new_tokens, count)
        return {f"{precision.name} {count}": report["decode_tokens_per_s"]}

    series = bench.take_turns([partial(rate, precision, count) for precision in PRECISIONS for count in counts])
    for precision in PRECISIONS:
        rates = ", ".join(f"{median(series[f'{precision.name} {count}']):.0f}" for count in counts)
        gains = ratios(series[f"{precision.name} 8"], series[f"{precision.name} 1"])
        figures = f"{rates} tokens/s for {', '.join(map(str, counts))}"
        yield Score(
            f"{precision.name} decode of 8 sequences", figures, "times one", gains, 3.5 if precision == FP8 else None
        )
