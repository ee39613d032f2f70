"""What to do about a step that waits for its input. That depends on what its loader does."""

from collections.abc import Iterable
from typing import NamedTuple

from gpulab.analysis.causes import Charge
from gpulab.analysis.findings.case import Case
from gpulab.analysis.findings.remedies import Costs, Remedy, cpu_load, larger_machine, passes, share
from gpulab.units import format_share

SATURATED, CROWDED = 0.85, 0.25
STARTS_WORKERS = r"MultiProcessing.*__init__|_shutdown_workers"
SHUFFLES = r"utils/data/(sampler|distributed)\.py \S*Sampler\.__iter__"
IN_A_LOADER = r"utils/data/dataloader\.py|enumerate\(DataLoader\)"

ADD_WORKERS = "Prepare batches ahead, in other processes: `{}`."
IN_PYTORCH = "DataLoader(num_workers=N, pin_memory=True)"
IN_THE_TRAINER = "TrainingArguments(dataloader_num_workers=N)"
LESS_WORK = "Make that line cheaper, or do its work once, beforehand."
# Workers can change what a program trains on, with no error, so advice for them says how.
SPLIT_IT = (
    "splits its samples among the workers (`get_worker_info()`), or each worker will repeat them."
)
OWN_COPY = (
    "Each worker has its own copy of the dataset, so seed any random generator in it for each "
    "worker, and fill any cache beforehand."
)
STALE_COPY = "Kept workers do not see changes that the program makes to the dataset between epochs."


class Load(NamedTuple):
    is_full: bool
    is_mostly_idle: bool
    evidence: str


def remedy(case: Case, costs: Costs) -> Remedy:
    if restarting := _for_restarts(case, costs):
        return restarting
    load = _load(case)
    if share(costs, _is_in_a_worker) > 0.5:
        return _for_work_in_workers(case, costs, load)
    if share(costs, lambda charge: charge.detail != "inferred" and bool(charge.stack)) > 0.5:
        return _for_work_in_the_step(case, costs, load)
    return _for_unseen_work(case, costs, load)


def is_confined(case: Case, costs: Costs) -> bool:
    """Say whether a loader's workers mostly wait for a core, while most cores are idle."""
    in_workers = {charge: ns for charge, ns in costs.items() if _is_in_a_worker(charge)}
    return share(in_workers, _waits_for_a_core) > 0.5 and _load(case).is_mostly_idle


def _for_restarts(case: Case, costs: Costs) -> Remedy | None:
    shuffling = [charge for charge in costs if passes(case, charge, SHUFFLES, frames=1)]
    if share(costs, set(shuffling).__contains__) > 0.5 and _in_most_steps(case, shuffling):
        return Remedy(
            "Make the loader's iterator once, and not with `next(iter(loader))` in the loop.",
            "The loader shuffles its dataset again in most steps.",
        )
    own = (charge for charge in costs if not _is_in_a_worker(charge))
    restarts = {charge.occasion for charge in own if passes(case, charge, STARTS_WORKERS)}
    if share(costs, lambda charge: charge.occasion in restarts) <= 0.5:
        return None
    if _in_most_steps(case, (charge for charge in costs if charge.occasion in restarts)):
        return Remedy(
            "If that line calls `next(iter(loader))`, make the iterator once, and otherwise "
            f"keep the workers with `persistent_workers=True`. {STALE_COPY}",
            "The loader starts its workers again in most steps.",
        )
    return Remedy(
        f"Keep the workers: `DataLoader(persistent_workers=True)`. {STALE_COPY}",
        "The loader starts its workers again for each epoch.",
    )


def _for_work_in_workers(case: Case, costs: Costs, load: Load) -> Remedy:
    no_room = f"{LESS_WORK} More workers need more cores: use {larger_machine(case)}."
    if (queued := share(costs, _waits_for_a_core)) > CROWDED:
        crowded = f"The workers wait for a core for {format_share(queued)} of their time."
        return Remedy(no_room, crowded)
    evidence = f"That is in the loader's workers. {load.evidence}"
    if load.is_full:
        return Remedy(no_room, evidence)
    advice = f"{LESS_WORK} Or add workers."
    if load.is_mostly_idle:
        advice = "Give the loader more workers (`num_workers`), or make that line cheaper."
    return Remedy(advice + _if_iterable(case, costs), evidence)


def _for_work_in_the_step(case: Case, costs: Costs, load: Load) -> Remedy:
    if _is_mostly_under(case, costs, "MultiProcessing"):
        advice = "Give the loader more workers, or less to do for each batch."
        advice += _if_iterable(case, costs)
        if load.is_full:
            advice = f"Give the loader less to do for each batch, or use {larger_machine(case)}."
        return Remedy(advice, load.evidence)
    if _is_mostly_under(case, costs, IN_A_LOADER):
        is_trainers = _is_mostly_under(case, costs, r"transformers/trainer\.py")
        add = ADD_WORKERS.format(IN_THE_TRAINER if is_trainers else IN_PYTORCH)
        advice = f"{add} Or make that line cheaper.{_if_iterable(case, costs)} {OWN_COPY}"
        return Remedy(advice, "The loader has no workers.")
    return Remedy(f"{LESS_WORK} Or prepare batches ahead, in another thread or process.")


def _for_unseen_work(case: Case, costs: Costs, load: Load) -> Remedy:
    advice = f"{ADD_WORKERS.format(IN_PYTORCH)} If it has workers, add more, or decode on the GPU."
    if load.is_full:
        advice = (
            "Give the loader workers (`num_workers=N`) if it has none, and otherwise move to "
            f"{larger_machine(case)}. PyTorch's own threads can keep every CPU busy for nothing."
        )
    return Remedy(advice + _if_iterable(case, costs), load.evidence)


def _if_iterable(case: Case, costs: Costs) -> str:
    """Return a sentence to append, unless the stacks show that samples are fetched by index."""
    if any(passes(case, charge, "_IterableDatasetFetcher") for charge in costs):
        return f" The dataset is an `IterableDataset`, so first check that it {SPLIT_IT}"
    if _is_mostly_under(case, costs, "_MapDatasetFetcher"):
        return ""
    return f" With an `IterableDataset`, first check that it {SPLIT_IT}"


def _load(case: Case) -> Load:
    busy, cpus = cpu_load(case)
    if not cpus:
        return Load(False, False, "")
    if busy >= SATURATED * cpus:
        whose = "lab" if case.session.manifest.lab else "host"
        full = f"Meanwhile the {whose}'s CPUs are full: {busy:.1f} of its {cpus:g} are busy."
        return Load(True, False, full)
    return Load(False, busy < cpus / 2, f"Meanwhile {busy:.1f} of {cpus:g} CPUs are busy.")


def _is_in_a_worker(charge: Charge) -> bool:
    return charge.detail.endswith("elsewhere")


def _waits_for_a_core(charge: Charge) -> bool:
    return charge.detail.startswith("core")


def _is_mostly_under(case: Case, costs: Costs, pattern: str) -> bool:
    return share(costs, lambda charge: passes(case, charge, pattern)) > 0.5


def _in_most_steps(case: Case, charges: Iterable[Charge]) -> bool:
    steps = len({charge.occasion for charge in charges})
    return steps > max(1, 0.8 * case.budget.steps_of_a_process)
