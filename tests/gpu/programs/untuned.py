"""Training loops that leave much for `tune` to do: `untuned.py images`, `text` or `words`."""

import gc
import sys

import torch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
WIDE = DEVICE == "cuda"


def images():
    size, width = (224, 96) if WIDE else (16, 8)
    layers = [torch.nn.Conv2d(3, width, 3), torch.nn.GELU(), torch.nn.Conv2d(width, width, 3)]
    head = [torch.nn.GELU(), torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten()]
    model = torch.nn.Sequential(*layers, *head).to(DEVICE)
    data = [(torch.randn(3, size, size), number % 8) for number in range(64)] * 100
    return model, data, lambda x, y: torch.nn.functional.cross_entropy(model(x), y)


def text():
    import transformers

    config = transformers.LlamaConfig(
        vocab_size=512,
        hidden_size=256,
        intermediate_size=512,
        num_hidden_layers=2,
        num_attention_heads=4,
        attn_implementation="eager",
    )
    model = transformers.LlamaForCausalLM(config).to(DEVICE)
    data = [(torch.randint(512, (512 if WIDE else 8,)),) for _ in range(64)] * 100
    torch.autograd.set_detect_anomaly(True)

    def loss_of(tokens):
        gc.collect()
        torch.cuda.empty_cache()
        return model(tokens, labels=tokens).loss

    return model, data, loss_of


def words():
    """The sequence comes first, so compiled code lays attention's gradient out in another way."""
    length, width = (128, 512) if WIDE else (4, 16)
    model = torch.nn.TransformerEncoderLayer(width, 8).to(DEVICE)
    data = [tuple(torch.randn(2, length, width)) for _ in range(64)] * 100
    return model, data, lambda x, y: (model(x.transpose(0, 1)) - y.transpose(0, 1)).square().mean()


if __name__ == "__main__":
    model, data, loss_of = globals()[sys.argv[1]]()
    optimizer = torch.optim.AdamW(model.parameters())
    for batch in torch.utils.data.DataLoader(data, batch_size=32):
        optimizer.zero_grad()
        loss_of(*(each.to(DEVICE) for each in batch)).backward()
        optimizer.step()
