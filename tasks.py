"""gpulab's tasks. Each parses its flags, calls a playbook and prints.

Playbooks are imported inside the tasks, so that `--help` is quick and a task needs only the
packages that it uses.
"""

import importlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from gpulab.cli import flag, task

if TYPE_CHECKING:
    from gpulab.session.manifest import Pod, Workload

HOST = "local, or USER@HOST[:PORT]. Default: the selected stack's lab, else this machine."
OWN_HOST = "local (the default), or USER@HOST[:PORT]."
PYTHON = "An interpreter on the host, to use instead of the pinned environment."
SET = "NAME=VALUE: a switch of --model, such as dtype=bf16."
DEVICE = "The GPU or MIG slice to use: 1, 0:2, 1g.10gb or a UUID. Default: all."
TIMEOUT = "The longest that one pass may run. Default: 1h."
YES = "Agree to run what somebody else's session, or this folder's invoke.yaml, says to run."
CONTEXT = "A kubectl context. Default: the selected stack's GKE lab, else the current context."
NAMESPACE = "The Kubernetes namespace. Default: the context's."
OUT = "The session folder. Default: a new one under ./sessions."


@dataclass
class WorkloadFlags:
    model: str | None = flag("A built-in workload such as flan-t5, or a Hugging Face model's id.")
    command: str | None = flag(
        "A shell command instead. Each pass runs it in a copy of its folder."
    )
    python: str | None = flag(PYTHON)
    weights: str | None = flag("pretrained (the default), or random, which needs no download.")
    set: Sequence[str] = flag(SET, ())
    steps: str | None = flag("How many to measure, or all. Default: 10 of --model, else 20.")
    warmup: str | None = flag("Steps to skip. Default: 3, or 1 if marked, or 2 for --model.")
    fix: Sequence[str] = flag("A fix that `tune` knows, such as bf16, to apply from outside.", ())
    samples_per_step: str | None = flag("Over all ranks. Default: read from the batches.")
    tokens_per_step: str | None = flag("Over all ranks. Default: read from the batches.")
    sync: str | None = flag("A folder to send to the host. --command runs in a fresh copy of it.")
    setup: str | None = flag("A shell command that prepares that folder, once for each content.")
    env: Sequence[str] = flag("NAME=VALUE for the workload.", ())
    secret: Sequence[str] = flag("A variable of this shell to forward and never store.", ())
    data: Sequence[str] = flag("A folder or gs:// address to copy to the host, once.", ())
    in_place: bool = flag("Run --command among your own files, and not in a copy of them.", False)
    share: Sequence[str] = flag("A path to use as it is, and not copied, such as a dataset.", ())
    ready: str | None = flag("For a server: the URL that answers once it is up.")
    load: str | None = flag("For a server: the shell command that sends it requests.")

    def parse(self, duration: str | None = None) -> "Workload":
        from playbooks import flags

        workload = flags.workload(self.model, self.command, self.python, self.weights, self.set)
        flags.add_steps(workload, self.steps, self.warmup, duration)
        flags.add_fixes(workload, self.fix)
        flags.add_batch(workload, self.samples_per_step, self.tokens_per_step)
        flags.add_project(workload, self.sync, self.setup, self.env, self.secret, self.data)
        flags.add_originals(workload, self.in_place, self.share)
        flags.add_server(workload, self.ready, self.load)
        return workload


@dataclass
class PodFlags:
    context: str | None = flag("A kubectl context: run in pods of that cluster.")
    namespace: str | None = flag(NAMESPACE)
    image: str | None = flag("In Kubernetes: the image to run in. Default: PyTorch's.")
    service_account: str | None = flag("In Kubernetes: the pod's service account.")
    pull_secret: Sequence[str] = flag("In Kubernetes: a secret for pulling the image.", ())
    volume: Sequence[str] = flag("In Kubernetes: CLAIM:PATH, an existing volume to mount.", ())
    pool: str | None = flag("In Kubernetes: the GPU node pool. Default: the first that fits.")
    gpus: str | None = flag("In Kubernetes: a pod's GPUs, slices or shares. Default: 1.")

    def parse(self, sys_admin: bool = False) -> "Pod | None":
        from playbooks.targets import pod_flags

        return pod_flags.describe(**vars(self), sys_admin=sys_admin)


def _printer(module: str, function: str) -> Callable[[Any], None]:
    return lambda result: getattr(importlib.import_module(module), function)(result)


_print_summary = _printer("gpulab.report.terminal", "print_summary")


@task(
    _print_summary,
    duration="Measure for this long instead of --steps, such as 30s.",
    host=HOST,
    device=DEVICE,
    passes="Such as baseline,trace, or torch, nsys and ncu. Default: those that suit the host.",
    repeats="How many processes time the baseline; `compare` is surer with 5. Default: 1.",
    timeout=TIMEOUT,
    nsys_args="More arguments for `nsys profile`, in one string.",
    ncu_args="More arguments for ncu, in one string.",
    ncu_budget="How long ncu may measure, start-up aside. Default: 2m.",
    out=OUT,
    resume="Finish the newest session that was cut short, or the one in this folder.",
    yes=YES,
    sys_admin="In Kubernetes: give the pod CAP_SYS_ADMIN, which opens the GPU's counters.",
)
def profile(
    *,
    what: WorkloadFlags,
    duration: str | None = None,
    host: str | None = None,
    device: str | None = None,
    passes: str | None = None,
    repeats: str = "1",
    timeout: str = "1h",
    nsys_args: str = "",
    ncu_args: str = "",
    ncu_budget: str = "2m",
    out: str | None = None,
    resume: str | bool | None = None,
    yes: bool = False,
    pod: PodFlags,
    sys_admin: bool = False,
) -> object:
    """Profile a model or a command, and write a report.

    Example: invoke profile --sync . --command "python train.py --lr 3e-4"
    """
    from playbooks import flags
    from playbooks import profile as playbook

    if resume:
        expected = what.parse(duration) if what.model or what.command else None
        folder = resume if isinstance(resume, str) else out
        return playbook.or_its_last_report(lambda: playbook.resume(folder, expected, yes))
    workload = what.parse(duration)
    plan = flags.plan(host, device, passes, timeout, repeats, nsys_args, ncu_args, ncu_budget)
    plan.pod = pod.parse(sys_admin)
    return playbook.or_its_last_report(lambda: playbook.profile(workload, plan, out))


profile.optional = ("resume",)


@task(
    _print_summary,
    file="A trace of gpulab, Nsight, PyTorch, JAX or TensorFlow, a folder of them, or a session.",
    step="Take the ranges of this name for the steps. A * stands for any text.",
    window="Look only at this time of the recording, such as 1.5s-2s.",
    out=OUT,
)
def analyze(
    file: str, out: str | None = None, step: str | None = None, window: str | None = None
) -> object:
    """Write a report from a trace that was recorded elsewhere, or anew for a session.

    Example: invoke analyze report1.nsys-rep
    """
    from playbooks.analyze import analyze

    return analyze(file, out, step, window)


@task(
    _printer("playbooks.export", "print_files"),
    session="A session folder.",
    format="Some of perfetto,pprof,folded,csv. Default: all.",
    out="The folder to write to. Default: SESSION/exports.",
)
def export(session: str, format: str | None = None, out: str | None = None) -> object:
    """Write a session for Perfetto, Parca and Pyroscope, flame graph tools, or a spreadsheet.

    Example: invoke export sessions/20261225-120000-flan-t5-large --format perfetto
    """
    from playbooks.export import export

    return export(session, format, out)


@task(_printer("playbooks.sessions", "print_sessions"), folder="Where to look. Default: sessions.")
def sessions(folder: str = "sessions") -> object:
    """List the sessions, unfinished ones included.

    Example: invoke sessions
    """
    from playbooks.sessions import sessions

    return sessions(folder)


@task(
    _printer("gpulab.report.comparison", "print_comparison"),
    before="The session to compare against or, with --command, a git revision.",
    after="The session, or the revision, with the change.",
    fail_above="Exit with 1 if AFTER is slower by more than this, such as 5%, and 2 if undecided.",
    fail_memory_above="Exit with 1 if AFTER's peak memory is larger by more than this.",
    rounds="Run both again this many times, in turns; 0 for never. Default: until it is decided.",
    host=HOST,
    out="The folder for the comparison's page. Default: inside AFTER.",
    yes=YES,
)
def compare(
    before: str,
    after: str,
    *,
    fail_above: str | None = None,
    fail_memory_above: str | None = None,
    rounds: str | None = None,
    what: WorkloadFlags,
    host: str | None = None,
    out: str | None = None,
    yes: bool = False,
) -> object:
    """Say whether a change helped, how surely, and which kernels and lines explain it.

    Example: invoke compare main HEAD --command "python train.py" --fail-above 5%
    """
    from playbooks import compare as playbook

    if what == WorkloadFlags():
        return playbook.compare(
            before, after, fail_above, rounds, host, out, yes, fail_memory_above
        )
    from playbooks.revisions import compare_revisions

    what.sync = what.sync or "."
    limits, count = (
        playbook.parse_limits(fail_above, fail_memory_above),
        playbook.parse_rounds(rounds),
    )
    return compare_revisions((before, after), what.parse(), limits, count, host, out)


@task(
    _printer("gpulab.report.tune_page", "print_tuning"),
    session="A session, to tune its program instead of --command.",
    budget="How long to go on trying. Default: 10m.",
    host=HOST,
    device=DEVICE,
    timeout=TIMEOUT,
    out="The folder for the runs and the results. Default: a new one under ./sessions.",
    yes=YES,
)
def tune(
    *,
    what: WorkloadFlags,
    session: str | None = None,
    budget: str = "10m",
    host: str | None = None,
    device: str | None = None,
    timeout: str = "1h",
    out: str | None = None,
    yes: bool = False,
    pod: PodFlags,
) -> object:
    """Try fixes on a PyTorch program from outside, prove them, and hand over those that help.

    Example: invoke tune --sync . --command "python train.py"
    """
    from playbooks import flags
    from playbooks.tune import tune

    plan = flags.plan(host, device, None, timeout)
    plan.pod = pod.parse()
    return tune(None if what == WorkloadFlags() else what.parse(), session, plan, budget, out, yes)


@task(
    _printer("playbooks.replay", "print_replay"),
    session="The session to run again.",
    host=HOST,
    device=DEVICE,
    python=PYTHON,
    sync="Where the session's code is now, if its folder has moved.",
    out=OUT,
    yes=YES,
)
def replay(
    session: str,
    host: str | None = None,
    device: str | None = None,
    python: str | None = None,
    sync: str | None = None,
    out: str | None = None,
    yes: bool = False,
) -> object:
    """Run a session again, list what could not be matched, and compare the two.

    Example: invoke replay sessions/20261225-120000-flan-t5-large
    """
    from playbooks.replay import replay

    return replay(session, host, device, python, sync, out, yes)


@task(
    _printer("gpulab.report.sweep_page", "print_sweep"),
    vary="NAME=A,B: a switch, a VARIABLE, device or host. device=slices tries each MIG size.",
    goal="latency=50ms, p99=80ms or throughput=200: name the cheapest variant that meets it.",
    price="Dollars an hour for one whole GPU. Default: the lab's price, else the catalogue's.",
    advice="A session: try what its findings suggest.",
    host=HOST,
    device=DEVICE,
    repeats="How many processes time each variant, taking turns. Default: 1.",
    timeout=TIMEOUT,
    out="The sweep's folder. Default: a new one under ./sessions.",
    yes=YES,
)
def sweep(
    *,
    vary: Sequence[str] = (),
    goal: Sequence[str] = (),
    price: str | None = None,
    advice: str | None = None,
    what: WorkloadFlags,
    host: str | None = None,
    device: str | None = None,
    repeats: str = "1",
    timeout: str = "1h",
    out: str | None = None,
    yes: bool = False,
    pod: PodFlags,
) -> object:
    """Time variants and name the cheapest that meets a goal, or try a session's advice.

    Example: invoke sweep --model flan-t5 --vary device=slices --goal latency=800ms
    """
    from playbooks import flags
    from playbooks import sweep as playbook

    plan = flags.plan(host, device, "baseline", timeout, repeats)
    plan.pod = pod.parse()
    for_advice = WorkloadFlags(python=what.python, set=what.set, steps=what.steps)
    request = playbook.Request(
        vary, goal, price, advice, what.set, what.python, what.steps, out, yes
    )
    return playbook.run(None if what == for_advice else what.parse(), plan, request)


@task(
    _printer("playbooks.status", "print_status"),
    project="The Google Cloud project, on first use.",
    set="KEY=VALUE: save a setting of the lab, such as gpu=l4. "
    "KEY= removes it, unless that would open the lab.",
    yes="Do not ask, whatever the worst case costs.",
)
def up(project: str | None = None, yes: bool = False, set: Sequence[str] = ()) -> object:
    """Check the project, show the price, and bring the lab up.

    Example: invoke up --project my-project
    """
    from playbooks.up import up

    return up(project, yes, set)


@task(yes="Do not ask, even if something of yours is lost with the lab.")
def down(yes: bool = False) -> None:
    """Fetch the lab's sessions and notebooks, ask about your other files, and destroy it.

    Example: invoke down
    """
    from playbooks.down import down

    down(yes)


@task(_printer("playbooks.status", "print_status"))
def status() -> object:
    """Show the lab's state, time left and spend.

    Example: invoke status
    """
    from playbooks.status import status

    return status()


@task(
    _printer("playbooks.status", "print_status"),
    time="How much longer the lab may run, such as 2h.",
    yes="Do not ask.",
)
def extend(time: str, yes: bool = False) -> object:
    """Give the lab more time, and keep its disk.

    Example: invoke extend 2h
    """
    from playbooks.extend import extend

    return extend(time, yes)


@task(_printer("playbooks.doctor", "print_checks"), host=HOST)
def doctor(host: str | None = None) -> object:
    """Check the project, its quota and a live host, and name each fix.

    Example: invoke doctor
    """
    from playbooks.doctor import doctor

    return doctor(host)


@task(
    _printer("playbooks.setup", "print_steps"),
    host=HOST,
    mig='A MIG layout to apply, such as "3g.40gb,2x1g.10gb"; a mig-parted FILE:NAME; or off.',
    dry_run="List the steps and change nothing.",
    yes="Allow privileged changes and a reboot on a host that is not our lab.",
)
def setup(
    host: str | None = None, mig: str | None = None, dry_run: bool = False, yes: bool = False
) -> object:
    """Make a host ready for profilers. A second run changes nothing.

    Example: invoke setup --host me@gpu-box --dry-run
    """
    from playbooks.setup import setup

    return setup(host, mig, dry_run, yes)


@task(
    _printer("playbooks.mig_plan", "print_plan"),
    gpu="A GPU that has MIG, such as a100-80gb or h100.",
    layout='Slices for each GPU, such as "3g.40gb,2x1g.10gb".',
    file="A mig-parted YAML file, or a ConfigMap that holds one.",
    name="The configuration to take from --file.",
    count="How many GPUs the machine has. Default: 1, or as many as the file names.",
)
def mig_plan(
    gpu: str | None = None,
    layout: str | None = None,
    file: str | None = None,
    name: str | None = None,
    count: str | None = None,
) -> object:
    """Work out where MIG slices go, and draw it.

    Example: invoke mig-plan --gpu a100-80gb --layout "3g.40gb,2x1g.10gb"
    """
    from playbooks.mig_plan import mig_plan

    return mig_plan(gpu, layout, file, name, count)


@task(
    file="A Kubernetes manifest, or - for standard input.",
    undo="Take the tracer out again.",
    claim="A volume claim to keep the traces in, for pods that end.",
    container="Trace this container, whether or not it asks for a GPU.",
    duration="How long each window of continuous mode lasts. Default: 1s.",
    every="How often such a window opens. Default: 20s.",
    max_disk="The cap on each container's traces. Default: 500MB.",
    cupti="12 or 13: also deliver that CUDA's libcupti, for an image that has none.",
    arch="The nodes' architecture, amd64 or arm64. Default: the pod's nodeSelector, else amd64.",
)
def inject(
    file: str,
    undo: bool = False,
    claim: str | None = None,
    container: Sequence[str] = (),
    duration: str | None = None,
    every: str | None = None,
    max_disk: str | None = None,
    cupti: str | None = None,
    arch: str | None = None,
) -> None:
    """Print a manifest with the tracer added to the containers that ask for a GPU.

    Example: invoke inject deployment.yaml | kubectl apply -f -
    """
    from playbooks.inject import inject

    inject(file, undo, claim, container, duration, every, max_disk, cupti, arch)


@task(
    command="The program, in one string. Without it, print the variables for a script of your own.",
    name="The name by which `capture` finds it. Default: job.",
    host=OWN_HOST,
)
def launch(command: str | None = None, name: str = "job", host: str = "local") -> None:
    """Start a program with the tracer asleep, so that `capture` can look at it later.

    Example: invoke launch --command "torchrun --nproc-per-node 8 train.py"
    """
    from playbooks.launch import launch

    launch(command, name, host)


@task(
    _print_summary,
    target="The name that `launch` gave it, or in Kubernetes KIND/NAME, or pvc/NAME if it ended.",
    seconds="How long to trace. Default: 30.",
    host=OWN_HOST,
    container="The container. Default: the first that is traced.",
    context=CONTEXT,
    namespace=NAMESPACE,
    out=OUT,
    image="For pvc/NAME: an image with sh, find and cat, to read it with. Default: busybox.",
)
def capture(
    target: str,
    seconds: str = "30",
    container: str | None = None,
    context: str | None = None,
    namespace: str | None = None,
    out: str | None = None,
    image: str | None = None,
    host: str | None = None,
) -> object:
    """Trace a running program that `launch` or `inject` prepared, with no restart.

    Example: invoke capture deployment/server --seconds 30
    """
    from playbooks.capture import capture

    return capture(target, seconds, container, context, namespace, out, image, host)


@task(
    _printer("playbooks.submit", "print_result"),
    model="A built-in training workload, such as mnist.",
    command="Your own training script and its arguments, inside --image. torchrun starts it.",
    set=SET,
    steps="How many steps --model trains for. Default: 1000.",
    nodes="How many nodes, each with --gpus. Default: 1.",
    name="The job's name. Reuse one to follow that job again, or to resume from its checkpoint.",
    timeout="The job's deadline. Default: the lab's run limit, else 4h.",
    env="NAME=VALUE for the job.",
    secret="A variable of this shell to forward in a Secret.",
    dry_run="Print the manifests and create nothing.",
    remove="Delete the job of --name, and its disks with their checkpoint.",
    out=OUT,
)
def submit(
    *,
    model: str | None = None,
    command: str | None = None,
    set: Sequence[str] = (),
    steps: str | None = None,
    nodes: str = "1",
    name: str | None = None,
    timeout: str | None = None,
    env: Sequence[str] = (),
    secret: Sequence[str] = (),
    pod: PodFlags,
    dry_run: bool = False,
    out: str | None = None,
    remove: bool = False,
) -> object:
    """Run training as a traced job that survives preemption, and bring back one session.

    Example: invoke submit --model mnist --nodes 2
    """
    from playbooks import flags
    from playbooks import submit as playbook

    if remove:
        return playbook.remove(name, pod.context, pod.namespace, dry_run)
    workload = None
    if model or command or not name:
        workload = flags.workload(model, command, settings=set)
        flags.add_project(workload, None, None, env, secret, ())
    return playbook.submit(workload, pod.parse(), steps, nodes, name, timeout, dry_run, out)


@task(
    _printer("playbooks.audit", "print_audit"),
    prometheus="Its URL. Default: the one in the cluster.",
    context=CONTEXT,
    over="How far back to look. Default: 1h.",
    below="The utilisation under which a pod counts as idle. Default: 5%.",
    price="Dollars an hour for a GPU, where Prometheus has no price.",
)
def audit(
    prometheus: str | None = None,
    context: str | None = None,
    over: str = "1h",
    below: str = "5%",
    price: str | None = None,
) -> object:
    """List the GPU pods that sit idle, and what they cost.

    Example: invoke audit --over 6h
    """
    from playbooks.audit import audit

    return audit(prometheus, context, over, below, price)


@task(host=HOST, command="Run this instead of a shell.")
def ssh(host: str | None = None, command: str | None = None) -> None:
    """Open a shell on the lab.

    Example: invoke ssh --command nvidia-smi
    """
    from playbooks.ssh import ssh

    ssh(host, command)


@task(host=HOST, port="The port on this machine. Default: 8888, or a free one.")
def jupyter(host: str | None = None, port: str | None = None) -> None:
    """Run JupyterLab on the host, through a tunnel, and fetch the reports made there.

    Example: invoke jupyter
    """
    from playbooks.jupyter import jupyter

    jupyter(host, port)


@task(
    _printer("gpulab.report.monitor_view", "print_sample"),
    host=HOST,
    once="Print one sample and end.",
)
def monitor(host: str | None = None, once: bool = False) -> object:
    """Watch the host's GPUs. Ctrl-C ends it; with --json, the last sample is printed.

    Example: invoke monitor
    """
    from playbooks.monitor import monitor

    return monitor(host, once)


@task(lambda built: print(built["library"]), host=OWN_HOST)
def build(host: str = "local") -> dict[str, str]:
    """Build the tracer and print its path.

    Example: invoke build
    """
    from playbooks.build import build

    return build(host)


@task(
    _printer("benchmarks.suite", "print_results"),
    only="Some of the benchmarks in docs/benchmarks.md. Default: all that this machine can run.",
    rounds="How many turns each contender takes. Default: the benchmark's own.",
    python=PYTHON,
)
def bench(only: str | None = None, rounds: str | None = None, python: str | None = None) -> object:
    """Measure the tracer, the analysis and `compare` on this machine, beside their peers.

    Example: invoke bench --only flan-t5
    """
    from benchmarks.suite import bench

    return bench(only, rounds, python)


@task(_printer("playbooks.init", "print_project"), folder="Where to put it. Default: here.")
def init(folder: str = ".") -> object:
    """Copy out a project of your own, where plain `pulumi up` and `invoke` work.

    Example: invoke init --folder lab
    """
    from playbooks.init import init

    return init(folder)


@task()
def env() -> None:
    """Print the line that puts pulumi and invoke on the PATH. Installs Pulumi if it is missing.

    Example: eval "$(./run env)"
    """
    from playbooks.shell import exports

    print(exports())


@task(
    only="Run just the tests that match this pytest -k expression.",
    quick="Run only the tests that need no other program. It installs none, and takes a minute.",
    live="A Google Cloud project: instead, rent a T4 there for under $1, profile, and destroy it.",
)
def test(only: str | None = None, quick: bool = False, live: str | None = None) -> None:
    """In a clone: fetch the programs that the tests need, and run every check.

    Example: ./run test --only stacks
    """
    from playbooks.checks import run_checks, run_live, run_quick

    if live:
        run_live(live)
    elif quick:
        run_quick(only)
    else:
        run_checks(only)


@task()
def lock() -> None:
    """In a clone: regenerate the lock files, after a change of dependencies.

    Example: ./run lock
    """
    from playbooks.lock import lock

    lock()
