# no-cudnn-attention: attention uses PyTorch's own kernels. cuDNN makes a plan for each new length.
import torch

from gpulab_hook.fixes.base import note

torch.backends.cuda.enable_cudnn_sdp(False)
note("no-cudnn-attention")
