"""Our wrappers of a module's call leave a program's own use of torch.compile as it is."""

import pytest

from playbooks.trials.versions import Version
from playbooks.tuning import agreement
from tests.support.versions import versions_of

pytestmark = pytest.mark.linux

TRAINING = """import torch
torch._dynamo.config.error_on_recompile = True
class Encoder(torch.nn.Linear):
    def forward(self, x): return super().forward(x).sin()
class Decoder(torch.nn.Linear):
    def forward(self, x): return super().forward(x).cos()
class Head(torch.nn.Linear):
    def forward(self, x): return super().forward(x).tanh()
class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        options = {"backend": "eager", "fullgraph": True}
        self.encoder = torch.compile(Encoder(4, 8), **options)
        self.decoder = torch.compile(Decoder(8, 2), **options)
        self.head = Head(2, 1)
        self.call_head = torch.compile(self.head.__call__, **options)  # as `generate` does
    def forward(self, x): return self.call_head(self.decoder(self.encoder(x)))
model = Model()
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for _ in range(100):
    model(torch.ones(3, 4)).sum().backward()
    optimizer.step()
"""


def test_no_module_is_compiled_again_when_it_is_fixed_counted_or_checked(tmp_path):
    versions, fixed = versions_of(TRAINING, tmp_path, steps=4), Version(["channels-last"])

    assert versions.time(fixed).calls_per_step == 1
    assert versions.prove(fixed).verdict == agreement.IDENTICAL
