"""How well the figures about a model agree with PyTorch's own."""
