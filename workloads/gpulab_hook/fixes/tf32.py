# tf32: matrix products of float32 tensors run on the tensor cores, with 10 bits of mantissa.
import torch

from gpulab_hook.fixes.base import note

torch.set_float32_matmul_precision("high")
note("tf32")
