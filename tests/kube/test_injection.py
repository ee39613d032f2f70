"""`invoke inject` on manifests as people write them. PyYAML, which reads YAML 1.1, is the judge."""

import io
import json
import os
import re
import sys
from contextlib import redirect_stdout
from dataclasses import replace

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from gpulab.errors import GpulabError
from gpulab.kube import delivery
from gpulab.kube.delivery import Tracer
from gpulab.kube.injection import inject
from gpulab.kube.removal import UNDO, undo
from gpulab.project import project_root
from playbooks import inject as playbook
from playbooks.targets import portable
from playbooks.targets.pod_flags import NAME
from tests import programs
from tests.support.manifests import WORKLOADS, pod_specs, workload
from tests.support.payloads import TINY, choices_of
from tests.support.sessions import FIXTURES, invoke

CHOICES = choices_of()
SERVER = project_root() / "k8s/examples/server.yaml"
HEAD = "apiVersion: v1\nkind: Pod\nmetadata: {name: p}\nspec:\n"
GPU = "resources: {limits: {nvidia.com/gpu: 1}}"
ONE = f"{HEAD}  containers:\n  - name: a\n    {GPU}\n"

SPELLINGS = {
    "comments": f"# top\n---\n{ONE}    env: # why\n    # first\n    - name: A  # a\n\n# end\n---\n",
    "no last newline": f"{ONE}    args:\n    - |\n      python train.py",
    "kept newlines": f"{ONE}    args:\n    - |+\n      x\n\n\n  # done\n",
    "windows": f"{ONE}    env:\n    - name: A\n---\n{ONE}".replace("\n", "\r\n"),
    "missing lists": f"{ONE}    env:\n    # - name: A\n\n    volumeMounts: # none\n  volumes:\n",
    "null lists": f"{ONE}    env: null\n    volumeMounts: ~\n  volumes: [ ]\n"
    "  initContainers: []\n",
    "flow": f"{HEAD}  containers: [{{name: a, env: [{{name: A}},], {GPU}, volumeMounts: }}]\n",
    "dash alone": f"{HEAD}  containers:\n    -\n      # c\n      name: a\n      {GPU}\n"
    "      env:\n          -   # a\n              name: A\n",
    "list first": f"{HEAD}  containers:\n  - env:\n    - name: A\n    name: a\n    {GPU}\n",
    "shared list": f"{ONE}    env: &env\n    - {{name: A, value: 'é 😀, on'}}\n"
    "  - name: cpu\n    env: *env # same\n",
    "list from another": f"{HEAD}  containers:\n  - name: cpu\n    env: &env [{{name: A}}]\n"
    f"  - name: a\n    env: *env\n    {GPU}\n",
    "merges": f"{HEAD}  containers:\n  - &a\n    name: a\n    tty: yes\n    {GPU}\n"
    "    securityContext: {runAsUser: 01750}\n    workingDir: !!str 12\n"
    "    args:\n    - >\n      a\n      b\n    - a, b\n    - 'no'\n    - -x\n"
    "  - <<: *a\n    name: b\n  - <<: [*a]\n    name: cpu\n    resources: {}\n",
    "shared template": "apiVersion: batch.volcano.sh/v1alpha1\nkind: Job\nmetadata: {name: j}\n"
    "spec:\n  tasks:\n  - template: &t\n      spec:\n        containers:\n        - name: a\n"
    f"          env: &e []\n          {GPU}\n        - {{name: cpu, env: *e}}\n  - template: *t\n",
    "own variables": f"{ONE}    env:\n    - {{name: GPULAB_EVERY, value: 1m}}\n",
    "typed list": "apiVersion: v1\nkind: PodList\nitems:\n- metadata: {name: p}\n"
    f"  spec: {{containers: [{{name: a, {GPU}}}]}}\n",
}


def load(text):
    """With no two places sharing a value, and the last newline that kubectl adds."""
    return json.loads(json.dumps(list(yaml.safe_load_all(text.removesuffix("\n") + "\n"))))


def variables(container):
    return {each["name"]: each.get("value") for each in container.get("env") or []}


def check(text, choices=CHOICES, load=load):
    """Containers named cpu and the rest stay as they were, and all the others are traced."""
    injected = inject(text, choices).text
    assert inject(injected, choices).text == injected
    assert undo(injected) == text

    expected, found = load(text), load(injected)
    config_maps = [each for each in found if "binaryData" in (each or {})]
    found = [each for each in found if each not in config_maps]
    for before, after in zip(pod_specs(expected), pod_specs(found), strict=True):
        traced = [each for each in before["containers"] if each["name"] != "cpu"]
        for container in after["containers"]:
            if UNDO in variables(container):
                container["env"].pop()
        names = [each["configMap"]["name"] for each in after["volumes"][-3]["projected"]["sources"]]
        own_maps = {each["metadata"]["name"]: each for each in config_maps}
        tracer = Tracer([own_maps[name] for name in names])
        additions = [(before, tracer.for_pod())]
        additions += [(c, tracer.for_container(c["name"], choices.settings)) for c in traced]
        for owner, lists in additions:
            for key, items in lists.items():
                own = owner.get(key) or []
                names = [each["name"] for each in own]
                owner[key] = own + [each for each in items if each["name"] not in names]
    assert found == expected
    return injected


def run(text, monkeypatch, builds=None, **flags):
    """Run the playbook with a tiny tracer, and note in `builds` which ones it asks for."""
    builds = [] if builds is None else builds
    monkeypatch.setattr(portable, "payload", lambda *wanted: builds.append(wanted) or TINY)
    content = text if isinstance(text, bytes) else text.encode()
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(content)))
    with redirect_stdout(io.TextIOWrapper(io.BytesIO())) as output:
        playbook.inject("-", **flags)
    return output.buffer.getvalue().decode()


@pytest.mark.linux
def test_the_command_only_adds_lines_and_reads_a_pipe(payload):
    original = SERVER.read_text()
    architecture = "arm64" if programs.MACHINE == "aarch64" else "amd64"
    env = os.environ | {"CXX": programs.old_glibc_compiler()}
    injected = invoke("inject", "-", "--arch", architecture, input=original, env=env)

    remaining = iter(injected.stdout.splitlines())
    assert all(line in remaining for line in original.splitlines())
    assert injected.stdout == check(original, choices_of(payload))
    assert "deployment/server: added the tracer to server" in injected.stderr
    assert "invoke capture deployment/server" in injected.stderr


@pytest.mark.parametrize("name", SPELLINGS)
def test_every_spelling_means_the_same_with_the_tracer_and_comes_back_exactly(name):
    injected = check(SPELLINGS[name])

    assert re.findall("#.*", injected) == re.findall("#.*", SPELLINGS[name])
    assert ("\r" in injected) == ("\n" not in injected.replace("\r\n", ""))


@pytest.mark.parametrize("indent", [None, 4, "\t"])
def test_json_stays_json_and_gets_its_config_map_first(indent):
    def load_stream(text):
        found, end = json.JSONDecoder().raw_decode(text)
        return [found, *(load_stream(text[end:].strip()) if text[end:].strip() else [])]

    items = [workload("Job"), workload("Deployment", namespace="ml")]
    text = json.dumps({"apiVersion": "v1", "kind": "List", "items": items}, indent=indent)
    *config_maps, _ = load_stream(check(text, load=load_stream))

    about = [each["metadata"] for each in config_maps]
    places = [(each["name"].rsplit("-", 2)[0], each.get("namespace")) for each in about]
    assert places == [("gpulab-job-app", None)] * 2 + [("gpulab-deployment-app", "ml")] * 2


WORDS = st.text("ab:#-'\"{}[],&*|> \n\té😀01", max_size=8) | st.sampled_from(["on", "~", "1_0"])
LISTS = st.none() | st.lists(st.fixed_dictionaries({"name": WORDS, "value": WORDS}), max_size=2)


@st.composite
def manifests(draw):
    shared = draw(LISTS)  # PyYAML writes it with an anchor

    def lists(*keys):
        return draw(st.dictionaries(st.sampled_from(keys), LISTS | st.just(shared)))

    def container(name, resource):
        limits = {"resources": {"limits": {resource: 1}}}
        return {"name": name, **limits, **lists("env", "volumeMounts", "args")}

    gpus = st.sampled_from(["nvidia.com/gpu", "nvidia.com/mig-1g.5gb", "nvidia.com/gpu.shared"])
    containers = [container("a", draw(gpus)), container("cpu", "nvidia.com/hostdev")]
    spec = {"containers": draw(st.permutations(containers)), **lists("volumes", "initContainers")}
    kinds = draw(st.lists(st.sampled_from(list(WORKLOADS)), min_size=1, max_size=2))
    documents = [workload(kind, spec) for kind in kinds]
    if draw(st.booleans()):
        documents = [{"apiVersion": "v1", "kind": "List", "items": documents}]
    return yaml.safe_dump_all(
        [{"apiVersion": "v1", "kind": "Service"}, *documents],
        indent=draw(st.sampled_from([2, 4])),
        width=draw(st.sampled_from([20, 200])),
        default_flow_style=draw(st.sampled_from([False, None, True])),
        sort_keys=draw(st.booleans()),
        line_break=draw(st.sampled_from(["\n", "\r\n"])),
        allow_unicode=True,
    ).replace("--- ", "---\n")


@settings(max_examples=25)
@given(manifests())
def test_any_manifest_gains_the_tracer_and_nothing_else(text):
    check(text)


@settings(max_examples=100)
@given(st.sampled_from(list(SPELLINGS.values())), st.integers(0, 400), st.integers(0, 9), WORDS)
def test_a_damaged_manifest_is_refused_clearly_or_comes_back_exactly(text, at, cut, junk):
    damaged = text[: at % len(text)] + junk + text[at % len(text) + cut :]
    try:
        injected = inject(damaged, CHOICES).text
    except GpulabError as error:
        assert error.cause.startswith("Line ")
    else:
        assert undo(injected) == damaged


def test_undo_keeps_later_edits_and_works_on_what_the_cluster_returns():
    original = SPELLINGS["own variables"]
    *_, pod = load(inject(original, CHOICES).text)
    (expected,) = load(original)
    for each in (pod, expected):
        each["spec"]["containers"][0]["env"].append({"name": "LATER"})
        each["spec"]["containers"][0]["args"] = ["x"]

    assert load(undo(yaml.safe_dump(pod))) == [expected]
    assert undo(json.dumps(pod, sort_keys=True)) == json.dumps(expected, sort_keys=True)


def test_flags_replace_an_earlier_injection_and_no_flags_keep_it(monkeypatch):
    first = run(ONE, monkeypatch, claim="on", duration="0.25s", every="1 min", max_disk="2Gi")
    assert run(first, monkeypatch) == first
    spec = load(first)[-1]["spec"]
    assert spec["volumes"][-1]["persistentVolumeClaim"] == {"claimName": "on"}
    settings = {"GPULAB_DURATION": "250ms", "GPULAB_EVERY": "60s", "GPULAB_MAX_DISK": "2Gi"}
    assert settings.items() < variables(spec["containers"][0]).items()

    *_, pod = load(run(first.encode("utf-16"), monkeypatch, duration="all"))
    assert "emptyDir" in pod["spec"]["volumes"][-1]
    assert not delivery.SCHEDULE & variables(pod["spec"]["containers"][0]).keys()
    assert run(first, monkeypatch, undo=True) == ONE


def test_a_window_of_the_users_own_gets_no_schedule_which_would_switch_the_tracer_off():
    text = f"{ONE}    env: [{{name: GPULAB_CAPTURE, value: profiler-api}}]\n"
    outcome = inject(text, CHOICES)

    (container,) = load(outcome.text)[-1]["spec"]["containers"]
    assert not delivery.SCHEDULE & variables(container).keys()
    assert outcome.cautions == ["a in pod/p keeps its own GPULAB_CAPTURE."]


def test_a_sidecar_with_a_gpu_is_pointed_out():
    sidecar = f"  initContainers:\n  - name: model\n    restartPolicy: Always\n    {GPU}\n"
    outcome = inject(ONE + sidecar, CHOICES)

    assert outcome.traced == [("pod/p", "a")]
    assert [each.split(",")[0] for each in outcome.cautions] == ["model in pod/p asks for a GPU"]


def test_a_named_container_is_traced_alone_and_other_kinds_are_pointed_out(monkeypatch, capsys):
    other = f"apiVersion: kubeflow.org/v1\nkind: Job\nmetadata: {{name: k}}\nspec: {{{GPU}}}\n"
    injected = run(f"{ONE}  - name: b\n---\n{other}", monkeypatch, containers=["b"])

    assert ["env" in each for each in load(injected)[-2]["spec"]["containers"]] == [False, True]
    assert injected.endswith(other)
    assert "Job k asks for a GPU, but" in capsys.readouterr().err


BOMB = "".join(f"k{n}: &k{n + 1} [{f'*k{n}, ' * 9}]\n" for n in range(12))
REFUSED = {
    "is empty": ("\n", {}),
    "is not text": (b"\x1f\x8b\x08", {}),
    "Line 9: this is no Kubernetes object": (f"{ONE}---\nreplicas: 2\n", {}),
    "spaces, not tabs": (f"{ONE}\timage: x\n", {}),
    "CR alone": (f"{ONE}---\n{ONE}".replace("\n", "\r"), {}),
    "no-break space": (ONE.replace("kind: ", "kind:\xa0"), {}),
    "lines of ```": (f"```yaml\n{ONE}```\n", {}),
    "Line 8: env must be a list": (f"{ONE}    env: {{A: b}}\n", {}),
    "securityContext must be a mapping": (f"{ONE}    securityContext: root\n", {}),
    "helm template": (f"{ONE}    image: {{{{ .Values.image }}}}\n", {}),
    "names no anchor": (f"{ONE}    env: &e [*e]\n", {}),
    "too many values": (f"k: &k0 x\n{BOMB}", {}),
    "nested more than 100 levels": ("[" * 120 + "]" * 120, {}),
    "cannot edit": (f"{HEAD}  ? containers\n  : [{{name: a, {GPU}}}]\n", {}),
    "--container NAME": (ONE.replace("gpu: 1", "gpu: 0x0"), {}),
    "a container named b": (ONE, {"containers": ["b"]}),
    "one profiler at a time": (f"{ONE}    env: [{{name: CUDA_INJECTION64_PATH}}]\n", {}),
    "uses /gpulab,": (f"{ONE}    volumeMounts: [{{name: v, mountPath: /gpulab/}}]\n", {}),
    "shorter than --every": (ONE, {"duration": "30s"}),
    "--max-disk cannot be": (ONE, {"max_disk": "500"}),
    "--claim cannot be": (ONE, {"claim": "pvc/traces"}),
    "--cupti cannot be": (ONE, {"cupti": "11"}),
    "--arch cannot be": (ONE, {"arch": "x86"}),
}


@pytest.mark.parametrize("message", REFUSED)
def test_bad_input_is_refused_with_its_cause(message, monkeypatch):
    text, flags = REFUSED[message]
    with pytest.raises(GpulabError, match=message):
        run(text, monkeypatch, **flags)


@pytest.mark.parametrize(
    ("selector", "flags", "built"),
    [
        ("{}", {}, ("x86_64", None)),
        ("{kubernetes.io/arch: arm64}", {}, ("aarch64", None)),
        ("{}", {"arch": "arm64", "cupti": "12"}, ("aarch64", "12")),
    ],
)
def test_the_tracer_is_built_once_for_the_pods_nodes(selector, flags, built, monkeypatch):
    text, builds = f"{ONE}  nodeSelector: {selector}\n", []
    run(f"{text}---\n{text}", monkeypatch, builds, **flags)

    assert builds == [built]


def test_nothing_is_built_where_nothing_is_added(monkeypatch):
    injected, builds = run(ONE, monkeypatch), []
    run(injected, monkeypatch, builds)
    run(injected, monkeypatch, builds, undo=True)

    assert builds == []


def test_another_build_has_other_names_and_long_names_stay_valid():
    def names(payload):
        return [
            each["metadata"]["name"] for each in payload.config_maps("a" * 229 + "." + "b" * 40)
        ]

    other = replace(TINY, libraries={delivery.TRACER_FILE: b"newer!"})

    assert not set(names(TINY)) & set(names(other))
    assert all(re.fullmatch(NAME[0], name) and len(name) <= 253 for name in names(TINY))


def test_a_manifest_with_an_earlier_releases_installer_is_undone_exactly():
    original = SPELLINGS["own variables"].replace("spec:\n", "spec:\n  initContainers: []\n")

    assert undo((FIXTURES / "injected-with-installer.yaml").read_text()) == original
