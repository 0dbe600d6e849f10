"""Accelerate's mixed_precision="fp8"."""

from pathlib import Path

import torch
from accelerate import Accelerator
from accelerate.utils import TERecipeKwargs
from transformers import LlamaConfig, LlamaForCausalLM

from fuse8 import te


def test_it_trains_and_resumes(tmp_path: Path) -> None:
    torch.manual_seed(0)
    recipe = TERecipeKwargs(fp8_format="HYBRID", amax_history_len=16, amax_compute_algo="max")
    accelerator = Accelerator(mixed_precision="fp8", kwargs_handlers=[recipe], cpu=True)
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=48, use_cache=False, **sizes))
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), lr=3e-3))
    batches = (torch.randint(48, (40, 4, 1)) + torch.arange(24)) % 48

    def train(tokens: torch.Tensor) -> float:
        loss = model(input_ids=tokens, labels=tokens).loss
        accelerator.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    model.train()
    losses = [train(tokens) for tokens in batches[:35]]
    linears = [each for each in model.modules() if isinstance(each, te.Linear)]
    assert len(linears) == 2 * 7 + 1
    assert all(each.amax_histories().shape == (3, 16) and each.amax_histories().all() for each in linears)
    assert losses[-1] < losses[0] / 4

    accelerator.save_state(tmp_path)
    histories = linears[0].amax_histories()
    unbroken = [train(tokens) for tokens in batches[35:]]
    accelerator.load_state(tmp_path)
    assert torch.equal(linears[0].amax_histories(), histories)
    assert [train(tokens) for tokens in batches[35:]] == unbroken
