# no-empty-cache: a line that empties PyTorch's cache again and again does so only twice a minute.
import torch

from gpulab_hook.fixes.base import seldom

torch.cuda.empty_cache = seldom("no-empty-cache", torch.cuda.empty_cache, instead=lambda: None)
