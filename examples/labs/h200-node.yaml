# Eight H200s with NVLink. Each minute costs about a dollar, so both limits are short.
config:
  gpulab:gpu: h200
  gpulab:diskGb: 512
  gpulab:runLimit: 1h
  gpulab:idleLimit: 15m
