"""Writes the tests' small model as a GGUF file. llama.cpp's own converter would need PyTorch."""

import json
import sys

import gguf
import numpy

from duly.models.local.engine import find_model_directory
from tests.models.helpers import SMALL_MODEL


def read_tensors(path):
    """Yield each tensor of a bfloat16 safetensors file. A bfloat16 is the upper half of a float32."""
    data = path.read_bytes()
    start = 8 + int.from_bytes(data[:8], "little")
    for name, entry in json.loads(data[8:start]).items():
        if name != "__metadata__":
            first, last = entry["data_offsets"]
            bfloat16_bits = numpy.frombuffer(data, "<u2", (last - first) // 2, start + first)
            yield name, (bfloat16_bits.astype("<u4") << 16).view("<f4").reshape(entry["shape"])


def add_hyperparameters(writer, config):
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])


def add_tokenizer(writer, directory, config):
    tokenizer = json.loads((directory / "tokenizer.json").read_bytes())
    vocabulary, special = tokenizer["model"]["vocab"], {token["id"] for token in tokenizer["added_tokens"]}
    token_types = [gguf.TokenType.CONTROL if id in special else gguf.TokenType.NORMAL for id in range(len(vocabulary))]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(sorted(vocabulary, key=vocabulary.get))
    writer.add_token_types(token_types)
    writer.add_token_merges(tokenizer["model"]["merges"])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(False)
    writer.add_chat_template(json.loads((directory / "tokenizer_config.json").read_bytes())["chat_template"])


def add_weights(writer, directory, config):
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    head_size = config["hidden_size"] // config["num_attention_heads"]
    for name, tensor in read_tensors(directory / "model.safetensors"):
        if name.endswith(("q_proj.weight", "k_proj.weight")):  # llama.cpp's rotary embedding pairs adjacent rows
            tensor = tensor.reshape(-1, 2, head_size // 2, tensor.shape[1]).swapaxes(1, 2).reshape(tensor.shape)
        writer.add_tensor(names.get_name(name, [".weight"]), tensor.astype("<f2") if tensor.ndim == 2 else tensor)


def write_gguf(path):
    directory = find_model_directory(SMALL_MODEL)
    config, writer = json.loads((directory / "config.json").read_bytes()), gguf.GGUFWriter(path, "llama")
    add_hyperparameters(writer, config)
    add_tokenizer(writer, directory, config)
    add_weights(writer, directory, config)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    write_gguf(sys.argv[1])
