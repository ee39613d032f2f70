import contextlib

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from gpulab.errors import GpulabError
from gpulab.lab.catalogue import CATALOGUE
from gpulab.lab.settings import Settings
from gpulab.project import project_root
from gpulab.remote.facts import parse_gpus
from gpulab.units import parse_duration


def settings(**config):
    return Settings.from_config({f"gpulab:{key}": value for key, value in config.items()})


def test_pulumi_yaml_declares_the_same_defaults_as_the_model():
    declared = yaml.safe_load((project_root() / "Pulumi.yaml").read_text())["config"]

    assert settings(**{key: str(value["default"]) for key, value in declared.items()}) == settings()


@pytest.mark.parametrize("gpu", CATALOGUE.gpus)
def test_every_gpu_has_a_priced_default(gpu):
    chosen = settings(gpu=gpu.upper())

    assert chosen.zone in CATALOGUE.gpus[gpu].zones
    assert chosen.hourly_price > 0.2


def test_the_providers_zone_is_used_unless_ours_is_set():
    config = {"gcp:zone": "us-west1-b"}

    assert Settings.from_config(config).region == "us-west1"
    assert Settings.from_config(config | {"gpulab:zone": "us-east4-a"}).zone == "us-east4-a"


@pytest.mark.parametrize("typed", ['["192.0.2.1", "10.0.0.0/8"]', "192.0.2.1, 10.0.0.0/8"])
def test_ssh_ranges_are_a_list_or_text(typed):
    assert settings(sshRanges=typed).ssh_ranges == ["192.0.2.1/32", "10.0.0.0/8"]


@pytest.mark.parametrize(
    ("config", "naming"),
    [
        ({"gpus": "t4"}, "Did you mean gpu?"),
        ({"gpu": "h10"}, "Did you mean h100?"),
        ({"gpu": "h100", "spot": "false"}, "on demand"),
        ({"machineType": "a3-highgpu-1g"}, "n1-highmem-2"),
        ({"zone": "us-central1"}, "us-central1-a"),
        ({"diskGb": "10"}, "pulumi config set diskGb"),
        ({"runLimit": "5s"}, "30s to 120d"),
        ({"runLimit": "4"}, "a number and a unit"),
        ({"sshRanges": "anywhere"}, "sshRanges"),
    ],
)
def test_bad_settings_are_refused_by_name(config, naming):
    with pytest.raises(GpulabError) as refusal:
        settings(**config)

    assert naming in str(refusal.value)


@given(
    st.integers(0, 99),
    st.integers(0, 99),
    st.sampled_from(["{}h{}m", "{} H {} min", " {}hours {}m "]),
)
def test_durations_add_up(hours, minutes, spelling):
    assert parse_duration(spelling.format(hours, minutes)) == hours * 3600 + minutes * 60


@given(st.text("0123456789.hmsd -e,"))
def test_any_text_is_a_duration_or_a_clear_refusal(text):
    with contextlib.suppress(GpulabError):
        assert parse_duration(text) >= 0


@given(st.text("abc ,-:", max_size=30), st.integers(0, 10**6) | st.just("[N/A]"))
def test_gpu_rows_are_found_among_warnings(noise, memory):
    (gpu,) = parse_gpus(f"{noise}\nGPU-1a-2b, 580.1, {memory}, Tesla T4, rev 2\r\n{noise}")

    assert gpu["name"] == "Tesla T4, rev 2"
    assert gpu["memory_bytes"] == (None if memory == "[N/A]" else memory * 2**20)
