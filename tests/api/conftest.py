import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from gpulab.project import project_root
from tests.programs import location
from tests.support.forking import workload_python


@pytest.fixture(scope="session")
def python_with_torch(tmp_path_factory):
    """An environment as a notebook's is: with gpulab, pandas and ipykernel, and PyTorch too."""
    folder = tmp_path_factory.mktemp("kernel")
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
    bases = (sys.prefix, Path(workload_python()).parents[1], folder)
    *others, own = (sysconfig.get_path("purelib", vars={"base": base}) for base in bases)
    Path(own, "others.pth").write_text(
        "\n".join(map(str, [project_root(), *others, location("notebook")]))
    )
    return folder / "bin/python"
