"""What a user must write to keep a fix, and where."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from gpulab.session.summary_format import Place
from playbooks.tuning.fixes import Fix

TRAINER = "transformers/trainer.py"
IN_TRAINER = "in the TrainingArguments of the Trainer that runs at {}"
# Without it, nn.Transformer reads its mask, and so cannot be compiled.
CAUSAL_HINT = (
    "where a TransformerEncoder or TransformerDecoder is given a mask",
    "is_causal=False  # True for a causal mask; a decoder calls it tgt_is_causal",
)
UNCHOSEN = {"workers": "N", "device": "cuda"}  # for a fix that changed nothing


class Applied(NamedTuple):
    source: Place  # the program's own line
    through: Sequence[str]  # the files of libraries that it called, outermost first


def for_fix(fix: Fix, places: Sequence[Applied], chosen: Mapping[str, object]) -> dict[str, str]:
    """The Trainer's loader, optimizer and call of the model are not the user's to edit."""
    in_trainer = [place for place in places if fix.in_trainer and TRAINER in place.through]
    own = " and ".join(_line(each) + _library(each) for each in places if each not in in_trainer)
    edits = [(IN_TRAINER.format(_line(in_trainer[0])), fix.in_trainer)] if in_trainer else []
    if own or not edits:
        is_stock = fix.for_stock_model and chosen.get("has_stock_model")
        lines = fix.for_stock_model if is_stock else fix.lines
        edits.append((fix.where.format(own or "its line"), lines))
    if "compiling" in fix.helpers and chosen.get("has_unknown_mask"):
        edits.append(CAUSAL_HINT)
    return {
        "where": ", and ".join(where for where, _ in edits),
        "lines": "\n".join(lines for _, lines in edits).format_map({**UNCHOSEN, **chosen}),
    }


def _line(place: Applied) -> str:
    return "{file}:{line}".format_map(place.source)


def _library(place: Applied) -> str:
    return f" (inside {place.through[0].partition('/')[0]})" if place.through else ""
