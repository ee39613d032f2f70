"""invoke jupyter, against a throw-away machine."""

import json
import signal
import socket
import subprocess
import urllib.parse
from pathlib import Path

import pytest
import requests

from playbooks.jupyter import fetch_notebooks
from tests import host_programs
from tests.support.machine import until
from tests.support.machine_fixtures import NO_GPU
from tests.support.sessions import INVOKE, failure_of, invoke
from tests.support.stories import story

pytestmark = pytest.mark.linux


def refuses(address, port):
    try:
        socket.create_connection((address, port)).close()
    except ConnectionRefusedError:
        return True
    return False


@story
def visit(record, make_machine):
    """The user opens JupyterLab, saves a report, runs the notebook, and presses Ctrl-C."""
    machine = make_machine(files=NO_GPU)
    with subprocess.Popen(
        [*INVOKE, "jupyter", "--host", machine.target], stdout=subprocess.PIPE, text=True
    ) as jupyter:
        try:
            address = urllib.parse.urlsplit(jupyter.stdout.readline().strip())
            site, token = f"http://{address.netloc}", address.query
            record.token = token.removeprefix("token=")
            record.status_without_token = requests.get(f"{site}/api/contents").status_code
            record.page = requests.get(address.geturl()).text
            report = {"type": "file", "format": "text", "content": "a report"}
            record.saved = requests.put(f"{site}/api/contents/one.nsys-rep?{token}", json=report).ok

            (pid,) = machine.run("pgrep", "-f", "m jupyterlab").split()
            python, *record.flags = machine.read(f"/proc/{pid}/cmdline").split("\0")
            port = next(int(flag[7:]) for flag in record.flags if flag.startswith("--port="))
            record.refuses_another_address = refuses("127.0.0.2", port)

            variables = machine.read(f"/proc/{pid}/environ").strip("\0").split("\0")
            notebook = f"{host_programs.GPULAB_HOME}/notebooks/flan_t5.ipynb"
            execute = [python.removesuffix("python") + "jupyter-execute", "--inplace", notebook]
            machine.run("env", *variables, "OMP_NUM_THREADS=1", *execute)
        finally:
            jupyter.send_signal(signal.SIGINT)

    with machine.connect() as target:
        fetch_notebooks(target)  # nothing is new, so there is no second copy
    record.fetched = [*Path("notebooks").absolute().iterdir()]
    until(lambda: not machine.run("pgrep", "-f", "m jupyterlab", check=False))
    record.status = jupyter.returncode


def test_the_server_wants_a_token_that_its_command_line_does_not_show(visit):
    assert visit.status_without_token == 403
    assert visit.token not in " ".join(visit.flags)


def test_the_server_listens_on_one_loopback_address(visit):
    assert visit.refuses_another_address


def test_the_page_has_the_nsight_extension(visit):
    assert "jupyterlab-nvidia-nsight" in visit.page


def test_a_saved_report_comes_back_once(visit):
    (fetched,) = visit.fetched
    assert visit.saved
    assert (fetched / "one.nsys-rep").read_text() == "a report"


def test_the_notebook_runs_and_comes_back_with_its_output(visit):
    cells = json.loads((visit.fetched[0] / "flan_t5.ipynb").read_text())["cells"]
    assert "flan-t5-small on cpu: median" in json.dumps([cell.get("outputs") for cell in cells])


def test_ctrl_c_ends_the_server_and_is_no_failure(visit):
    assert visit.status == 0


def test_a_port_that_is_taken_is_refused_before_anything_is_installed():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        done = invoke("jupyter", "--host", "local", "--port", taken.getsockname()[1])

    assert "is not free" in failure_of(done)
