# Eight B200s with NVLink.
config:
  gpulab:gpu: b200
  gpulab:diskGb: 512
  gpulab:runLimit: 1h
  gpulab:idleLimit: 15m
