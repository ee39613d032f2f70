import pytest

from playbooks.tuning.fixes import FIXES
from playbooks.tuning.instructions import Applied, for_fix

TRAINER = ["trl/trainer/sft_trainer.py", "transformers/trainer.py", "accelerate/accelerator.py"]


def at(line, *through):
    return Applied({"file": "train.py", "line": line, "function": "main"}, through)


def told(name, *through):
    return for_fix(FIXES[name], [at(9, *through)], {"workers": 7})


@pytest.mark.parametrize(
    ("name", "lines"), [("bf16", "bf16=True"), ("loader-workers", "dataloader_num_workers=7")]
)
def test_the_trainer_gets_an_argument_and_no_autocast_around_its_training(name, lines):
    where = "in the TrainingArguments of the Trainer that runs at train.py:9"

    assert told(name, *TRAINER) == {"where": where, "lines": lines}


def test_a_loader_of_the_users_own_beside_a_trainer_has_its_own_edit():
    both = for_fix(FIXES["pinned-memory"], [at(3), at(9, *TRAINER)], {})

    assert both["where"].endswith("runs at train.py:9, and in the loader at train.py:3")
    assert both["lines"] == "dataloader_pin_memory=True\nDataLoader(..., pin_memory=True)"


def test_a_fix_that_needs_no_argument_is_written_as_usual_beside_a_trainer():
    assert told("compile", *TRAINER)["lines"] == "model.compile()"


def test_a_call_that_another_library_makes_is_not_taken_for_the_users_own():
    own, other = told("bf16"), told("bf16", "ignite/engine/engine.py")

    assert own["where"] == "around the model's call at train.py:9"
    assert other["where"] == "around the model's call at train.py:9 (inside ignite)"
    assert 'autocast("cuda", torch.bfloat16):  # never around the optimizer' in other["lines"]
