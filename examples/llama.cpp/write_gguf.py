"""write_gguf.py MODEL CACHE OUTPUT: downloads a SmolLM2 model and writes it as GGUF, in float32."""

import json
import sys
from pathlib import Path

import gguf
import huggingface_hub
import ml_dtypes  # noqa: F401  It teaches NumPy the weights' type, bfloat16.
import numpy as np
import safetensors.numpy

name, cache, output = sys.argv[1:]
wanted = ["*.json", "*.txt", "model.safetensors"]
folder = Path(huggingface_hub.snapshot_download(name, cache_dir=cache, allow_patterns=wanted))
config = json.loads((folder / "config.json").read_bytes())
tokenizer = json.loads((folder / "tokenizer.json").read_bytes())
heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}

writer = gguf.GGUFWriter(f"{output}.partial", "llama")
writer.add_context_length(config["max_position_embeddings"])
writer.add_embedding_length(config["hidden_size"])
writer.add_feed_forward_length(config["intermediate_size"])
writer.add_block_count(config["num_hidden_layers"])
writer.add_head_count(heads["q_proj"])
writer.add_head_count_kv(heads["k_proj"])
writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
writer.add_rope_freq_base(config["rope_theta"])

tokens = sorted(tokenizer["model"]["vocab"], key=tokenizer["model"]["vocab"].get)
special = {token["content"] for token in tokenizer["added_tokens"]}
kind = gguf.TokenType
writer.add_tokenizer_model("gpt2")
writer.add_tokenizer_pre("smollm")
writer.add_token_list(tokens)
writer.add_token_types([kind.CONTROL if token in special else kind.NORMAL for token in tokens])
gguf.SpecialVocab(folder, load_merges=True).add_to_gguf(writer)
writer.add_add_bos_token(False)

names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
for called, stored in safetensors.numpy.load_file(folder / "model.safetensors").items():
    weights = stored.astype(np.float32)
    if count := heads.get(called.split(".")[-2]):
        # Transformers rotates row i of a head with row i + half, and llama.cpp with its neighbour.
        halves = weights.reshape(count, 2, -1, weights.shape[1])
        weights = halves.transpose(0, 2, 1, 3).reshape(weights.shape)
    writer.add_tensor(names.get_name(called, try_suffixes=[".weight"]), weights)

writer.write_header_to_file()
writer.write_kv_data_to_file()
writer.write_tensors_to_file()
writer.close()
Path(f"{output}.partial").rename(output)
