"""Which cause, and which line, a change of the step is put down to."""

import pytest

import gpulab
from gpulab.report import markdown
from tests.support.made_up import timeline
from tests.support.timed_sessions import MS, stored


def trace(*lines, is_sampled=True, texts=""):
    """In each step the CPU spends some milliseconds at each line, and then the GPU works for 4."""
    at = [(line, state) for line, state, ms in lines for _ in range(ms)]
    length = (len(at) + 4) * MS
    marks = [("warmup", -2, 1), *(("step", n * length, length) for n in range(4))]
    work = [((n + 1) * length - 4 * MS, 4 * MS) for n in range(4)]
    frames = [
        {"frame": line, "file": "/project/train.py", "function": "main", "line": line}
        for line, _, _ in lines
    ]
    samples = [
        {"start_ns": n * length + ms * MS + 1000, "duration_ns": MS, "stack": line, "state": state}
        | {"holds_gil": state == "running"}
        for n in range(4 * is_sampled)
        for ms, (line, state) in enumerate(at)
    ]
    source = [
        {"file": "/project/train.py", "line": line, "text": text}
        for (line, _, _), text in zip(lines, texts, strict=False)
    ]
    return timeline(marks, work, frames=frames, samples=samples, source_lines=source)


@pytest.fixture
def compare(tmp_path):
    return lambda *sides: gpulab.compare(
        *(stored(tmp_path / str(number), trace=side) for number, side in enumerate(sides))
    )


BEFORE = [(10, "running", 9), (20, "running", 2)]


@pytest.mark.parametrize(
    ("after", "texts", "cause", "line", "change_ms"),
    [
        ([(10, "running", 9), (15, "sleep", 7), (21, "running", 2)], "", "sleep", 15, 7),
        ([(20, "running", 9), (30, "running", 7)], "ab", "cpu", 30, 5),
        ([(11, "running", 3), (21, "running", 2)], "ab", "cpu", 10, -6),
        ([(10, "running", 12), (11, "running", 9)], "ca", "cpu", 10, 10),
        ([(10, "running", 12), (11, "running", 9)], "", "cpu", None, 10),
    ],
    ids=["a new cause", "moved lines", "faster", "one line for another", "the same, with no text"],
)
def test_the_cause_that_changed_most_comes_first_with_its_line(
    compare, after, texts, cause, line, change_ms
):
    rows = compare(trace(*BEFORE, texts="ab"), trace(*after, texts=texts))["changes"]["causes"]

    assert (rows[0]["cause"], rows[0]["source"] and rows[0]["source"]["line"]) == (cause, line)
    assert rows[0]["change_ns"] == sum(row["change_ns"] for row in rows) == change_ms * MS


def test_a_side_that_was_not_sampled_does_not_pass_for_one_without_those_causes(compare):
    comparison = compare(trace(*BEFORE, is_sampled=False), trace(*BEFORE))

    assert comparison["changes"]["causes"] == []


def test_a_pull_request_is_told_the_line(compare):
    comparison = compare(trace(*BEFORE), trace(*BEFORE, (25, "sleep", 7)))

    text = markdown.of_comparison(comparison | {"gate": None, "memory_gate": None})

    assert "| `Sleeping, at train.py:25 main` | 0 ns | 7 ms | +7 ms |" in text
