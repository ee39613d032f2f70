"""`python make_data.py NAME FOLDER` writes random data and weights of the sizes that NAME expects.

Without a GPU the models shrink, so that a program can be rehearsed.
"""

import json
import os
import pickle
import sys
from pathlib import Path

import numpy as np

chance = np.random.default_rng(0)
VOCABULARY, ANSWER_TOKENS = 32000, 32


def words(count, vocabulary=VOCABULARY):
    return " ".join(f"w{number}" for number in chance.integers(100, vocabulary, int(count)))


def nanogpt(folder):
    """A million characters of 65 kinds, as in its Shakespeare."""
    for name, size in (("train", 1_000_000), ("val", 100_000)):
        chance.integers(65, size=size, dtype=np.uint16).tofile(folder / f"{name}.bin")
    (folder / "meta.pkl").write_bytes(pickle.dumps({"vocab_size": 65}))


def imagenet(folder):
    """JPEGs of ImageNet's usual size: 500 x 375, and about 110 kB."""
    from PIL import Image

    for number in range(64):
        coarse = Image.fromarray(chance.integers(256, size=(24, 32, 3), dtype=np.uint8))
        pixels = np.array(coarse.resize((500, 375))) + chance.normal(0, 12, (375, 500, 1))
        image = Image.fromarray(pixels.clip(0, 255).astype(np.uint8))
        image.save(folder / f"{number}.jpg", quality=92)
    for part, count in (("train", 20_000), ("val", 100)):
        for number in range(count):
            (kind := folder / part / f"class{number % 100}").mkdir(parents=True, exist_ok=True)
            os.link(folder / f"{number % 64}.jpg", kind / f"{number}.jpg")


def word_model(folder):
    """As many different words as WikiText-2 has."""
    every = " ".join(f"w{number}" for number in range(33_277))
    (folder / "train.txt").write_text("\n".join([every, *(words(200) for _ in range(3000))]))
    for name in ("valid", "test"):
        (folder / f"{name}.txt").write_text(words(2000))


def lora(folder):
    """Instructions about as long as Alpaca's, and eight of TinyLlama's layers."""
    rows = [
        {"instruction": words(15), "output": words(chance.exponential(160) + 1)}
        for _ in range(1500)
    ]
    (folder / "rows").mkdir()
    (folder / "rows/train.jsonl").write_text("\n".join(map(json.dumps, rows)))
    llama(folder / "model", width=2048, inner=5632, heads=32, key_heads=4)


def gsm8k(folder):
    """Questions about as long as GSM8K's, and eight of Llama-2-7B's layers."""
    rows = [{"question": words(chance.integers(30, 110)), "answer": "#### 1"} for _ in range(200)]
    (folder / "gsm8k_test.jsonl").write_text("\n".join(map(json.dumps, rows)))
    llama(folder / "model", width=4096, inner=11008, heads=32, key_heads=32)


def llama(folder, width, inner, heads, key_heads):
    """Save a model that counts up from an unknown word, and so ends after ANSWER_TOKENS."""
    import tokenizers
    import torch
    import transformers

    has_gpu = torch.cuda.is_available()
    config = transformers.LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=width if has_gpu else 128,
        intermediate_size=inner if has_gpu else 128,
        num_hidden_layers=8 if has_gpu else 1,
        num_attention_heads=heads,
        num_key_value_heads=key_heads,
        initializer_range=0.5 * width**-0.5,
        bos_token_id=None,
        eos_token_id=ANSWER_TOKENS,
    )
    torch.manual_seed(0)
    with torch.device("cuda" if has_gpu else "cpu"), torch.no_grad():
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float16)
        embeddings = model.get_input_embeddings().weight.normal_()
        model.lm_head.weight.copy_(embeddings.roll(1, 0) * 8 / config.hidden_size)
    model.save_pretrained(folder)
    numbers = {f"w{number}": number for number in range(VOCABULARY)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(numbers, unk_token="w0"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="w32")
    tokenizer.save_pretrained(folder)


if __name__ == "__main__":
    globals()[sys.argv[1]](Path(sys.argv[2]))
