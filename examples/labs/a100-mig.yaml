# One A100 80 GB, cut into three MIG slices at every boot.
config:
  gpulab:gpu: a100-80gb
  gpulab:mig: 3g.40gb,2x1g.10gb
