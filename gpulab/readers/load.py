"""Throughput and latency, from what a load generator prints. See docs/reference/servers.md."""

import re

NANOSECONDS = {"ns": 1, "us": 1e3, "µs": 1e3, "ms": 1e6, "s": 1e9, "sec": 1e9, "secs": 1e9}
NUMBER = r"(?P<number>\d{1,3}(?:,\d{3}){1,3}(?:\.\d+)?|\d{1,12}(?:\.\d+)?)(?![\d.]|[,e][+-]?\d)"
UNIT = rf"(?P<unit>{'|'.join(sorted(NANOSECONDS, key=len, reverse=True))})\b"
IS = r"\"?[ \t]*[:=]?[ \t]*"
# The time to the first token, or between tokens, is not a request's.
WHOLE = r"(?<![a-z])(?<!(?:ttft|tpot)[ _])(?<!itl[ _])"

THROUGHPUT = [
    rf"request throughput \(req/s\){IS}{NUMBER}",  # vLLM, SGLang
    rf"\brequests(?:/s(?:ec)?|[ _]per[ _]second){IS}{NUMBER}",  # wrk, hey, oha, ab
    rf"(?:^|[\"{{,;])[ \t]*(?:throughput|per_second|rps|qps){IS}{NUMBER}",
]
# `{label}` is p50 or mean, `{percent}` 50.
LATENCY = [
    rf"^{{label}} E2E(?:L| latency) \({UNIT}\){IS}{NUMBER}",  # vLLM, SGLang
    rf"^[ \t]*{{percent}}(?:\.0+)?%(?: in)?[ \t]+{NUMBER} ?{UNIT}",  # wrk, hey, oha
    rf"{WHOLE}{{label}}(?:[ _]latency)?{IS}{NUMBER} ?{UNIT}",
    rf"{WHOLE}{{label}}(?:[ _]latency)?[ _]\(?{UNIT}\)?{IS}{NUMBER}",
]
LABELS = {
    "mean_ns": ("(?:mean|average|avg)", "(?!)"),
    "p50_ns": ("(?:p50|median)", "50"),
    "p90_ns": ("p90", "90"),
    "p95_ns": ("p95", "95"),
    "p99_ns": ("p99", "99"),
}
APACHE_TABLE = "served within a certain time (ms)"


def parse_load(output: str) -> dict[str, float]:
    """Return the figures that a load tool printed. Of one printed twice, the last counts."""
    head, apache, table = output.partition(APACHE_TABLE)
    text = head + apache + re.sub(r"(% +\d+)", r"\1 ms", table)
    figures: dict[str, float] = {}
    if found := _find(THROUGHPUT, text):
        figures["per_second"] = _number(found)
    for column, (label, percent) in LABELS.items():
        patterns = [p.replace("{label}", label).replace("{percent}", percent) for p in LATENCY]
        if found := _find(patterns, text):
            nanoseconds = round(_number(found) * NANOSECONDS[found["unit"].lower()])
            figures |= {column: nanoseconds} if nanoseconds < 2**62 else {}
    return figures


def _find(patterns: list[str], text: str) -> re.Match[str] | None:
    for pattern in patterns:
        if matches := list(re.finditer(pattern, text, re.IGNORECASE | re.MULTILINE | re.ASCII)):
            return matches[-1]
    return None


def _number(found: re.Match[str]) -> float:
    return float(found["number"].replace(",", ""))
