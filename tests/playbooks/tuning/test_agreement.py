"""The proof, on real PyTorch: harmless changes pass it, and those that change results do not."""

import textwrap
from types import SimpleNamespace

import pytest

from gpulab.errors import GpulabError
from playbooks.trials.versions import Version
from playbooks.tuning import agreement
from playbooks.tuning.fixes import FIXES
from tests.support.versions import versions_of

pytestmark = pytest.mark.linux

# It sets no seed, and its loss hardly moves.
TRAINING = """
import torch
from torch import nn
images, labels = torch.randn(400, 3, 8, 8), torch.randint(5, (400,))
class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return zip(images, labels)
model = nn.Sequential(
    nn.Conv2d(3, 16, 3), nn.ReLU(), nn.Dropout(), nn.Flatten(), nn.Linear(576, 5)
)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
for x, y in torch.utils.data.DataLoader(Stream(), batch_size=8):
    optimizer.zero_grad()
    nn.functional.cross_entropy(model(x), y).backward()
    optimizer.step()
"""
BROKEN = {
    "an optimizer that never steps": (
        "torch.optim.Adam.step = lambda self: None",
        None,
        "in its updates",
    ),
    "workers that repeat an iterable dataset": (
        """
        create = torch.utils.data.DataLoader.__init__
        torch.utils.data.DataLoader.__init__ = functools.partialmethod(create, num_workers=2)
        """,
        None,
        "other batches",
    ),
    "autocast around the whole program": (
        'torch.autocast("cpu", torch.bfloat16).__enter__()',
        "bfloat16",
        "in its outputs",
    ),
    "a replay with stale outputs": (
        """
        def replay(model, call, captured=[]):
            return lambda x: captured.append(x) or call(captured[0])
        on_models(replay)
        """,
        "bfloat16",
        "in its outputs",
    ),
}


@pytest.fixture(scope="module")
def versions(tmp_path_factory):
    return versions_of(TRAINING, tmp_path_factory.mktemp("proofs"), steps=10)


@pytest.mark.parametrize("fixes", [["fused-optimizer", "channels-last"], ["bf16"]], ids=" ".join)
def test_a_fix_that_only_rounds_differently_is_proved(versions, fixes):
    proved = versions.prove(Version(fixes))

    assert proved.verdict == agreement.WITHIN_ROUNDING, proved
    assert proved.errors.keys() == set(agreement.QUANTITIES)


def test_the_loader_fix_leaves_an_iterable_dataset_alone(versions):
    assert versions.prove(Version(["loader-workers"])).verdict == agreement.IDENTICAL


@pytest.mark.parametrize(("source", "precision", "reason"), BROKEN.values(), ids=BROKEN)
def test_a_change_of_results_is_refused(versions, monkeypatch, source, precision, reason):
    fix = SimpleNamespace(sources=[textwrap.dedent(source)], precision=precision)
    monkeypatch.setitem(FIXES, "broken", fix)

    proved = versions.prove(Version(["broken"]))

    assert proved.verdict == agreement.NOT_PROVED
    assert reason in proved.reason


def test_a_fix_that_fails_only_in_an_optional_pass_has_no_profile(versions, monkeypatch):
    source = """
        def fail(*_):
            assert not torch.autograd._profiler_enabled(), "at a later step"
        torch.optim.Adam.zero_grad = fail
    """
    monkeypatch.setitem(FIXES, "late", SimpleNamespace(sources=[textwrap.dedent(source)]))

    with pytest.raises(GpulabError, match="failed in the torch pass") as failure:
        versions.profile(Version(["late"]), has_gpu=False)

    assert "at a later step" in failure.value.evidence


def test_nothing_is_proved_of_a_program_that_differs_from_itself():
    def run(value):
        return {"0 outputs 0 0": [[4, abs(value), value]]}

    proved = agreement.judge(run(1), run(-1), run(1), 2**-23, dict)

    assert proved.verdict == agreement.NOT_PROVED and "Two runs" in proved.reason


@pytest.mark.parametrize(
    ("early", "last", "verdict"),
    [
        ([4, 10, -8, 6], [4, 1, 0.6, 0.81], agreement.WITHIN_ROUNDING),
        ([4, 10, -6, -8], [4, 1, 0.6, 0.81], agreement.NOT_PROVED),
        ([4, 10, -8, 6], [4, 1, -0.6, -0.8], agreement.NOT_PROVED),
        ([4, 20, 12, 16], [4, 1, 0.6, 0.8], agreement.NOT_PROVED),
        ([4, 0, 0, 0], [4, 1, 0.6, 0.8], agreement.NOT_PROVED),
    ],
    ids=["rounded", "reversed", "the last layer reversed", "doubled", "frozen"],
)
def test_gradients_that_rounding_scrambles_are_judged_by_their_norms(early, last, verdict):
    def run(*gradients):
        return {"0 outputs 0 0": [[4, 1, 1, 0]], "0 gradients 0 0": list(gradients)}

    original = run([4, 10, 6, 8], [4, 1, 0.6, 0.8])
    rounded = run([4, 10.5, 8, -6], [4, 1, 0.62, 0.78])

    proved = agreement.judge(original, original, run(early, last), 2**-8, lambda: rounded)

    assert proved.verdict == verdict
    assert proved.by_norm_only == (verdict == agreement.WITHIN_ROUNDING)
