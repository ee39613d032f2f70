"""The model behind the kernels: operators, modules, FLOPs, memory and collectives."""
