name: gpulab
description: A GPU lab that is ready for profilers
main: infra/
runtime:
  name: python
  options:
    virtualenv: .venv
plugins:
  providers:
    - { name: pulumi-python, path: infra } # see infra/pulumi-resource-pulumi-python
options:
  # A preemption or the run limit stops the VM behind Pulumi's back.
  refresh: always
# Every setting is optional. docs/reference/labs.md and docs/reference/gke.md describe them; gpulab/lab checks them,
# and reads spellings such as "False" and 200GB. A `type` here would refuse them, even in destroy.
config:
  gpu:
    default: t4
    description: Such as t4, l4, a100-80gb or h100
  spot:
    default: true
    description: Cheaper, but Google may stop the VM at any time
  diskGb:
    default: 128
    description: Size of the boot disk
  runLimit:
    default: 4h
    description: Google stops the VM this long after each start; on GKE, the deadline of our pods
