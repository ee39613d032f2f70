"""The steps of set-up. Each says from the facts whether it is done, and how to do it."""

import tempfile
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import cast

from gpulab.common.cache import digest
from gpulab.errors import INVOKE, GpulabError
from gpulab.hosts import nsight
from gpulab.hosts.agent import Agent
from gpulab.hosts.host_survey import Survey
from gpulab.hosts.local import LocalHost
from gpulab.lab import boot_script, mig
from gpulab.progress import OnLine
from gpulab.project import read_sources
from gpulab.remote.machine.live_mig import Layout
from gpulab.remote.provision import apt, boot, perf_events, smoke_test, survey
from gpulab.remote.provision.perf_events import MOST_PARANOIA
from gpulab.session.manifest import HostFacts
from playbooks.targets.portable import TRACER_SOURCES
from playbooks.targets.reboot import reboot
from playbooks.targets.target import Target, facts_of

NEEDS_EARLIER_STEP = "It needs an earlier step."
AFTER_A_VAIN_REBOOT = (
    "No second reboot is tried. On the host, `modprobe -c | grep NVreg_Restrict` shows an option "
    "that overrides ours, and `nvidia-smi -q` a MIG mode that is still pending."
)
IN_A_CONTAINER = (
    f"This looks like a container. Start it with --cap-add=SYS_ADMIN, or run `{INVOKE} setup` on "
    "the machine that hosts it."
)


class Machine:
    """A host that is being set up, with the latest facts about it."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self.sources = read_sources("native", *TRACER_SOURCES)
        self.survey = self._survey()

    @property
    def facts(self) -> HostFacts:
        return self.target.facts

    @property
    def driver(self) -> str:
        return self.facts.gpus[0].driver if self.facts.gpus else ""

    @property
    def counters_closed(self) -> bool:
        """Whether the loaded driver keeps them from this user, whatever the option files say."""
        return bool(self.facts.counters_restricted) and not self.survey.is_admin

    @property
    def tools(self) -> list[nsight.Tool]:
        return nsight.tools_for(self.driver, self.survey.capability, self.facts.machine)

    def refresh(self) -> None:
        self.target = replace(self.target, facts=facts_of(self.target.agent))
        self.survey = self._survey()

    @property
    def root(self) -> Agent:
        return self.target.agent.behind(self.survey.become_root or [])

    def _survey(self) -> Survey:
        answer = self.target.agent.call(
            survey.survey, tracer=digest(self.sources), driver=self.driver
        )
        return Survey.model_validate(answer)


@dataclass(frozen=True)
class Step:
    name: str
    title: str
    is_done: Callable[[Machine], bool]
    apply: Callable[[Machine, OnLine], object]
    obstacle: Callable[[Machine], str] = lambda machine: ""  # why it cannot be done here
    privileged: bool = True
    if_still_undone: str = f"Run `{INVOKE} doctor`."


def steps_for(machine: Machine, layout: list[mig.Placement] | None) -> list[Step]:
    """Return the steps in order: whatever needs the reboot comes before it, so one serves all."""
    if not machine.facts.gpus:
        return [VENV]
    return [
        VENV,
        COMPILER,
        HEADERS,
        OPTION,
        *([] if layout is None else [_mig_step(layout)]),
        _reboot_step(layout),
        SAMPLING,
        *map(_nsight_step, machine.tools),
        NVTOP,
        TRACER,
        SMOKE_TEST,
    ]


def _needs_apt(machine: Machine) -> str:
    return "" if machine.survey.has_apt else "The host has no apt; install it by hand."


def _needs_own_kernel(machine: Machine) -> str:
    return "" if machine.survey.has_systemd else IN_A_CONTAINER


def _package_step(
    name: str, package: str, is_done: Callable[[Machine], bool], why: str = ""
) -> Step:
    def install(machine: Machine, show: OnLine) -> None:
        machine.root.follow(show, apt.install, [package])

    return Step(name, f"Install {package}{why}", is_done, install, _needs_apt)


VENV = _package_step("venv", "python3-venv", lambda machine: machine.facts.has_venv)
COMPILER = _package_step("compiler", "g++", lambda machine: machine.facts.has_compiler)
HEADERS = _package_step(
    "headers",
    "python3-dev",
    lambda machine: bool(machine.facts.has_python_headers),
    why=", against which Triton compiles",
)
OPTION = Step(
    "counters",
    "Set the driver option that opens the GPU's counters",
    lambda machine: not machine.counters_closed or machine.survey.option_written,
    lambda machine, show: machine.root.follow(show, boot.write_option),
    _needs_own_kernel,
)
SAMPLING = Step(
    "sampling",
    f"Allow CPU sampling (perf_event_paranoid {MOST_PARANOIA})",
    lambda m: m.survey.is_admin or (m.survey.perf_event_paranoid or 0) <= MOST_PARANOIA,
    lambda machine, show: machine.root.follow(show, perf_events.allow),
    _needs_own_kernel,
)
NVTOP = Step(
    "nvtop",
    "Install nvtop",
    lambda machine: bool(machine.survey.programs["nvtop"]),
    lambda machine, show: machine.root.follow(show, apt.install_nvtop),
    _needs_apt,
)
TRACER = Step(
    "tracer",
    "Build the tracer",
    lambda machine: machine.survey.tracer is not None,
    lambda m, show: m.target.agent.follow(show, smoke_test.build_tracer, sources=m.sources),
    lambda machine: "" if machine.facts.has_compiler else NEEDS_EARLIER_STEP,
    privileged=False,
)


def _run_smoke_test(machine: Machine, show: OnLine) -> None:
    from gpulab.readers.segment import read_chunks
    from gpulab.readers.trace import PATTERN

    agent, driver = machine.target.agent, machine.driver
    folder = agent.follow(show, smoke_test.trace_one_kernel, str(machine.survey.tracer), driver)
    durations = []
    with tempfile.TemporaryDirectory() as scratch:
        agent.get(folder, Path(scratch))
        for path in Path(scratch).glob(PATTERN):
            with path.open("rb") as file:
                tables = [rows for table, rows in read_chunks(file) if table == "kernels"]
            durations += [int(row[2]) for rows in tables for row in rows]
        said = (Path(scratch) / smoke_test.LOG).read_text(errors="replace")
    if len(durations) != 1 or durations[0] <= 0:
        raise GpulabError(
            f"One kernel ran, and the tracer recorded these durations: {durations}.",
            f"Check that no other profiler is attached, and that CUPTI suits driver {driver}.",
            said,
        )
    tracer = digest(machine.sources)
    agent.call(smoke_test.note_proved, tracer=tracer, driver=driver, duration_ns=durations[0])


SMOKE_TEST = Step(
    "proof",
    "Trace one kernel",
    lambda machine: machine.survey.tracer_proved,
    _run_smoke_test,
    lambda machine: "" if machine.survey.tracer else NEEDS_EARLIER_STEP,
    privileged=False,
)


def _nsight_step(tool: nsight.Tool) -> Step:
    def install(machine: Machine, show: OnLine) -> None:
        source = nsight.repository(machine.survey.distribution, machine.facts.machine)
        machine.root.follow(show, apt.install_from_nvidia, tool.package, source, tool.program)

    def obstacle(machine: Machine) -> str:
        if machine.survey.distribution in nsight.DISTRIBUTIONS:
            return _needs_apt(machine)
        return f"gpulab installs it on {' and '.join(nsight.DISTRIBUTIONS)}; install it by hand."

    return Step(
        tool.name,
        f"Install {tool.title}",
        lambda machine: tool.program in machine.survey.programs[tool.name],
        install,
        obstacle,
    )


def _mig_step(layout: list[mig.Placement]) -> Step:
    def is_done(machine: Machine) -> bool:
        survey = machine.survey
        next_modes = {mode.gpu for mode in survey.mig_modes if mode.enabled_after_reboot}
        on_its_way = survey.mig_pending and next_modes == {each.gpu for each in layout}
        in_place = not survey.mig_pending and survey.has_layout(layout)
        return (survey.layout_at_boot or []) == layout and (in_place or on_its_way)

    def apply(machine: Machine, show: OnLine) -> None:
        script = None if machine.target.lab else boot_script.render_for_other_host()
        machine.root.follow(show, boot.choose_layout, cast(Layout, [*map(asdict, layout)]), script)

    def obstacle(machine: Machine) -> str:
        return _needs_own_kernel(machine) or _needs_no_pass(machine)

    first_gpu = mig.spell(each.profile for each in layout if each.gpu == layout[0].gpu)
    title = f"Apply the MIG layout {first_gpu}" if layout else "Turn MIG off"
    return Step("mig", title, is_done, apply, obstacle)


def _reboot_step(layout: list[mig.Placement] | None) -> Step:
    def is_done(machine: Machine) -> bool:
        sliced = layout is None or machine.survey.has_layout(layout)
        return sliced and not machine.counters_closed

    def apply(machine: Machine, show: OnLine) -> None:
        survey = machine.survey
        machine.target = reboot(machine.target, survey.become_root or [], survey.boot_id, show)

    def obstacle(machine: Machine) -> str:
        survey = machine.survey
        for_counters = machine.counters_closed and survey.option_written
        if not survey.has_systemd:
            return IN_A_CONTAINER
        if isinstance(machine.target.agent.host, LocalHost):
            return "gpulab does not reboot the machine that it runs on: reboot, and run this again."
        if not for_counters and not (layout is not None and survey.mig_pending):
            return NEEDS_EARLIER_STEP
        return _needs_no_pass(machine)

    return Step(
        "reboot",
        "Reboot, if the driver has a change to take up",
        is_done,
        apply,
        obstacle,
        if_still_undone=AFTER_A_VAIN_REBOOT,
    )


def _needs_no_pass(machine: Machine) -> str:
    return "A pass is running on the host; let it end." if machine.survey.passes_running else ""
