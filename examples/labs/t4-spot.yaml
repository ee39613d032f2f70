# The cheapest lab, and the default: one spot T4.
config:
  gpulab:gpu: t4
  gpulab:runLimit: 4h
