"""profile --ready --load."""

from pathlib import Path

import pytest

from gpulab import GpulabError, open_session
from playbooks import flags
from playbooks.profile import profile
from tests.support import nsight
from tests.support.processes import is_running
from tests.support.sessions import column
from tests.support.sshd import free_port
from tests.support.stories import story

# It is slow to come up, works before and after its load, and has a worker that detaches itself.
SERVER = """
import http.server, os, subprocess, sys, cuda
if "GPULAB_TRACE_DIR" in os.environ:
    cuda.init()
cuda.launch("loading")
subprocess.run("setsid sleep 600 & echo $! >> workers", shell=True)

class Handler(http.server.BaseHTTPRequestHandler):
    asked = 0
    def do_GET(self):
        Handler.asked += 1
        if self.path == "/predict":
            cuda.push("request"); cuda.graph("decode", 3); cuda.sync(); cuda.pop()
        self.send_response(200 if Handler.asked > 2 else 503)
        self.end_headers()

http.server.HTTPServer(("127.0.0.1", int(sys.argv[1])), Handler).serve_forever()
"""
LOAD = """
import os, sys, urllib.request
assert "CUDA_INJECTION64_PATH" not in os.environ
for _ in range(10):
    urllib.request.urlopen(sys.argv[1]).read()
print('{"throughput": 125.5, "p50_ms": 7.5, "p99_ms": 12}')
print("  Non-2xx or 3xx responses: 2")
"""


@pytest.fixture
def serve(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PORT", str(port := free_port()))
    Path("workers").touch()

    def run(command="python3 -m http.server -b 127.0.0.1 $PORT", load="true", **plan):
        workload = flags.workload(None, command)
        flags.add_server(workload, f"http://127.0.0.1:{port}/", load)
        workload.shared = ["workers"]
        plan = flags.plan("local", None, **{"passes": "baseline"} | plan)
        return profile(workload, plan, "out")

    return run


@story
def served(record, serve, plain_build, tmp_path, monkeypatch):
    """A server under ten requests, with the default passes."""
    for name, value in nsight.variables(plain_build, tmp_path / "calls").items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("STANDIN_KERNELS", "decode")
    Path("serve.py").write_text(SERVER)
    Path("load.py").write_text(LOAD)
    load = "python3 load.py http://127.0.0.1:$PORT/predict"

    record.summary = serve("python3 serve.py $PORT", load, passes=None, nsys_args="--trace=nvtx")
    record.folder = tmp_path / "out"
    record.workers_run = [is_running(pid) for pid in Path("workers").read_text().split()]


@pytest.mark.linux
class TestAServer:
    def test_it_is_captured_only_under_load(self, served):
        kernels = [(kernel["name"], kernel["count"]) for kernel in served.summary["top_kernels"]]
        ranges = column(open_session(served.folder), "SELECT name FROM nsys.ranges")
        assert kernels == [("decode", 30)]
        assert ranges == ["request"] * 10

    def test_it_is_timed_by_what_its_load_prints(self, served):
        summary = served.summary
        assert (summary["steps"]["basis"], summary["warnings"]) == ("load", [])
        assert (summary["load"]["per_second"], summary["load"]["p99_ns"]) == (125.5, 12_000_000)

    def test_refused_requests_are_a_problem_of_the_pass(self, served):
        assert "Non-2xx or 3xx responses: 2" in served.summary["passes"]["baseline"]["problem"]

    def test_ncu_is_left_out(self, served):
        assert served.summary["passes"]["ncu"]["state"] == "left out"

    def test_every_worker_is_stopped(self, served):
        assert len(served.workers_run) == 3
        assert not any(served.workers_run)


@pytest.mark.linux
@pytest.mark.parametrize(
    ("options", "naming"),
    [
        ({"load": "echo refused; exit 3"}, r"(?s)--load failed with exit code 3.*refused"),
        ({"command": "echo no such model; exit 2"}, r"(?s)exit code 2.*no such model"),
        ({"command": "true"}, "The server ended before its load did"),
        ({"command": "sleep 600", "timeout": "1s"}, r"(?s)time limit.*waiting for http"),
    ],
    ids=["the load fails", "the server fails", "it detaches", "it never answers"],
)
def test_a_failure_says_which_part_failed(serve, options, naming):
    with pytest.raises(GpulabError, match=naming):
        serve(**options)
