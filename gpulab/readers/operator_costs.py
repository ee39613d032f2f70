"""An operator's arithmetic and traffic, from the shapes of its inputs.

Matrix products, convolutions and attention are counted as PyTorch's FlopCounterMode counts them.
"""

import contextlib
import math
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

Shape = list[int]
Counted = tuple[int, int]  # FLOPs, and the elements of the output

# By the names of C++, and by those that collectives record.
DTYPES = {
    "float32": (4, ["float", "Float"]),
    "float16": (2, ["c10::Half", "Half"]),
    "bfloat16": (2, ["c10::BFloat16", "BFloat16"]),
    "float64": (8, ["double", "Double"]),
    "float8": (1, ["c10::Float8_e4m3fn", "c10::Float8_e5m2", "Float8_e4m3fn", "Float8_e5m2"]),
    "int64": (8, ["long", "long int", "long long", "__int64", "Long"]),
    "int32": (4, ["int", "Int"]),
    "int16": (2, ["short", "short int", "Short"]),
    "int8": (1, ["signed char", "Char"]),
    "uint8": (1, ["unsigned char", "Byte"]),
    "bool": (1, ["bool", "Bool"]),
}
SPELLED = {name: (dtype, size) for dtype, (size, names) in DTYPES.items() for name in names}
CONVOLUTIONS = ("aten::convolution", "aten::convolution_backward")  # which need their settings
ATTENTION = re.compile(
    r"aten::_scaled_dot_product_(flash|efficient|cudnn)_attention(_for_cpu)?(_backward)?"
)
LARGEST = 2**62


class Cost(NamedTuple):
    flops: int | None = None
    bytes: int | None = None  # of the inputs and, where there are FLOPs, of the output
    dtype: str | None = None


def cost_of(name: str, shapes: list[Any], types: list[Any], settings: Sequence[Any]) -> Cost:
    """Return what can be told. A file may hold anything in these lists."""
    with contextlib.suppress(TypeError, ValueError, IndexError, ArithmeticError):
        tensors = [(s, *SPELLED[t]) for s, t in zip(shapes, types, strict=False) if t in SPELLED]
        moved = sum(_elements(shape) * size for shape, _, size in tensors)
        _, dtype, size = max(tensors, key=lambda tensor: _elements(tensor[0]))
        with contextlib.suppress(TypeError, ValueError, IndexError, ArithmeticError):
            if counted := _count(name, shapes, settings):
                return Cost(_sane(counted[0]), _sane(moved + counted[1] * size), dtype)
        return Cost(None, _sane(moved), dtype)
    return Cost()


def _count(name: str, shapes: list[Shape], settings: Sequence[Any]) -> Counted | None:
    if attention := ATTENTION.fullmatch(name):
        return _attention(shapes, is_backward=bool(attention[3]))
    formula = FORMULAS.get(name.removeprefix("aten::").removesuffix("_"))
    return formula(shapes, settings) if formula else None


def _product(left: Shape, right: Shape) -> Counted:
    return 2 * _elements(left) * right[-1], _elements(left[:-1]) * right[-1]


def _attention(shapes: list[Shape], is_backward: bool) -> Counted:
    query, key, value = shapes[is_backward : is_backward + 3]
    scores = _elements(query[:-1]) * key[-2]
    if is_backward:  # it computes the scores again
        return 2 * scores * (3 * query[-1] + 2 * value[-1]), sum(map(_elements, shapes[1:4]))
    return 2 * scores * (query[-1] + value[-1]), _elements(query[:-1]) * value[-1]


def _convolution(shapes: list[Shape], settings: Sequence[Any]) -> Counted:
    (batch, _, *extent), weight = shapes[:2]
    stride, padding, dilation = ((_numbers(text) * 3)[: len(extent)] for text in settings[3:6])
    if settings[6] == "True":  # transposed
        places = batch * _elements(extent)
        return 2 * places * _elements(weight), places * _elements(stride) * weight[1]
    sides = zip(extent, weight[2:], stride, padding, dilation, strict=True)
    places = batch * _elements([(n + 2 * p - d * (k - 1) - 1) // s + 1 for n, k, s, p, d in sides])
    return 2 * places * _elements(weight), places * weight[0]


def _convolution_backward(shapes: list[Shape], settings: Sequence[Any]) -> Counted:
    gradient, given, weight = shapes[:3]
    batch, _, *extent = given if settings[7] == "True" else gradient
    to_input, to_weight, _ = (word == "True" for word in re.findall("True|False", settings[10]))
    flops = 2 * batch * _elements(extent) * _elements(weight) * (to_input + to_weight)
    return flops, to_input * _elements(given) + to_weight * _elements(weight)


FORMULAS: dict[str, Callable[[list[Shape], Sequence[Any]], Counted]] = {
    **dict.fromkeys(["mm", "bmm", "_scaled_mm", "_int_mm"], lambda s, _: _product(s[0], s[1])),
    **dict.fromkeys(["addmm", "baddbmm", "_addmm_activation"], lambda s, _: _product(s[1], s[2])),
    "convolution": _convolution,
    "convolution_backward": _convolution_backward,
}


def _elements(shape: Shape) -> int:
    return math.prod(map(int, shape))


def _numbers(text: str) -> list[int]:
    return [int(digits) for digits in re.findall(r"\d+", text)]


def _sane(count: int) -> int:
    if not 0 <= count < LARGEST:
        raise ValueError(count)
    return int(count)
