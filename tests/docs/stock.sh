#!/usr/bin/env bash
# Makes the files that any page's commands may use, in the current folder, which has examples/ and README.md.
set -euo pipefail

sed -i -E "s/^const hidden = [0-9]+/const hidden = $NARROW_HIDDEN/" examples/*.f8
cp examples/*.f8 .
cp examples/serve.c app.c
mkdir parts
echo "const heads = 4" >parts/attention.f8

# A stand-in for the model that the manual uses, with its vocabulary but tiny layers.
model=SmolLM2-135M-Instruct
mkdir $model
cat >$model/config.json <<'END'
{"model_type": "llama", "vocab_size": 49152, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2,
 "num_attention_heads": 2, "num_key_value_heads": 1, "max_position_embeddings": 8192, "rms_norm_eps": 1e-5,
 "tie_word_embeddings": true, "torch_dtype": "bfloat16"}
END
sample param $model/model.safetensors $model
sample input ids.safetensors $model
sample tokens tokens.npy
