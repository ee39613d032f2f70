# One H100, which Google rents only as a spot VM.
config:
  gpulab:gpu: h100
  gpulab:runLimit: 2h
