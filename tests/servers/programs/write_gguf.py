"""Writes a one-layer Llama with seeded random weights: enough for llama.cpp to produce words."""

import sys

import gguf
import numpy as np

WIDTH = 64
WORDS = [f"\u2581word{number}" for number in range(32)]
BYTES = [f"<0x{byte:02X}>" for byte in range(256)]
TOKENS = ["<unk>", "<s>", "</s>", *BYTES, *WORDS]

writer = gguf.GGUFWriter(sys.argv[1], "llama")
writer.add_context_length(2048)
writer.add_embedding_length(WIDTH)
writer.add_feed_forward_length(WIDTH)
writer.add_block_count(1)
writer.add_head_count(1)
writer.add_layer_norm_rms_eps(1e-5)
writer.add_tokenizer_model("llama")
writer.add_token_list(TOKENS)
kind = gguf.TokenType
writer.add_token_types(
    [kind.UNKNOWN, kind.CONTROL, kind.CONTROL] + [kind.BYTE] * 256 + [kind.NORMAL] * len(WORDS)
)

random = np.random.default_rng(0)
output = random.standard_normal((len(TOKENS), WIDTH), np.float32)
output[: -len(WORDS)] = 0  # so the likeliest token is a word, never a stray byte or the end
writer.add_tensor("output.weight", output)
writer.add_tensor("token_embd.weight", random.standard_normal((len(TOKENS), WIDTH), np.float32))
for name in ("output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"):
    writer.add_tensor(f"{name}.weight", np.ones(WIDTH, np.float32))
for name in ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"):
    weights = random.standard_normal((WIDTH, WIDTH), np.float32) / 10
    writer.add_tensor(f"blk.0.{name}.weight", weights)

writer.write_header_to_file()
writer.write_kv_data_to_file()
writer.write_tensors_to_file()
writer.close()
