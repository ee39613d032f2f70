"""The built-in workloads, on the real torch and transformers."""

import gzip
import hashlib
import json
import os
import random
import re
import signal
import socket
import time

import pytest

from gpulab import open_session
from playbooks import flags
from playbooks.profile import profile
from playbooks.staging import builtin
from playbooks.trials.variants import OUT_OF_MEMORY, agreement
from tests.support.forking import WORKLOADS, Forker, workload_python
from tests.support.sessions import column
from tests.support.stories import story
from tests.support.web import serving

pytestmark = pytest.mark.linux  # elsewhere, a process that has loaded torch cannot fork

BRIEFLY = ["--warmup=1", "--steps=1"]
SMALL = {"vocab_size": 99, "num_hidden_layers": 1, "hidden_size": 16, "num_attention_heads": 2}
CONFIGS = {
    "encoder": {**SMALL, "model_type": "bert", "architectures": ["BertForMaskedLM"]},
    "causal": {**SMALL, "model_type": "llama", "architectures": ["LlamaForCausalLM"]},
    "seq2seq": {**SMALL, "model_type": "t5", "num_decoder_layers": 1, "decoder_start_token_id": 0},
    "vision": {"model_type": "vit"},
    "own-code": {"model_type": "novel", "auto_map": {"AutoConfig": "novel.Config"}},
}
DIGEST = """
import hashlib, json, os, torch
def digest(folder):
    saved = torch.load(f"{folder}/checkpoint.pt")
    weights = b"".join(tensor.numpy().tobytes() for tensor in saved["model"].values())
    return [saved["steps"], saved["samples"], hashlib.sha256(weights).hexdigest()]
print(json.dumps([digest(folder) for folder in os.environ["FOLDERS"].split(":")]))
"""


@pytest.fixture(scope="module")
def forker(tmp_path_factory, sandbox):
    forker = Forker(tmp_path_factory.mktemp("runs"))
    yield forker
    forker.close()


def model_folder(folder, kind):
    (folder / "config.json").write_text(json.dumps(CONFIGS[kind]))
    (folder / "novel.py").write_text(f"open({str(folder / 'ran')!r}, 'w')")
    return [f"--id={folder}", "--weights=random", *BRIEFLY]


def assert_has_the_catalogues_switches(model, result):
    assert {*result["details"]["switches"]} == {*builtin.entry_of(model).switches} - {"ranks"}


@pytest.mark.parametrize("model", ["small-cnn", "mnist", "transformer"])
def test_a_training_step_holds_its_wait_for_data(forker, model):
    result = forker.result(builtin.entry_of(model).script, "--batch=3", *BRIEFLY)

    inner = ["data", "forward", "backward", "optimizer"]
    assert [timed["name"] for timed in result["ranges"]] == [*inner, "warmup", *inner, "step"]
    data, step = result["ranges"][-5], result["ranges"][-1]
    assert step["start_ns"] <= data["start_ns"]
    assert result["details"]["items_per_step"] == 3 * result["details"].get("length", 1)
    assert result["peak_memory_bytes"] > 10e6
    assert_has_the_catalogues_switches(model, result)


def test_switches_change_how_the_transformer_computes_and_not_what(forker):
    def outputs(*switches):
        return forker.result("transformer.py", "--steps=6", *switches)["outputs"]

    plain = outputs()
    fused = outputs("--attention=sdpa", "--checkpointing=on", "--workers=1")
    mixed = outputs("--dtype=bf16")

    assert plain["values"][-1] < plain["values"][0]
    assert agreement(plain, fused) == "same"
    assert agreement(plain, mixed) in ("same", "close")
    assert mixed["values"] != plain["values"] != outputs("--seed=1")["values"]


def test_a_duration_replaces_the_count_of_steps(forker):
    result = forker.result("transformer.py", "--steps=0", "--duration=0.2", "--warmup=0")

    assert {timed["name"] for timed in result["ranges"]} & {"step", "warmup"} == {"step"}


@pytest.mark.parametrize(("kind", "tokens_out"), [("encoder", 0), ("causal", 3), ("seq2seq", 3)])
def test_a_text_model_generates_if_it_can(forker, tmp_path, kind, tokens_out):
    switches = ["--batch=2", "--length=5", "--generate=3", "--attention=eager"]

    result = forker.result("text_model.py", *model_folder(tmp_path, kind), *switches)

    assert len(result["outputs"]["tokens"]) == result["details"]["tokens_out"] == tokens_out
    assert result["details"]["items_per_step"] == 2 * (tokens_out or 5)
    assert result["details"]["switches"]["attention"] == "eager"
    assert result["details"]["dtype"] == "fp32"  # which suits every GPU, and does not overflow
    assert_has_the_catalogues_switches("any/id", result)


@pytest.mark.parametrize(
    ("kind", "length", "naming"),
    [("vision", 1, "not a text model"), ("own-code", 1, "never run"), ("encoder", 513, "most 512")],
)
def test_a_model_that_cannot_be_run_says_why(forker, tmp_path, kind, length, naming):
    flags = [*model_folder(tmp_path, kind), f"--length={length}"]

    assert naming in forker.output("text_model.py", *flags, status=1)
    assert not (tmp_path / "ran").exists()


def test_outputs_that_are_not_finite_fail_the_run(forker, tmp_path):
    flags = model_folder(tmp_path, "encoder")
    (tmp_path / "config.json").write_text(json.dumps(CONFIGS["encoder"] | {"layer_norm_eps": -9.0}))

    assert "outputs are not finite" in forker.output("text_model.py", *flags, status=1)


def test_a_sweep_knows_how_torch_runs_out_of_memory(forker):
    status, output = forker.wait(forker.start("transformer.py", f"--length={10**15}"))

    assert status == 1 and OUT_OF_MEMORY.search(output)


def test_an_edit_of_a_workload_shows_in_its_details(forker, tmp_path):
    edited = tmp_path / "transformer.py"
    edited.write_text(f"{(WORKLOADS / edited.name).read_text()}# edited")

    old, new = (forker.result(script, *BRIEFLY)["details"] for script in (edited.name, edited))

    assert [name for name in old if old[name] != new[name]] == ["scripts_hash"]


def test_the_loop_that_graphs_capture_generates_what_transformers_does(forker):
    theirs, ours, unforced = forker.evaluate("""
import flan_t5, inference, json
inference.PROMPT = "Is the sky blue? Answer yes or no."
model, tokens = flan_t5.load("small", "pretrained", "cpu", length=11)
print(json.dumps([
    inference.generate(model, tokens, 12)[0, 1:].tolist(),
    inference.greedy(model, tokens, 12)[0][0].tolist(),
    model.generate(tokens, max_new_tokens=12)[0, 1:].tolist(),
]))
""")

    assert ours == theirs
    assert len(unforced) < len(ours)  # so the end of the sequence was passed over


def test_mnist_is_downloaded_once_and_checked(forker, tmp_path):
    packed, asked = gzip.compress(b"head" + bytes([7, 2, 1])), []

    def answer(path, headers):
        asked.append(path)
        return 200, {}, packed

    program = f"""
import mnist
mnist.fetch("labels.gz", "{hashlib.md5(packed).hexdigest()}", 4)
print(mnist.fetch("labels.gz", "{hashlib.md5(packed).hexdigest()}", 4).tolist())
"""
    with serving(answer) as url:
        variables = {"MNIST_MIRROR": url, "TORCH_HOME": tmp_path}
        assert forker.evaluate(program, **variables) == [7, 2, 1]
        assert asked == ["/labels.gz"]
        assert "wrong checksum" in forker.output("mnist.py", "--data=real", status=1, **variables)


def start_training(forker, folder, ranks, *flags):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    world = {"WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks, "GLOO_SOCKET_IFNAME": "lo"}
    world |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
    world |= {"GPULAB_SAMPLES": f"{folder}.samples"}
    flags = ["--data=synthetic", "--batch=4", "--warmup=3", *flags]
    disks = [folder, f"{folder}-on-another-node"][:ranks]
    return [
        forker.start("mnist.py", *flags, f"--save-to={disk}", RANK=rank, LOCAL_RANK=rank, **world)
        for rank, disk in enumerate(disks)
    ]


ENDINGS = {
    "killed": (signal.SIGKILL, 1, ["--save-every=0"]),  # so it is likely to be killed while saving
    "terminated with a loader": (signal.SIGTERM, 1, ["--workers=1"]),
    "one of two ranks terminated": (signal.SIGTERM, 2, []),
}


@story(params=ENDINGS)
def resuming(record, request, forker, tmp_path):
    """A run is ended at a random step and resumed. Another takes as many steps without a break."""
    ending, ranks, flags = ENDINGS[request.param]
    broken, whole = tmp_path / "broken", tmp_path / "whole"
    record.ending, record.ranks, record.folder = ending, ranks, broken
    pids = start_training(forker, broken, ranks, "--duration=300", *flags)
    while not any(broken.glob("*.pt" if ending == signal.SIGKILL else "*.json")):
        assert "Traceback" not in "".join(forker.logs[pid].read_text() for pid in pids)
        time.sleep(0.01)
    time.sleep(random.Random(ranks + ending).uniform(0, 0.1))
    os.killpg(pids[-1], ending)
    record.statuses = [forker.wait(pid)[0] for pid in pids]
    ((record.steps, _, record.early_weights),) = forker.evaluate(DIGEST, FOLDERS=broken)

    def finish(folder):
        pids = start_training(forker, folder, ranks, f"--steps={record.steps + 2}")
        statuses, logs = zip(*map(forker.wait, pids), strict=True)
        assert statuses == (0,) * ranks, logs
        return logs[0]

    record.logs = [finish(broken), finish(whole)]
    record.resumed, record.unbroken = forker.evaluate(DIGEST, FOLDERS=f"{broken}:{whole}")


def test_every_rank_ends_with_the_signals_status(resuming):
    ending = resuming.ending
    expected = -ending if ending == signal.SIGKILL else 128 + ending
    assert resuming.statuses == [expected] * resuming.ranks


def test_only_a_resumed_run_says_where_it_goes_on(resuming):
    said = [re.findall(r"resuming after (\d+) steps", log) for log in resuming.logs]
    assert said == [[str(resuming.steps)], []]


def test_a_run_ended_at_a_random_step_resumes_to_the_same_weights(resuming):
    steps = resuming.steps + 5
    assert resuming.resumed == resuming.unbroken
    assert resuming.resumed[:2] == [steps, steps * 4 * resuming.ranks]
    assert resuming.resumed[2] != resuming.early_weights


def test_progress_counts_all_samples_and_the_metric_those_since_resuming(resuming):
    progress = json.loads((resuming.folder / "progress.json").read_text())
    assert progress["samples"] == resuming.resumed[1]
    assert int(resuming.folder.with_suffix(".samples").read_text()) == 5 * 4 * resuming.ranks


def test_a_checkpoint_that_does_not_suit_is_refused_and_kept(forker, tmp_path):
    flags, checkpoint = [f"--save-to={tmp_path}", *BRIEFLY], tmp_path / "checkpoint.pt"
    forker.output("transformer.py", *flags)
    saved = checkpoint.read_bytes()

    assert "is of a run with" in forker.output("transformer.py", *flags, "--seed=1", status=1)
    assert checkpoint.read_bytes() == saved
    checkpoint.write_bytes(saved[:999])
    assert "is damaged" in forker.output("transformer.py", *flags, status=1)


def test_two_ranks_under_torchrun_make_one_session(tmp_path):
    workload = flags.workload("mnist", None, workload_python(), settings=["ranks=2", "batch=5"])
    flags.add_steps(workload, "2")

    summary = profile(workload, flags.plan("local", None, "torch"), str(tmp_path / "out"))

    session = open_session(tmp_path / "out")
    assert column(session, "SELECT rank FROM processes ORDER BY rank") == [0, 1]
    steps = "SELECT count(*) FROM ranges WHERE name = 'step' GROUP BY process"
    assert column(session, steps) == [2, 2]
    details = session.manifest.workload.details
    assert (details["backend"], details["items_per_step"]) == ("gloo", 10)
    outputs = json.loads((tmp_path / "out/torch/result.json").read_text())["outputs"]
    assert outputs["inputs"]["ranks"] == 2  # its losses are not those of one rank with batch=10
    assert summary["workload"] == "mnist (synthetic data)"
    assert "<title>mnist (synthetic data)" in (tmp_path / "out/report.html").read_text()
