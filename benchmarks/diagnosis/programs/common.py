"""What the programs share: sizes, and builders of models and data.

`python NAME.py` is slow for the one reason that its `cause` comments mark, and
`python NAME.py fixed` is its twin. Sizes suit an H100. Without a GPU the models shrink, so that a
program can be rehearsed, but its times then mean nothing.

Import this after torch or jax, and before touching the GPU. It uses whichever of them is loaded.
"""

import itertools
import sys
import tempfile
from pathlib import Path

if "torch" in sys.modules:
    import torch
    from torch import nn

    GPU = torch.cuda.is_available()
    HALF = torch.bfloat16 if GPU else torch.float32
    torch.manual_seed(0)
else:
    import jax
    import jax.numpy as jnp

    GPU = jax.default_backend() != "cpu"

FIXED = "fixed" in sys.argv[1:]
DEVICE = "cuda" if GPU else "cpu"
STEPS = 60


def size(on_gpu, on_cpu):
    return on_gpu if GPU else on_cpu


ROWS = size(16384, 512)
FEATURES = size(1024, 16)
WIDTH = size(8192, 32)
CLASSES = size(1024, 16)
VOCABULARY = 2048

_folders = []


def scratch():
    """A folder that is removed when the program ends."""
    _folders.append(tempfile.TemporaryDirectory())
    return Path(_folders[-1].name)


# PyTorch


def linear(inputs, outputs, dtype=None):
    return nn.Linear(inputs, outputs, bias=False, device=DEVICE, dtype=dtype or HALF)


def mlp(inputs=FEATURES, outputs=CLASSES, depth=1, dtype=None):
    """Training on ROWS rows takes an H100 about 3 ms, and 12 ms for each unit of depth."""
    layers = []
    for shape in itertools.pairwise([inputs, *[WIDTH] * (depth + 1), outputs]):
        layers += [linear(*shape, dtype), nn.ReLU()]
    return nn.Sequential(*layers[:-1])


def tagger(depth=1):
    """From token numbers to a row of logits for each."""
    embedding = nn.Embedding(VOCABULARY, FEATURES, device=DEVICE, dtype=HALF)
    return nn.Sequential(embedding, *mlp(depth=depth))


def gpt2(width, layers, vocabulary=VOCABULARY):
    from transformers import AutoModelForCausalLM, GPT2Config

    # cuDNN plans anew for each length of the cache, which would be a second fault in generation.
    torch.backends.cuda.enable_cudnn_sdp(False)
    config = GPT2Config(
        vocab_size=vocabulary,
        n_positions=2048,
        n_embd=size(width, 16),
        n_head=size(width // 128, 1),
        n_layer=layers,
        activation_function="relu",
        attn_pdrop=0.0,
        embd_pdrop=0.0,
        resid_pdrop=0.0,
        bos_token_id=None,
        eos_token_id=None,
        pad_token_id=0,
    )
    with torch.device(DEVICE):
        return AutoModelForCausalLM.from_config(config, dtype=HALF)


def adamw(model):
    return torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)


def randn(*shape):
    return torch.randn(shape, device=DEVICE, dtype=HALF)


def randint(limit, *shape):
    return torch.randint(limit, shape, device=DEVICE)


def batches(rows=ROWS, features=FEATURES):
    """STEPS pairs of inputs and labels that are already on the device."""
    return [(randn(rows, features), randint(CLASSES, rows)) for _ in range(4)] * (STEPS // 4)


def patches(images):
    """Grey images of bytes, as rows of 8 x 8 pixels."""
    return images.unfold(1, 8, 8).unfold(2, 8, 8).flatten(3).flatten(1, 2).to(HALF) / 255


def warm_up(model, *inputs):
    """One throw-away call, with backward where there is one, to start the libraries up."""
    output = model(*inputs)
    output = getattr(output, "logits", output)
    if output.requires_grad:
        output.float().mean().backward()
        model.zero_grad()
    if GPU:
        torch.cuda.synchronize()


class Graph:
    """`work` as a CUDA graph: warmed up at once, and captured later. Without a GPU, plain calls."""

    def __init__(self, work):
        self.work = work
        if GPU:
            self.stream = torch.cuda.Stream()
            self.stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self.stream):
                work()
            torch.cuda.synchronize()

    def capture(self):
        """Return the function that replays it."""
        if not GPU:
            return self.work
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=self.stream):
            self.work()
        return graph.replay


def pinned(tensor):
    return tensor.pin_memory() if GPU else tensor


def prefetched(tensors):
    """Upload pinned tensors of one shape on a second stream, while the one before is in use."""
    if not GPU:
        yield from tensors
        return
    compute, upload = torch.cuda.current_stream(), torch.cuda.Stream()
    slots = [(torch.empty_like(tensors[0], device=DEVICE), compute.record_event()) for _ in "ab"]
    for tensor, (buffer, free) in zip(tensors, itertools.cycle(slots)):
        upload.wait_event(free)
        with torch.cuda.stream(upload):
            buffer.copy_(tensor, non_blocking=True)
        compute.wait_stream(upload)
        yield buffer
        free.record(compute)


def trainer_arguments(batch_size):
    """For the Hugging Face Trainer, without the defaults that wait for the GPU in every step."""
    from transformers import TrainingArguments

    return TrainingArguments(
        output_dir=str(scratch()),
        max_steps=STEPS,
        per_device_train_batch_size=batch_size,
        optim="adamw_torch_fused",
        accelerator_config={"non_blocking": GPU},
        dataloader_pin_memory=GPU,
        logging_nan_inf_filter=False,
        logging_strategy="no",
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        remove_unused_columns=False,
    )


def lightning_options():
    from lightning.pytorch.plugins.environments import LightningEnvironment

    return {
        "accelerator": DEVICE,
        "devices": 1,
        "max_epochs": 1,
        "logger": False,
        "enable_checkpointing": False,
        "enable_model_summary": False,
        "enable_progress_bar": False,
        "plugins": [LightningEnvironment()],  # or it starts MPI, to look for a cluster
    }


# JAX


def jax_randn(*shape, seed=0):
    return jax.random.normal(jax.random.key(seed), shape, size(jnp.bfloat16, jnp.float32))


def jax_mlp(inputs=FEATURES, depth=1):
    shapes = itertools.pairwise([inputs, *[WIDTH] * (depth + 1), CLASSES])
    return [jax_randn(m, n, seed=i) * m**-0.5 for i, (m, n) in enumerate(shapes)]


def jax_batch(features=FEATURES):
    return jax_randn(ROWS, features), jax.random.randint(jax.random.key(1), (ROWS,), 0, CLASSES)


def jax_losses(weights, x, labels):
    """The cross-entropy of each row."""
    for weight in weights[:-1]:
        x = jax.nn.relu(x @ weight)
    log_p = jax.nn.log_softmax((x @ weights[-1]).astype(jnp.float32))
    return -(log_p * jax.nn.one_hot(labels, CLASSES)).sum(axis=1)
