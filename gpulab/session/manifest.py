"""manifest.json: what was run, where, and how it went."""

import json
import secrets
import shlex
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from operator import attrgetter
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypedDict

from pydantic import BaseModel, Field, GetPydanticSchema, PrivateAttr

from gpulab.common.cache import write_json
from gpulab.errors import GpulabError
from gpulab.invalid_values import explain
from gpulab.session.options import OF_ONE_RUN, RECORDED, Option, Options

FILE = "manifest.json"
FORMAT_VERSION = 1
OUT_OF_MEMORY = "out of memory"  # the state of a pass whose program died of that


class Gpu(BaseModel):
    uuid: str
    name: str
    driver: str
    memory_bytes: int | None


class HostFacts(BaseModel):
    hostname: str
    system: str
    release: str
    machine: str
    cpus: int
    python: str
    home: str
    gpus: list[Gpu]
    gpu_problem: str | None
    counters_restricted: bool | None
    has_compiler: bool
    has_venv: bool
    has_python_headers: bool | None = None


class Code(BaseModel):
    """The folder that --sync sent."""

    folder: str
    content_hash: str | None = None
    commit: str | None = None
    has_uncommitted_changes: bool | None = None
    files: int | None = None
    left_behind: list[str] = []  # ignored data and credentials that were not sent
    host_folder: str | None = None  # where it ran, and so how its files are named in stacks


class Details(TypedDict, total=False):
    """The details that gpulab reads. A built-in workload adds whatever else decides its result."""

    revision: str | None
    seed: int
    switches: dict[str, str]
    items_per_step: int
    item: str
    ranks: int
    gpu: str | None
    scripts_hash: str
    synthetic_fallback: bool
    captured_with: str  # the `capture` command
    submit: list[tuple[str, object]]  # the flags that only `submit` has


ANY_KEYS = GetPydanticSchema(lambda _, schema_of: schema_of(dict[str, Any]))
SECONDS = "{}s".format


class Workload(Options):
    """One of model, command and file is set."""

    model: Annotated[str | None, Option("model", "run the built-in workload")] = None
    weights: Annotated[str | None, Option("weights", None)] = None
    options: Annotated[dict[str, str], Option("set", "pass --set")] = {}
    command: Annotated[str | None, Option("command", "run the command", may_hold_secret=True)] = (
        None
    )
    code: Annotated[Code | None, Option("sync", "send the folder", text=attrgetter("folder"))] = (
        None
    )
    setup: Annotated[str | None, Option("setup", "prepare it with", may_hold_secret=True)] = None
    python: Annotated[str | None, Option("python", "use the interpreter")] = None
    env: Annotated[dict[str, str], Option("env", "pass --env", may_hold_secret=True)] = {}
    secrets: Annotated[  # names, never values
        list[str], Option("secret", "read and forward these secrets of this shell")
    ] = []
    data: Annotated[list[str], Option("data", "copy the data")] = []
    in_place: Annotated[bool, Option("in-place", "change the files: of that folder, in place")] = (
        False
    )
    shared: Annotated[list[str], Option("share", "be free to change")] = []
    ready: Annotated[str | None, Option("ready", "wait for", may_hold_secret=True)] = None
    load: Annotated[str | None, Option("load", "run the load", may_hold_secret=True)] = None
    steps: Annotated[int | None, Option("steps", None)] = None
    duration_seconds: Annotated[int | None, Option("duration", None, text=SECONDS)] = None
    warmup: Annotated[int | None, Option("warmup", None)] = None
    fixes: Annotated[list[str], Option("fix", None)] = []
    samples_per_step: Annotated[int | None, Option("samples-per-step", None)] = None
    tokens_per_step: Annotated[int | None, Option("tokens-per-step", None)] = None
    file: Annotated[str | None, RECORDED] = None
    step_range: Annotated[str | None, Option("step", None)] = None  # these two are of a file
    window: Annotated[str | None, Option("window", None)] = None
    packages: Annotated[list[str], Option(None, "install, if gpulab makes its environment")] = []
    details: Annotated[Details, ANY_KEYS, RECORDED] = {}
    data_fingerprints: Annotated[list[str], RECORDED] = []  # of files' names, sizes and times
    _typed_secrets: dict[str, str] = PrivateAttr(default_factory=dict)

    @property
    def typed_secrets(self) -> dict[str, str]:
        """The values of those `secrets` that were typed. They live only in this process."""
        return self._typed_secrets

    @property
    def label(self) -> str:
        random = " (random weights)" if self.weights == "random" else ""
        synthetic = " (synthetic data)" if self.details.get("synthetic_fallback") else ""
        return f"{self.model or self.command or self.file}{random}{synthetic}"


class Pass(BaseModel):
    state: str = "running"
    argv: list[str] = []
    started_ns: int | None = None
    wall_ns: int | None = None
    exit_code: int | None = None
    problem: str | None = None  # why it was left out, failed or is partial
    advice: str | None = None  # what to do about that


class Pod(Options):
    """Where and how to run in Kubernetes. What is not set comes from the lab or the context."""

    context: Annotated[
        str | None, Option("context", "use the cluster context", is_replayed=False)
    ] = None
    namespace: Annotated[str | None, Option("namespace", "run in the namespace")] = None
    image: Annotated[str | None, Option("image", "run in the image")] = None
    service_account: Annotated[
        str | None, Option("service-account", "run as the service account")
    ] = None
    pull_secrets: Annotated[list[str], Option("pull-secret", "pull with the secrets")] = []
    volumes: Annotated[list[str], Option("volume", "mount the volumes")] = []  # CLAIM:PATH
    pool: Annotated[str | None, Option("pool", None)] = None
    gpus: Annotated[int, Option("gpus", None)] = 1
    is_admin: Annotated[bool, Option("sys-admin", "give the pod: CAP_SYS_ADMIN")] = False

    def for_lab(self, pools: Collection[str]) -> Self:
        """Return the same pod for a lab with these pools, without what named another cluster."""
        pod = self.model_copy(update={"pool": self.pool if self.pool in pools else None})
        if pod.context:
            pod.context = pod.namespace = pod.service_account = None
        return pod


class Plan(Options):
    """What it takes to go on with a session that was cut short."""

    id: Annotated[str, OF_ONE_RUN] = Field(
        default_factory=lambda: secrets.token_hex(8), pattern=r"^\w+$"
    )
    folder: Annotated[str, OF_ONE_RUN] = ""
    # None is the selected stack's lab.
    host: Annotated[str | None, Option("host", "connect to the host", is_replayed=False)] = None
    pod: Annotated[Pod | None, OF_ONE_RUN] = None
    cwd: Annotated[str | None, Option(None, "work in the folder")] = None
    device: Annotated[str | None, Option("device", None)] = None
    passes: Annotated[list[str], Option("passes", None, text=",".join)] = []
    optional: Annotated[list[str], OF_ONE_RUN] = []  # not asked for, so they may fail
    best_steps: Annotated[str | None, RECORDED] = None  # so that no better ones are waited for
    counts_calls: Annotated[bool, OF_ONE_RUN] = False  # of the model, in the baseline's steps
    repeats: Annotated[int, Option("repeats", None)] = 1  # the passes baseline, baseline2, ...
    timeout_seconds: Annotated[int, Option("timeout", None, text=SECONDS)] = 3600
    nsys_args: Annotated[
        list[str], Option("nsys-args", "give nsys", may_hold_secret=True, text=shlex.join)
    ] = []
    ncu_args: Annotated[
        list[str], Option("ncu-args", "give ncu", may_hold_secret=True, text=shlex.join)
    ] = []
    ncu_budget_seconds: Annotated[int, Option("ncu-budget", None, text=SECONDS)] = 120


class Manifest(BaseModel):
    format_version: int = FORMAT_VERSION
    created: datetime = Field(default_factory=lambda: datetime.now(UTC).replace(microsecond=0))
    state: Literal["running", "complete", "failed", "interrupted"] = "running"
    workload: Workload
    plan: Plan | None = None
    host_name: str | None = None
    host: HostFacts | None = None
    lab: dict[str, Any] | None = None
    tracer: dict[str, str] | None = None
    passes: dict[str, Pass] = {}
    left_out: dict[str, str] = {}  # pass: reason
    tools: dict[str, str] = {}  # the versions of CUDA (the driver's), nsys and ncu
    slice: str | None = None  # the MIG profile, if the workload ran on one
    unsafe_to_share: list[str] = []  # in older sessions, the files that may hold secrets

    @property
    def has_run_out_of_memory(self) -> bool:
        return any(ran.state == OUT_OF_MEMORY for ran in self.passes.values())

    def save(self, folder: Path) -> None:
        write_json(folder / FILE, self.model_dump(mode="json"))

    @contextmanager
    def tracking(self, folder: Path) -> Iterator[None]:
        """Record how the work in this block ends. A killed session stays "running"."""
        self.state = "running"
        self.save(folder)
        try:
            yield
            self.state = "complete"
        except BaseException as error:
            self.state = "interrupted" if isinstance(error, KeyboardInterrupt) else "failed"
            raise
        finally:
            self.save(folder)

    @classmethod
    def load(cls, folder: Path) -> Self:
        stored = None
        try:
            stored = json.loads((folder / FILE).read_bytes())
            if stored["format_version"] > FORMAT_VERSION:
                raise GpulabError(f"{folder} was written by a newer gpulab.", "Update gpulab.")
            return cls.model_validate(stored)
        except (OSError, ValueError, LookupError, TypeError) as error:
            raise GpulabError(
                f"{folder} is not a session: its {FILE} is missing or damaged.",
                "Give a folder that `profile` or `analyze` wrote.",
                explain(error, stored),
            ) from error
