"""From what users type to a workload and a plan. All is checked before anything costs time."""

import re
import shlex
from collections.abc import Sequence
from pathlib import Path

from gpulab.errors import INVOKE, GpulabError
from gpulab.session.manifest import Code, Plan, Workload
from gpulab.units import parse_count, parse_duration
from playbooks.passes import parse_names
from playbooks.staging import models
from playbooks.tuning import fixes

MODEL_STEPS, COMMAND_STEPS = 10, 20
VARIABLE = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")


def workload(
    model: str | None,
    command: str | None,
    python: str | None = None,
    weights: str | None = None,
    settings: Sequence[str] = (),
) -> Workload:
    if bool(model) == bool(command and command.strip()):
        raise GpulabError(
            "Give either --model or --command.",
            'For example: --model flan-t5, or --command "python train.py".',
        )
    if not model and (weights or settings):
        raise GpulabError("--weights and --set apply to --model only.", "Leave them out.")
    described = models.describe(model, weights, settings) if model else Workload(command=command)
    described.python = python
    return described


def add_steps(
    workload: Workload, steps: str | None, warmup: str | None = None, duration: str | None = None
) -> None:
    if steps and duration:
        raise GpulabError("Give either --steps or --duration.", "Leave one out.")
    usual_steps = MODEL_STEPS if workload.model else COMMAND_STEPS
    workload.warmup = parse_count("--warmup", warmup, least=0) if warmup else None
    if duration:
        workload.duration_seconds = max(1, parse_duration(duration))
    elif not (workload.command and str(steps).strip().lower() == "all"):
        workload.steps = parse_count("--steps", steps) if steps else usual_steps


def add_fixes(workload: Workload, names: Sequence[str]) -> None:
    workload.fixes = fixes.parse(names)


def add_batch(workload: Workload, samples: str | None, tokens: str | None) -> None:
    workload.samples_per_step = parse_count("--samples-per-step", samples) if samples else None
    workload.tokens_per_step = parse_count("--tokens-per-step", tokens) if tokens else None


def add_project(
    workload: Workload,
    sync: str | None,
    setup: str | None,
    env: Sequence[str],
    secret: Sequence[str],
    data: Sequence[str],
) -> None:
    if workload.model and (sync or setup or data):
        raise GpulabError("--sync, --setup and --data apply to --command only.", "Leave them out.")
    if setup and not sync:
        raise GpulabError("--setup prepares the folder that --sync sends.", "Add --sync .")
    if sync:
        workload.code = Code(folder=str(sync_folder(sync)))
    workload.setup = setup
    workload.data = list(map(_data_source, data))
    workload.env = dict(map(_assignment, env))
    for name in secret:
        if not VARIABLE.fullmatch(name):
            raise GpulabError(  # what was typed may be the secret itself
                "--secret takes a variable's name, and reads its value from this shell.",
                f"For example: export HF_TOKEN=...; {INVOKE} profile --secret HF_TOKEN ...",
            )
    workload.secrets = sorted(set(secret))


def add_originals(workload: Workload, in_place: bool, share: Sequence[str]) -> None:
    if workload.model and (in_place or share):
        raise GpulabError("--in-place and --share apply to --command only.", "Leave them out.")
    if in_place and workload.code:
        raise GpulabError(
            "--sync runs the command in a copy, and --in-place in the folder itself.",
            "Leave one out. With --sync, `--share PATH` lets a pass change what a link leads to.",
        )
    if not all(path.strip() for path in share):
        raise GpulabError("--share is empty.", "Give it a path, or leave it out.")
    workload.in_place, workload.shared = in_place, list(share)


def add_server(workload: Workload, ready: str | None, load: str | None) -> None:
    if not (ready or load):
        return
    if not (ready and load and workload.command):
        raise GpulabError(
            "A server needs all of --command, --ready and --load.",
            'For example: --command "python serve.py" --ready http://127.0.0.1:8000/health '
            '--load "wrk -d 10s http://127.0.0.1:8000/predict"',
        )
    if not re.match(r"https?://[^\s/]+\S*$", ready := ready.strip(), re.IGNORECASE):
        raise GpulabError(
            f"--ready cannot be {ready!r}.",
            "Give a URL as the host sees it, such as http://127.0.0.1:8000/health",
        )
    if workload.duration_seconds:
        raise GpulabError("A server is measured for as long as --load runs.", "Drop --duration.")
    workload.ready, workload.load, workload.steps, workload.warmup = ready, load, None, None


def plan(
    host: str | None,
    device: str | None,
    passes: str | None,
    timeout: str = "1h",
    repeats: str = "1",
    nsys_args: str = "",
    ncu_args: str = "",
    ncu_budget: str = "2m",
) -> Plan:
    return Plan(
        host=host,
        device=device,
        passes=parse_names(passes),
        timeout_seconds=max(1, parse_duration(timeout)),
        repeats=parse_count("--repeats", repeats),
        nsys_args=_words("--nsys-args", nsys_args),
        ncu_args=_words("--ncu-args", ncu_args),
        ncu_budget_seconds=max(1, parse_duration(ncu_budget)),
    )


def sync_folder(text: str) -> Path:
    if not Path(text).expanduser().is_dir():
        raise GpulabError(f"--sync: {text} is not a folder.", "Give your project's folder.")
    return Path(text).expanduser().resolve()


def _data_source(text: str) -> str:
    if text.lower().startswith("gs://"):
        return f"gs{text[2:]}"
    if not (text and Path(text).expanduser().exists()):
        raise GpulabError(
            f"--data: {shlex.quote(text)} does not exist.", "Give a folder, or gs://BUCKET/PATH."
        )
    return str(Path(text).expanduser().absolute())


def _assignment(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not (equals and VARIABLE.fullmatch(name)):
        raise GpulabError(
            "--env takes NAME=VALUE.", "To forward a token from this shell, use --secret NAME."
        )
    return name, value


def _words(flag: str, text: str) -> list[str]:
    try:
        words = shlex.split(text)
    except ValueError as error:
        raise GpulabError(f"{flag} cannot be split: {error}.", "Check its quotes.") from error
    if any(re.match(r"-o|--(output|export)(=|$)", word) for word in words):
        raise GpulabError(
            f"{flag} names the report, which gpulab does itself.",
            "Leave that out; the report comes back in the session's folder.",
        )
    return words
