"""A program of a few lines, as `tune` runs it."""

from playbooks import flags
from playbooks.trials.versions import Versions
from tests.support.forking import workload_python


def versions_of(program, folder, steps):
    (project := folder / "project").mkdir()
    (project / "train.py").write_text(program)
    return versions_in(project, "python train.py", workload_python(), folder, steps)


def versions_in(project, command, python, folder, steps):
    workload = flags.workload(None, command, python)
    flags.add_steps(workload, str(steps))
    flags.add_project(workload, str(project), None, (), (), ())
    plan = flags.plan("local", None, None)
    plan.counts_calls = True
    return Versions(workload, plan, folder)
