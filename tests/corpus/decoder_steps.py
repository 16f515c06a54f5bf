"""What decoders.py has an exporter's own Python do: `python decoder_steps.py FUNCTION ARGUMENT...`."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers

WHISPER_PROMPT = [50258, 50259, 50359, 50363]  # transcribe English, without time stamps


def speech():
    from scipy.io import wavfile

    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(["apt-get", "download", "-qq", "pocketsphinx-testdata"], cwd=folder, check=True)
        subprocess.run(["dpkg-deb", "--extract", *Path(folder).glob("*.deb"), folder], check=True)
        rate, wave = wavfile.read(max(Path(folder).rglob("librivox/*.wav"), key=lambda path: path.stat().st_size))
    return transformers.WhisperFeatureExtractor()(wave / 2**15, sampling_rate=rate, return_tensors="np").input_features


def greedy(repository, text, count, out):
    """Generates with transformers' own loop, with no end of text, no suppressed token and no penalty."""
    (out := Path(out)).mkdir(exist_ok=True)
    if "whisper" in repository:
        model, prompt = transformers.WhisperForConditionalGeneration.from_pretrained(repository), WHISPER_PROMPT
        np.save(out / "speech.npy", features := speech())
        inputs = {"input_features": torch.tensor(features), "decoder_input_ids": torch.tensor([prompt])}
    else:
        model = transformers.AutoModelForCausalLM.from_pretrained(repository, dtype=torch.float32)
        prompt = transformers.AutoTokenizer.from_pretrained(repository)(text).input_ids
        inputs = {"input_ids": torch.tensor([prompt])}
    model.generation_config = transformers.GenerationConfig(decoder_start_token_id=prompt[0], _from_model_config=False)
    tokens = transformers.GenerationMixin.generate(model, **inputs, max_new_tokens=int(count), do_sample=False)
    (out / "tokens.json").write_text(json.dumps({"prompt": prompt, "tokens": tokens[0, len(prompt) :].tolist()}))


def gguf(repository, out):
    """Writes a model of the Llama family in float16."""
    import gguf

    model = transformers.AutoModelForCausalLM.from_pretrained(repository, dtype=torch.float32)
    config, writer = model.config, gguf.GGUFWriter(out, "llama")
    heads = {"q_proj": config.num_attention_heads, "k_proj": config.num_key_value_heads}
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(heads["q_proj"])
    writer.add_head_count_kv(heads["k_proj"])
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_theta)
    writer.add_vocab_size(config.vocab_size)
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_F16)
    writer.add_tokenizer_model("none")  # llama-bench feeds random ids
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, parameter in model.named_parameters():
        values = parameter.detach().numpy()
        if count := heads.get(name.split(".")[-2]):  # llama.cpp rotates neighbours, and not halves
            values = values.reshape(count, 2, -1, values.shape[1]).swapaxes(1, 2).reshape(values.shape)
        writer.add_tensor(names.get_name(name, [".weight"]), values.astype("f2" if values.ndim > 1 else "f4"))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
