"""Rows of the table `collectives`, from the two ways in which torch.profiler records them."""

import contextlib
import json
import math
from typing import Any

from gpulab.readers.operator_costs import LARGEST, SPELLED
from gpulab.readers.pytorch_events import Event

DESCRIPTION = "record_param_comms"  # an operator around NCCL's call, whose arguments describe it
BACKENDS = ("nccl:", "gloo:")  # ranges, with the shape of the input


def described(event: Event) -> tuple[str, int | None, bool]:
    """Return a collective's name, the bytes of its larger side, and whether both were known."""
    args, size = event.args, None
    is_described = event.name == DESCRIPTION
    with contextlib.suppress(TypeError, ValueError, LookupError, ArithmeticError):
        if is_described:
            size = int(max(args.elements_in, args.elements_out)) * SPELLED[args.dtype][1]
        else:
            shapes, types = (_loaded(raw) for raw in (args.dimensions, args.types))
            size = math.prod(map(int, shapes[0])) * SPELLED[types[0]][1]
    name = f"nccl:{args.collective}" if is_described else event.name
    return name, size if size is not None and 0 <= size < LARGEST else None, is_described


def _loaded(raw: Any) -> Any:
    return json.loads(bytes(raw))
