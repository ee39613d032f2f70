"""What the copies that were tuned by hand share."""

import torch

WARM_UP_CALLS = 3


class Graphed:
    """Replays a whole step as one CUDA graph. Its inputs are tensors, and so is its output."""

    def __init__(self, step):
        self.step, self.calls, self.inputs = step, 0, None
        self.stream = torch.cuda.Stream() if torch.cuda.is_available() else None

    def __call__(self, *inputs):
        self.calls += 1
        if not self.stream:
            return self.step(*inputs)
        if self.calls == WARM_UP_CALLS + 1:
            self.inputs, self.graph = [each.clone() for each in inputs], torch.cuda.CUDAGraph()
            with torch.cuda.graph(self.graph, stream=self.stream, capture_error_mode="relaxed"):
                self.output = self.step(*self.inputs)
        if self.inputs is None or [i.shape for i in inputs] != [i.shape for i in self.inputs]:
            self.stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self.stream):
                output = self.step(*inputs)
            torch.cuda.current_stream().wait_stream(self.stream)
            return output
        for kept, new in zip(self.inputs, inputs, strict=True):
            kept.copy_(new)
        self.graph.replay()
        return self.output


def make_capturable(optimizer):
    """Keep the learning rate on the device, where a schedule can change it between replays."""
    for group in optimizer.param_groups:
        device = group["params"][0].device
        group.update(fused=True, foreach=None, capturable=device.type == "cuda")
        group["lr"] = torch.tensor(group["lr"], device=device)
