# Two A100 40 GB, each with its own layout from a mig-parted file.
config:
  gpulab:gpu: a100-40gb
  gpulab:gpuCount: 2
  gpulab:migFile: examples/mig-parted.yaml
  gpulab:migName: train-and-serve
