# An L4 that is not preempted, with more memory, the newer driver, and SSH from one range only.
config:
  gpulab:gpu: l4
  gpulab:machineType: g2-standard-8
  gpulab:spot: false
  gpulab:driver: "595"
  gpulab:runLimit: 8h
  gpulab:idleLimit: 1h
  gpulab:sshRanges:
    - 203.0.113.0/24  # replace with your own
