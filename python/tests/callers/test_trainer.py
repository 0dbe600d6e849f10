"""The Hugging Face Trainer, on the backend of torch.compile."""

from pathlib import Path

import pytest
import torch
import transformers

import fuse8.torch


@pytest.mark.parametrize(
    "settings", [{}, {"bf16": True, "gradient_checkpointing": True, "gradient_accumulation_steps": 2}]
)
def test_it_trains_on_batches_of_any_length(settings: dict[str, object], tmp_path: Path) -> None:
    fuse8.torch.install()
    torch.compiler.reset()
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=64, use_cache=False, **sizes))
    rows = [(torch.randint(64, ()) + torch.arange(8 + at % 30)) % 64 for at in range(320)]  # that count up

    def collate(batch: list[torch.Tensor]) -> dict[str, torch.Tensor]:
        labels = torch.nn.utils.rnn.pad_sequence(batch, batch_first=True, padding_value=-100)
        return {"input_ids": labels.clamp(min=0), "attention_mask": (labels >= 0).long(), "labels": labels}

    arguments = transformers.TrainingArguments(
        tmp_path, torch_compile_backend="fuse8", use_cpu=True, learning_rate=5e-3, per_device_train_batch_size=4,
        logging_steps=5, save_strategy="no", report_to=[], num_train_epochs=1, **settings,
    )  # fmt: skip
    trainer = transformers.Trainer(model, arguments, collate, train_dataset=rows, eval_dataset=rows[:16])
    trainer.train()
    first, *_, last = (each["loss"] for each in trainer.state.log_history if "loss" in each)
    report = fuse8.torch.explain()
    assert last < first / 4 and report.fp8_share > 0.7 and len(report.graphs) <= 4, report.summary
    assert trainer.evaluate()["eval_loss"] < first / 4
