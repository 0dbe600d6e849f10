"""Writes the fuzzers' first inputs, from the project's own specs: make_seeds.py FUSE8 FOLDER"""

import json
import re
import shutil
import struct
import subprocess
import sys
from math import prod
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
TRAIN = "--mode train --fp8-amax-history-len 3"
OPTIONS = [
    "",
    TRAIN,
    f"{TRAIN} --fp8-recipe none --optimizer adamw",
    f"{TRAIN} --fp8-recipe mxfp8",
    f"{TRAIN} --fp8-recipe blockwise --no-fuse",
    f"{TRAIN} --fp8-recipe tensorwise --tp 2 --sequence-parallel --overlap-chunks 2",
    "--fp8-recipe mxfp8-32x32 --zero-redundancy-weights",
    f"{TRAIN} --fp8-recipe nvfp4 --optimizer adamw --moment-type bf16 --loss-chunks 3",
    f"{TRAIN} --optimizer adamw --dp 2 --shard-optimizer",
    f"{TRAIN} --fp8-recipe blockwise --lora-rank 2",
    f"{TRAIN} --fp8-recipe rowwise --ep 2",
]
LARGEST_SEED = 1 << 16
DECODER = {
    "hidden_size": 8,
    "intermediate_size": 16,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "num_hidden_layers": 1,
    "vocab_size": 11,
    "max_position_embeddings": 8,
    "torch_dtype": "bfloat16",
}
FP8 = {"type": "float", "num_bits": 8, "strategy": "group", "group_size": 32, "dynamic": True}
CONFIGS: list[dict[str, object]] = [
    {
        "model_type": "llama",
        "rope_scaling": {"rope_type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4},
    },
    {"model_type": "mistral", "sliding_window": 4, "rope_parameters": {"type": "linear", "factor": 2.0}},
    {"model_type": "mixtral", "num_local_experts": 3, "num_experts_per_tok": 2},
    {"model_type": "qwen2", "use_sliding_window": True, "layer_types": ["sliding_attention"]},
    {
        "model_type": "qwen3",
        "head_dim": 4,
        "quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]},
    },
    {"model_type": "gpt2", "n_embd": 8, "n_head": 2, "n_layer": 1, "n_positions": 8, "activation_function": "relu"},
    {"model_type": "gemma2", "head_dim": 4, "attn_logit_softcapping": 5.0, "do_sample": True, "eos_token_id": [1, 2]},
    {"model_type": "gemma3_text", "head_dim": 4, "sliding_window_pattern": 2, "bad_words_ids": [[3]], "top_k": 2},
    {"model_type": "gemma3", "text_config": DECODER | {"head_dim": 4}},
    {"model_type": "qwen3_moe", "num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 4},
    {"model_type": "gpt_oss", "head_dim": 4, "num_local_experts": 2, "num_experts_per_tok": 1},
    {
        "model_type": "phi3",
        "original_max_position_embeddings": 4,
        "rope_scaling": {"type": "longrope", "short_factor": [1, 2], "long_factor": [2, 4]},
    },
    {
        "model_type": "deepseek_v3",
        "num_key_value_heads": 2,
        "first_k_dense_replace": 0,
        "rope_scaling": {"type": "yarn", "factor": 2, "mscale_all_dim": 1},
        **dict.fromkeys(["n_routed_experts", "q_lora_rank", "kv_lora_rank", "moe_intermediate_size"], 4),
        **dict.fromkeys(["qk_rope_head_dim", "qk_nope_head_dim", "v_head_dim", "n_group", "num_experts_per_tok"], 2),
        "topk_group": 1,
    },
    {
        "model_type": "llama",
        "quantization_config": {
            "quant_method": "compressed-tensors",
            "format": "float-quantized",
            "config_groups": {"all": {"weights": FP8, "input_activations": FP8}},
        },
    },
]


def specs() -> dict[str, str]:
    """The examples, and every spec that the tests hold as a string of C."""
    found = {path.stem: path.read_text() for path in sorted(ROOT.glob("examples/*.f8"))}
    for source in sorted(ROOT.glob("tests/*/*.c")):
        for name, lines in re.findall(r'char (\w+_spec)\[\] =((?:\s*".*")+);', source.read_text()):
            found[name] = "".join(json.loads(line) for line in lines.strip().splitlines())
    return found


def safetensors(tensors: dict[str, tuple[str, list[int], int]]) -> bytes:
    header, end = {}, 0
    for name, (dtype, shape, size) in tensors.items():
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [end, end + size]}
        end += size
    text = json.dumps(header, separators=(",", ":")).encode()
    return struct.pack("<Q", len(text)) + text + b"8" * end


def write_tensors(folder: Path) -> None:
    for path in ROOT.glob("tests/fixtures/released/*.safetensors"):
        shutil.copy(path, folder)
    scales = [("F32", [1], 4), ("BF16", [2, 3, 1], 12), ("F32", [2, 1, 1], 8), ("U8", [2, 3, 2], 12)]
    for number, scale in enumerate(scales):
        shard = safetensors(
            {
                "weight": ("F8_E4M3", [2, 3, 33], 198),
                "weight_scale": scale,
                "input_scale": ("F32", [], 4),
                "ids": ("I64", [1], 8),
            }
        )
        (folder / f"scaled{number}").write_bytes(shard)
    (folder / "index").write_bytes(b'{"weight_map": {"weight": "a", "ids": "a"}}\0' + shard)


def write_tokens(folder: Path) -> None:
    """The first byte chooses the longest row, and no raw type or u16."""
    ids = [1, 2, 3, 260, 5, 6, 7] * 5
    examples = b"\x89F8D\r\n\x1a\n" + struct.pack("<IIQQQ", 1, 2, 3, 7, 0) + struct.pack("<7I", 1 << 31, *ids[:6])
    examples += b"".join(struct.pack("<QII", end, 1, 0) for end in (2, 5, 7)) + b"a\0"
    header = b"{'descr': '<u2', 'fortran_order': False, 'shape': (5, 7), }\n"
    raw = struct.pack(f"<{len(ids)}H", *ids)
    (folder / "examples").write_bytes(b"\xfc" + examples)
    (folder / "npy").write_bytes(b"\xfc\x93NUMPY\1\0" + struct.pack("<H", len(header)) + header + raw)
    (folder / "raw").write_bytes(b"\xfe" + raw)


def write_adapters(folder: Path) -> None:
    """For the model of folders.c: a linear, an embedding, fused experts, and a whole tensor."""
    config = {
        "peft_type": "LORA",
        "r": 1,
        "alpha_pattern": {"^model.*q_proj": 4},
        "target_parameters": ["experts.down_proj"],
        "layers_to_transform": [0],
        "modules_to_save": ["norm"],
    }
    layer = "layers.0."
    kinds = [
        {f"{layer}self_attn.q_proj.lora_A.weight": [1, 2], f"{layer}self_attn.q_proj.lora_B.weight": [2, 1]},
        {"embed_tokens.lora_embedding_A": [1, 3], "embed_tokens.lora_embedding_B": [2, 1], "norm.weight": [2]},
        {f"{layer}mlp.experts.lora_A.weight": [2, 2], f"{layer}mlp.experts.lora_B.weight": [2, 2]},
    ]
    for number, shapes in enumerate(kinds):
        tensors = {f"base_model.model.model.{name}": ("F32", shape, 4 * prod(shape)) for name, shape in shapes.items()}
        (folder / f"adapter{number}").write_bytes(json.dumps(config).encode() + b"\0" + safetensors(tensors))


def write_compiled(fuse8: str, folder: Path, name: str, model: Path, options: str) -> None:
    """Passes over options that the model cannot take."""
    plan, text = folder / "plan" / name, folder / "ir" / name
    command = [fuse8, "compile", str(model), "--target", "cpu", "-o", str(plan), *options.split()]
    dump = subprocess.run([*command, "--dump-after", "fuse"], capture_output=True, check=False)
    if dump.returncode == 0:
        text.write_bytes(re.sub(rb"(?m)^#.*\n", b"", dump.stderr))
        if plan.stat().st_size > LARGEST_SEED:
            plan.unlink()


def main(fuse8: str, folder: Path) -> None:
    for reader in ("spec", "ir", "plan", "safetensors", "config", "family", "adapter", "tokens", "engine", "model"):
        (folder / reader).mkdir(parents=True, exist_ok=True)
    for name, spec in specs().items():
        for number, options in enumerate(OPTIONS):
            path = folder / "spec" / f"{name}{number}"
            path.write_text(f"#{chr(ord('0') + number)}\n{spec}")
            write_compiled(fuse8, folder, path.name, path, options)
    for number, config in enumerate(CONFIGS):
        text = json.dumps(DECODER | config)
        (folder / "config" / f"config{number}").write_text(text)
        (folder / "model" / "config.json").write_text(text)
        mapping = (ROOT / "hf" / "families" / f"{config['model_type']}.jsonc").read_text()
        mapping = re.sub(r"(?m)^ *(//.*)?", "", mapping).replace('"spec": "', '"spec": "fuse8:')
        (folder / "family" / f"family{number}").write_text(f"{mapping}\0{text}")
        write_compiled(fuse8, folder, f"served{number}", folder / "model", "--mode serve")
    for path in ROOT.glob("tests/fixtures/released/*.f8plan"):
        shutil.copy(path, folder / "plan" / path.stem)
    write_tensors(folder / "safetensors")
    write_tokens(folder / "tokens")
    write_adapters(folder / "adapter")
    request = bytes([0, 0, 7, 1, 2, 3, 4, 5, 6, 7]) + bytes(22)
    (folder / "engine" / "crowd").write_bytes(bytes(2) + (request + bytes([0, 7])) * 4)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
