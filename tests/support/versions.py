"""A program of a few lines, as `tune` runs it."""

from playbooks import flags
from playbooks.trials.versions import Versions
from tests.support.forking import workload_python


def versions_of(program, folder, steps):
    (project := folder / "project").mkdir()
    (project / "train.py").write_text(program)
    workload = flags.workload(None, "python train.py", workload_python())
    flags.add_steps(workload, str(steps))
    flags.add_project(workload, str(project), None, (), (), ())
    plan = flags.plan("local", None, None)
    plan.counts_calls = True
    return Versions(workload, plan, folder)
