# For an organisation that forbids public addresses and requires OS Login.
config:
  gpulab:gpu: l4
  gpulab:iap: true
  gpulab:osLogin: true
  gpulab:labels:
    team: inference
    cost-centre: 4711
