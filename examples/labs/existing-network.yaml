# Two T4s in a network that you already have.
config:
  gpulab:gpu: t4
  gpulab:gpuCount: 2
  gpulab:network: research
  gpulab:subnet: research
  gpulab:zone: us-central1-b
