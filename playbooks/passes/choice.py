"""Which passes a session runs on this host, and why it leaves the others out."""

import re

from gpulab.errors import INVOKE, GpulabError
from gpulab.progress import say, warn
from gpulab.project import read_sources
from gpulab.remote.machine import nsight_tools
from gpulab.remote.provision import tracer_build
from gpulab.session.manifest import Manifest, Plan
from playbooks.passes import PASSES, in_order, kind_of
from playbooks.passes.kind import Tool
from playbooks.targets import host_checks
from playbooks.targets.setup_steps import SAMPLING, Machine
from playbooks.targets.target import NSIGHT, Target

NOT_INSTALLED = f"it is not installed on the host; `{INVOKE} setup` installs it"


def choose(target: Target, manifest: Manifest, plan: Plan) -> None:
    """Settle `plan.passes`. Those that nobody asked for and the report can do without may fail."""
    on_gpu = bool(target.facts.gpus)
    if not plan.passes:
        device = "gpu" if on_gpu else "cpu"
        plan.passes = [name for name, kind in PASSES.items() if device in kind.usual_on]
        plan.optional = [name for name in plan.passes if kind_of(name).is_extra]
        if manifest.workload.model and not on_gpu:
            plan.optional.remove("torch")  # there, it is the profile
        for name in list(plan.passes):
            if manifest.workload.ready and (reason := kind_of(name).not_for_servers):
                leave_out(manifest, plan, name, reason)
    plan.passes = in_order(plan.passes, plan.repeats)
    for name in list(plan.passes):
        if kind_of(name).needs_gpu and not on_gpu:
            if name not in plan.optional:
                raise GpulabError(
                    f"The {name} pass needs a GPU, and the host has none.",
                    f"Leave out --passes, or use a lab ({INVOKE} up) or --host USER@HOST.",
                )
            leave_out(manifest, plan, name, "the host has no GPU")


def find_tools(target: Target, manifest: Manifest, plan: Plan) -> tuple[dict[str, Tool], list[str]]:
    """Return the tools, each with any `problem` that it has, and a Context's `one_kernel`."""
    wanted = [name for name in NSIGHT if name in plan.passes]
    machine = Machine(target) if wanted else None
    programs = host_checks.best_programs(machine) if machine else {}
    found: nsight_tools.Toolbox = {"cuda": None, "programs": {}, "one_kernel": []}
    if target.facts.gpus:
        found = target.agent.call(
            nsight_tools.describe, programs={n: programs[n] for n in wanted if n in programs}
        )

    why_missing = target.pod.why_missing if target.pod else {}
    missing = {name: {"problem": why_missing.get(name, NOT_INSTALLED)} for name in wanted}
    tools = {
        name: Tool.model_validate(found["programs"].get(name, missing[name])) for name in wanted
    }
    if machine and "ncu" in tools and machine.counters_closed:
        fix = host_checks.counters(machine).fix
        tools["ncu"].problem = f"the driver keeps its counters to administrators. {fix}".rstrip(".")
    if machine and "nsys" in tools:
        _warn_if_sampling_is_barred(machine, plan)
        if target.facts.has_compiler and not tools["nsys"].problem:
            (source,) = read_sources("native/hide_environ", "*.cpp").values()
            tools["nsys"].preload = target.agent.call(tracer_build.build_preload, source=source)
    versions = {"cuda": found["cuda"]} | {name: tool.version for name, tool in tools.items()}
    manifest.tools = {name: version for name, version in versions.items() if version}
    return tools, found["one_kernel"]


def _warn_if_sampling_is_barred(machine: Machine, plan: Plan) -> None:
    is_asked = re.search(r"(^| )(-s|--sample)[= ]?(?!none)\w", " ".join(plan.nsys_args))
    if is_asked and not SAMPLING.is_done(machine):
        warn(
            f"perf_event_paranoid is {machine.survey.perf_event_paranoid} on the host, so nsys "
            f"will go without CPU samples. `{INVOKE} setup` allows them."
        )


def leave_out(manifest: Manifest, plan: Plan, name: str, reason: str) -> None:
    if name not in plan.optional:
        raise GpulabError(f"The {name} pass cannot run: {reason}.", "Leave it out of --passes.")
    say(f"Leaving out the {name} pass: {reason}.", "dim")
    manifest.left_out[name] = reason
    plan.passes.remove(name)


def announce(manifest: Manifest, plan: Plan) -> None:
    workload = manifest.workload
    runs = sum(kind_of(name).runs for name in plan.passes)
    doubt = "up to " if set(plan.optional) & set(plan.passes) else ""
    times = "once" if runs == 1 else f"{doubt}{runs} times"
    what = "command" if workload.command else "model"
    say(f"The {what} will run {times}, for these passes: {', '.join(plan.passes)}.")
    for name in PASSES.keys() - set(plan.passes):
        for flag, _ in plan.flags(only=PASSES[name].options):
            warn(f"--{flag} has no effect, since the {name} pass will not run.")
    if re.search(r"\bPYTHONPATH=(?!\S*\$\{?PYTHONPATH)", workload.command or ""):
        warn("The command replaces PYTHONPATH, so no steps can be found. Use --env PYTHONPATH=...")
    if workload.ready:
        say("Each time the load runs twice: to warm the server up, and to measure it.")
    elif workload.command and workload.steps:
        say(f"Each run ends after {workload.steps} warm steps, or with the program if it has none.")
