"""llama.cpp as a peer: a Llama model written as GGUF, and timed by `llama-bench`."""

import json
import subprocess

import gguf

TYPES = {"exact": "F32", "bfloat16": "BF16", "int8": "Q8_0", "int8-weights": "Q8_0", "int4-weights": "Q4_0"}


def write_model(model, path):
    """It has no tokenizer, and its rotary pairs are not reordered: only its speed means anything."""
    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_vocab_size(config.vocab_size)
    writer.add_tokenizer_model("none")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in model.named_parameters():
        writer.add_tensor(names.get_name(name, try_suffixes=(".weight",)), weight.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def quantised(programs, path, precision):
    if precision == "exact":
        return path
    target = path.with_stem(precision)
    subprocess.run(
        [programs / "llama-quantize", path, target, TYPES[precision]], check=True, capture_output=True
    )
    return target


def seconds(programs, path, new, cached, threads):
    """The time of one call on `new` tokens after `cached`, with the better of its two kinds of attention."""
    prompt, tokens = (new, 0) if new > 1 else (0, 16)
    command = [programs / "llama-bench", "-m", path, "-o", "json", "-fa", "0,1", "-r", 3, "-t", threads]
    command += ["-p", prompt, "-n", tokens, "-d", cached]
    runs = json.loads(subprocess.run(list(map(str, command)), check=True, capture_output=True).stdout)
    return new / max(sorted(run["samples_ts"])[1] for run in runs)
