"""`inject` finds pod templates by their shape, in objects of any kind."""

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from gpulab.errors import GpulabError
from gpulab.kube import delivery
from gpulab.kube.injection import inject
from gpulab.kube.removal import undo
from tests.kube.test_injection import CHOICES, GPU, check, load, run, variables
from tests.support.manifests import pod_specs
from tests.support.payloads import choices_of

WITH_GPU = f"{{containers: [{{name: a, image: i, {GPU}}}]}}"
WITHOUT = "{containers: [{name: head, image: i}]}"


def custom(spec, kind="Thing", api="example.com/v1"):
    return f"apiVersion: {api}\nkind: {kind}\nmetadata: {{name: x}}\nspec: {spec}\n"


def traced(text):
    """Say for each pod template whether it has both the volumes and the variables."""
    return [
        any(each["name"] == delivery.TRACER_VOLUME for each in spec.get("volumes", []))
        and any("CUDA_INJECTION64_PATH" in variables(each) for each in spec["containers"])
        for spec in pod_specs(load(text))
    ]


def template(spec):
    return f"{{template: {{spec: {spec}}}}}"


GPUS, NONE = template(WITH_GPU), template(WITHOUT)
SHAPES = {
    "PyTorchJob": (f"{{pytorchReplicaSpecs: {{Master: {GPUS}, Worker: {GPUS}}}}}", [True, True]),
    "MPIJob": (f"{{mpiReplicaSpecs: {{Launcher: {NONE}, Worker: {GPUS}}}}}", [False, True]),
    "RayJob": (
        f"{{rayClusterSpec: {{headGroupSpec: {NONE}, workerGroupSpecs: [{GPUS}, {NONE}]}}}}",
        [False, True, False],
    ),
    "JobSet": (f"{{replicatedJobs: [{template(GPUS)}]}}", [True]),
    "InferenceService": (f"{{predictor: {WITH_GPU.replace('name: a, ', '')}}}", [True]),
    "LLMInferenceService": (f"{{template: {WITH_GPU.replace('image: i, ', '')}}}", [True]),
    "SharedTemplate": (f"{{master: &t {GPUS}, worker: *t, more: {{<<: *t}}}}", [True] * 3),
    "SharedWithTheHead": (
        f"{{worker: {{containers: [&c {{name: a, image: i, env: [{{name: A}}], {GPU}}}]}},"
        " head: {containers: [{<<: *c, resources: {}}]}}",
        [True, False],
    ),
}


@pytest.mark.parametrize("kind", SHAPES)
def test_each_template_with_a_gpu_is_traced_and_comes_back_exactly(kind, monkeypatch):
    text, expected = custom(SHAPES[kind][0], kind), SHAPES[kind][1]
    injected = run(text, monkeypatch)

    assert traced(injected) == expected
    pairs = zip(pod_specs(load(text)), pod_specs(load(injected)), expected, strict=True)
    assert all(before == after for before, after, is_traced in pairs if not is_traced)
    assert [each["kind"] for each in load(injected)] == ["ConfigMap", "ConfigMap", kind]
    assert run(injected, monkeypatch) == injected
    assert run(injected, monkeypatch, claim="c") == run(text, monkeypatch, claim="c")
    assert undo(injected) == text


def test_a_real_leader_and_its_workers_are_both_traced(shared_data):
    text = (shared_data / "manifests/lws-vllm.yaml").read_text()

    assert traced(check(text)) == [True, True]


def test_a_template_inside_another_is_traced_too():
    spec = {**load(WITH_GPU)[0], "workerSpec": load(WITH_GPU)[0]}
    text = yaml.safe_dump(load(custom("{}"))[0] | {"spec": spec})
    injected = inject(text, CHOICES).text

    outer = load(injected)[-1]["spec"]
    assert traced(yaml.safe_dump([outer, outer["workerSpec"]])) == [True, True]
    assert undo(injected) == text


@st.composite
def nests(draw):
    (pod,) = load(WITH_GPU)
    keys = st.sampled_from(["spec", "template", "items", "containers", "status", "a.b"])
    nest = st.recursive(
        st.just(pod) | st.none() | st.just(WITH_GPU),
        lambda s: st.lists(s, max_size=2) | st.dictionaries(keys, s, max_size=2),
        max_leaves=4,
    )
    spec = {"first": pod, "more": draw(nest)}  # PyYAML writes the repeats as aliases
    document = {"apiVersion": "a.io/v1", "kind": "A", "metadata": {"name": "a"}, "spec": spec}
    return yaml.safe_dump(document, default_flow_style=draw(st.sampled_from([False, None])))


@settings(max_examples=30)
@given(nests())
def test_a_template_is_found_at_any_depth(text):
    injected = inject(text, CHOICES).text

    count = str(load(text)).count("'name': 'a', 'resources'")
    assert str(load(injected)).count("CUDA_INJECTION64_PATH") == count
    assert undo(injected) == text


NO_TEMPLATES = {
    "a schema": custom(
        "{versions: [{schema: {openAPIV3Schema: "
        f"{{default: {WITH_GPU}, properties: {{containers: {{type: array}}}}}}}}}}]}}"
    ),
    "text": f"apiVersion: v1\nkind: ConfigMap\ndata:\n  pod.yaml: |\n    {WITH_GPU}\n",
    "a status": custom("{}") + f"status: {GPUS}\n",
    "a policy": custom(f"{{pattern: {{containers: [{{name: '*', {GPU}}}]}}}}"),
    "a patch": custom("{patches: [{containers: [{name: a, env: []}]}]}"),
    "other containers": custom("{storage: {containers: [a, {name: a}]}}"),
}


@pytest.mark.parametrize("case", NO_TEMPLATES)
@pytest.mark.parametrize("flags", [{}, {"containers": ["a"]}])
def test_what_only_looks_like_a_template_is_left_and_no_flag_is_advised(case, flags, monkeypatch):
    assert inject(NO_TEMPLATES[case], CHOICES).text == NO_TEMPLATES[case]
    with pytest.raises(GpulabError, match="Nothing here has a pod template") as raised:
        run(NO_TEMPLATES[case], monkeypatch, **flags)
    assert "--container" not in str(raised.value)


def test_a_template_with_no_gpu_is_traced_by_the_name_that_the_refusal_gives(monkeypatch):
    text = custom(template(f"{{replicatedJobs: [{template(NONE)}]}}"), "TrainingRuntime")
    with pytest.raises(GpulabError, match=r"--container NAME\. Choose from: head"):
        run(text, monkeypatch)

    assert traced(run(text, monkeypatch, containers=["head"])) == [True]


def test_a_gpu_outside_any_template_is_pointed_out():
    text = custom("{trainer: {resourcesPerNode: {limits: {nvidia.com/gpu: 1}}}}", "TrainJob")

    assert inject(text, CHOICES).cautions == [
        "TrainJob x asks for a GPU, but in spec.trainer, which is no pod template."
    ]


def test_a_container_outside_a_list_is_traced_by_the_flag_that_is_advised(monkeypatch, capsys):
    text = custom(f"\n  predictor:\n    model:\n      {GPU}", "InferenceService")
    with pytest.raises(GpulabError):
        run(text, monkeypatch)
    assert "add --container model" in " ".join(capsys.readouterr().err.split())

    injected = run(text, monkeypatch, containers=["model"])

    predictor = load(injected)[-1]["spec"]["predictor"]
    assert predictor.keys() == {"model", "volumes"}
    assert delivery.INJECTION.items() < variables(predictor["model"]).items()
    assert run(injected, monkeypatch) == injected
    assert "Warning" not in capsys.readouterr().err
    assert undo(injected) == text


def test_all_pods_of_a_custom_job_keep_their_traces_as_one_run():
    text = custom(SHAPES["PyTorchJob"][0], "PyTorchJob", "kubeflow.org/v1")
    outcome = inject(text, choices_of(claim="c"))

    assert outcome.text.count("training.kubeflow.org/job-name") == 2
    assert set(outcome.captures) == {("pvc/c",)}
    assert set(inject(text, CHOICES).captures) == {("pytorchjob.kubeflow.org/x",)}
