"""Whether two runs computed the same, from the sketches that the probe `proof` took."""

import json
import math
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from gpulab.units import format_share

IDENTICAL, WITHIN_ROUNDING, NOT_PROVED = "identical", "within rounding", "not proved"
QUANTITIES = ("outputs", "loss", "gradients", "updates")
# A version may differ from the original by this many times what the original does from itself:
# when it runs again, or when its weights are rounded. Long sums round by several times the unit.
TIMES_THE_FLOOR, TIMES_THE_UNIT = 4, 16
# Some models amplify rounding without bound. Unrelated results are 1.4 apart.
MOST_DISTANCE, MOST_CHANGE_OF_NORM = 0.7, 0.2
SCRAMBLED, REVERSED = MOST_DISTANCE / 2, 1.8
OF_WEIGHTS = ("gradients", "updates")

# By "RANK QUANTITY STEP NUMBER": for each tensor its size, its norm and its sketch.
Records = dict[str, list[list[float]]]


class Error(NamedTuple):
    distance: float = 0  # over the original's norm, in the record where that is largest
    change_of_norm: float = 0


class Agreement(NamedTuple):
    verdict: str
    reason: str | None = None
    errors: dict[str, float] | None = None
    by_norm_only: int = 0  # of how many weights


def read_records(folder: Path) -> Records:
    files = (json.loads(path.read_bytes()) for path in folder.glob("proof-*.json"))
    return {f"{f['rank']} {key}": found for f in files for key, found in f["records"].items()}


def errors_of(original: Records, other: Records) -> dict[str, Error]:
    errors: dict[str, Error] = {}
    for key, sketches in original.items():
        if sketches or other.get(key):
            quantity, new = key.split()[1], _error(sketches, other.get(key, []))
            errors[quantity] = Error(*map(max, new, errors.get(quantity, Error())))
    return errors


def why_unprovable(original: Records, again: Records) -> str | None:
    floor = errors_of(original, again)
    if not floor.keys() & set(QUANTITIES):
        return "gpulab saw no model's outputs, and no optimizer, in the program."
    unsteady = [q for q in QUANTITIES if floor.get(q, Error()).distance > SCRAMBLED]
    if not unsteady:
        return None
    what = "batches" if floor.get("inputs", Error()).distance > 0.01 else unsteady[0]
    return (
        f"Two runs of the program as it is have different {what}, even with its random numbers "
        "held. Seed any generator of your own, and sort any listing of files."
    )


def judge(
    original: Records, again: Records, trial: Records, unit: float, rounded: Callable[[], Records]
) -> Agreement:
    """Judge a trial that rounds to `unit`. `rounded` runs the original with errors of that size."""
    if reason := why_unprovable(original, again):
        return Agreement(NOT_PROVED, reason)
    errors = errors_of(original, trial)
    found = {q: errors[q].distance for q in QUANTITIES if q in errors}
    shown = {quantity: min(distance, 1e9) for quantity, distance in found.items()}
    if not any(found.values()):
        return Agreement(IDENTICAL, errors=shown)
    beyond = _beyond(errors, [errors_of(original, again)], unit)
    scrambled: dict[str, set[int]] = {}
    if beyond and all(_may_be_rounding(quantity, errors[quantity]) for quantity in found):
        noisy = rounded()
        scrambled = _scrambled(original, noisy)
        steady, *others = (_steady(run, scrambled) for run in (original, trial, again, noisy))
        of_trial, *floors = (errors_of(steady, other) for other in others)
        # Scrambled or not, the whole may differ only so much more than the rounded run does.
        beyond = _beyond(of_trial, floors, unit) or _further(errors, errors_of(original, noisy))
    if not beyond:
        by_norm_only = max(map(len, scrambled.values()), default=0)
        return Agreement(WITHIN_ROUNDING, errors=shown, by_norm_only=by_norm_only)
    if _first_batches_differ(original, trial):
        return Agreement(NOT_PROVED, "The model gets other batches.", shown)
    if math.isinf(found[beyond]):
        return Agreement(NOT_PROVED, f"Its {beyond} are missing or of other shapes.", shown)
    off = format_share(min(found[beyond], 99))
    return Agreement(NOT_PROVED, f"There is an error of {off} in its {beyond}.", shown)


def _beyond(errors: dict[str, Error], floors: list[dict[str, Error]], unit: float) -> str | None:
    """Name the first quantity whose error rounding does not explain."""
    for quantity in (quantity for quantity in QUANTITIES if quantity in errors):
        floor = max(each.get(quantity, Error()).distance for each in floors)
        allowed = max(TIMES_THE_FLOOR * floor, TIMES_THE_UNIT * unit)
        if errors[quantity].distance > allowed or not _is_plausible(errors[quantity]):
            return quantity
    return None


def _further(errors: dict[str, Error], floor: dict[str, Error]) -> str | None:
    for quantity in (quantity for quantity in OF_WEIGHTS if quantity in errors):
        allowed = min(REVERSED, max(MOST_DISTANCE, 2 * floor.get(quantity, Error()).distance))
        if errors[quantity].distance > allowed:
            return quantity
    return None


def _may_be_rounding(quantity: str, error: Error) -> bool:
    return _is_plausible(error._replace(distance=0) if quantity in OF_WEIGHTS else error)


def _scrambled(original: Records, rounded: Records) -> dict[str, set[int]]:
    """Find the weights whose gradients or updates rounding alone turns another way.

    In a deep network that has just been initialised, that is all but the last layers. A record
    with no others is left whole, and so proves nothing.
    """
    found = {}
    for key, tensors in original.items():
        if key.split()[1] not in OF_WEIGHTS or not tensors:
            continue
        if SCRAMBLED < _error(tensors, rounded.get(key, [])).distance < math.inf:
            pairs = enumerate(zip(tensors, rounded[key], strict=True))
            places = {n for n, (old, new) in pairs if _error([old], [new]).distance > SCRAMBLED}
            if any(tensor[1] for n, tensor in enumerate(tensors) if n not in places):
                found[key] = places
    return found


def _steady(records: Records, scrambled: dict[str, set[int]]) -> Records:
    """Set the scrambled tensors apart, with only their sizes and norms."""
    kept = dict(records)
    for key, places in scrambled.items():
        numbered = list(enumerate(records.get(key, [])))
        kept[key] = [tensor for place, tensor in numbered if place not in places]
        kept[f"{key} norms"] = [tensor[:2] for place, tensor in numbered if place in places]
    return kept


def _is_plausible(error: Error) -> bool:
    return error.distance <= MOST_DISTANCE and error.change_of_norm <= MOST_CHANGE_OF_NORM


def _first_batches_differ(original: Records, trial: Records) -> bool:
    """Look at the first input of each step. Later ones may be another model's outputs."""
    firsts = {key: found for key, found in original.items() if key.endswith(" 0")}
    return errors_of(firsts, trial).get("inputs", Error()).distance > 0.01


def _error(original: list[list[float]], other: list[list[float]]) -> Error:
    if [tensor[0] for tensor in original] != [tensor[0] for tensor in other]:
        return Error(math.inf, math.inf)
    old, new = np.array(original), np.array(other)
    norm, other_norm = (float(np.linalg.norm(side[:, 1])) for side in (old, new))
    distance = max(float(np.linalg.norm(old[:, 2:] - new[:, 2:])), abs(norm - other_norm))
    scale = norm or other_norm or 1
    return Error(distance / scale, abs(norm - other_norm) / scale)
