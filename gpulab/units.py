"""Quantities as people type and read them."""

import re

from gpulab.errors import GpulabError

SECONDS = {"d": 86400, "h": 3600, "m": 60, "s": 1}
DURATION_PART = (
    r"(\d{1,9}(?:\.\d+)?) *(d(?:ays?)?|h(?:ours?|rs?)?|m(?:inutes?|ins?)?|s(?:econds?|ecs?)?) *"
)
NANOSECONDS = {"ns": 1, "us": 10**3, "µs": 10**3, "ms": 10**6, "s": 10**9}


def ungrouped(text: str) -> str:
    """Remove thousands separators. 1,5 and 0,500 stay, since those commas are decimal."""
    grouped = r"(?<![\d.,])[1-9]\d{0,2}(?:[,_'\s]\d{3})+(?![\d,])"
    return re.sub(grouped, lambda number: re.sub(r"\D", "", number[0]), text)


def parse_duration(text: str) -> int:
    """Return the whole seconds in "4h", "90 min" or "1h30m"."""
    lowered = ungrouped(text.strip().lower())
    if not re.fullmatch(f"(?:{DURATION_PART})+", lowered):
        raise GpulabError(
            f"{text!r} is not a length of time.", "Give a number and a unit: 90s, 30m, 4h or 1h30m."
        )
    parts = re.findall(DURATION_PART, lowered)
    return round(sum(float(number) * SECONDS[unit[0]] for number, unit in parts))


def parse_window(text: str) -> tuple[int, int]:
    """Return the start and end of "1.5s-2s" or "100..250 ms", in nanoseconds."""
    edge = rf"\s*(\d{{1,12}}(?:\.\d+)?|\.\d+)\s*({'|'.join(NANOSECONDS)})"
    found = re.fullmatch(rf"{edge}?\s*(?:-|\N{{EN DASH}}|:|\.\.|to){edge}", text.strip().lower())
    if found:
        start = round(float(found[1]) * NANOSECONDS[found[2] or found[4]])
        end = round(float(found[3]) * NANOSECONDS[found[4]])
    if not found or not start < end < 2**61:
        raise GpulabError(
            f"{text!r} is not a window of time.",
            "Give its start and its later end, with a unit: 1.5s-2s or 100-250ms.",
        )
    return start, end


def parse_count(flag: str, text: str, least: int = 1) -> int:
    digits = ungrouped(text.strip())
    if not re.fullmatch(r"[0-9]{1,9}", digits) or int(digits) < least:
        raise GpulabError(f"{flag} cannot be {text!r}.", f"Give a whole number, {least} or more.")
    return int(digits)


def format_time(nanoseconds: float) -> str:
    return _scaled(nanoseconds, ["ns", "µs", "ms", "s"])


def format_bytes(count: float) -> str:
    return _scaled(count, ["B", "kB", "MB", "GB", "TB"])


def format_flops(count: float) -> str:
    return _scaled(count, ["FLOP", "kFLOP", "MFLOP", "GFLOP", "TFLOP"])


def format_speedup(gain: float, low: float, high: float) -> str:
    """Word a ratio of speeds, with its interval. Every task writes it in this way."""
    digits = 3 if high - low < 0.02 or gain < 0.1 else 2 if gain < 10 else 1
    return "{}x as fast ({} to {})".format(*(f"{x:,.{digits}f}" for x in (gain, low, high)))


def format_share(share: float) -> str:
    return f"{share:.1%}" if share < 0.0995 else f"{share:.0%}"


def _scaled(value: float, units: list[str]) -> str:
    for unit in units[:-1]:
        if abs(value) < 999.5:
            return f"{value:.3g} {unit}"
        value /= 1000
    return f"{value:.3g} {units[-1]}" if abs(value) < 999.5 else f"{value:,.0f} {units[-1]}"
