"""LoRA in transformers with peft, with the optimizer of `fuse8 train`. As a process, which lora.py starts, it trains an
adapter and prints the tokens a second of each step."""

import json
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import peft
import torch
import transformers


@dataclass(frozen=True)
class Settings:
    model: str
    tokens: str
    steps: int
    batch: int
    seq: int
    rank: int
    alpha: int
    rate: float
    threads: int
    dtype: str


def _load(folder: str, dtype: str) -> Any:
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=getattr(torch, dtype))


def validation_loss(s: Settings, adapter: Path | None, held_out: Path) -> float:
    model = _load(s.model, "float32")
    model = peft.PeftModel.from_pretrained(model, adapter).merge_and_unload() if adapter else model
    with torch.no_grad():
        losses = [model(ids[None], labels=ids[None]).loss for ids in torch.tensor(np.load(held_out)).long()]
    return float(np.mean(losses))


def train(s: Settings, output: str) -> list[float]:
    torch.set_num_threads(s.threads)
    torch.manual_seed(0)
    config = peft.LoraConfig(r=s.rank, lora_alpha=s.alpha, target_modules="all-linear", task_type="CAUSAL_LM")
    model = peft.get_peft_model(_load(s.model, s.dtype), config).train()
    trained = [param for param in model.parameters() if param.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=s.rate, weight_decay=0.01, fused=True)
    windows = torch.tensor(np.load(s.tokens)).long().unfold(0, s.seq + 1, s.seq)
    rates = []
    for batch in windows[torch.randperm(len(windows))].split(s.batch)[: s.steps]:
        start, labels = time.perf_counter(), batch[:, 1:].contiguous()
        model(batch[:, :-1], labels=labels, shift_labels=labels, use_cache=False).loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        rates.append(labels.numel() / (time.perf_counter() - start))
    model.save_pretrained(output)
    return rates


if __name__ == "__main__":
    print(json.dumps(train(Settings(**json.loads(sys.argv[1])), sys.argv[2])))
