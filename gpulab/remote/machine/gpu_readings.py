"""What the GPUs are doing, from nvidia-smi. A reading that a GPU does not give is None."""

from __future__ import annotations

import re
from typing import Any
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from gpulab.errors import INVOKE, GpulabError, last_lines
from gpulab.remote.commands import ask
from gpulab.remote.machine import live_mig

POWER_DRAW = [
    "gpu_power_readings/instant_power_draw",
    "gpu_power_readings/power_draw",
    "power_readings/power_draw",
]
POWER_LIMIT = ["gpu_power_readings/current_power_limit", "power_readings/power_limit"]
DEFAULT_LIMIT = ["gpu_power_readings/default_power_limit", "power_readings/default_power_limit"]
REASON_TAG = re.compile(r"clocks_(?:event|throttle)_reason_(\w+)")


def monitor(with_topology: bool) -> dict[str, Any]:
    worked, document = ask("nvidia-smi", "-q", "-x")
    if not worked:
        raise GpulabError(
            "nvidia-smi does not work on the host, so there is no GPU to watch.",
            f"Use a lab ({INVOKE} up) or --host USER@HOST; "
            f"`{INVOKE} doctor` checks a host's driver.",
            last_lines(document),
        )
    result = parse_report(document)
    listed = live_mig.devices() if any(gpu["slices"] for gpu in result["gpus"]) else []
    names = {(g["index"], part["index"]): part["profile"] for g in listed for part in g["slices"]}
    for gpu in result["gpus"]:
        for part in gpu["slices"]:
            part["profile"] = names.get((gpu["index"], part["index"]))
    if with_topology:
        result["topology"] = parse_topology(ask("nvidia-smi", "topo", "-m")[1])
        result["nvlink"] = parse_nvlink(ask("nvidia-smi", "nvlink", "--status")[1])
    return result


def parse_report(document: str) -> dict[str, Any]:
    """Parse `nvidia-smi -q -x`, whose tags differ between drivers."""
    whole = re.search(r"<nvidia_smi_log>.*</nvidia_smi_log>", document, re.DOTALL)
    # Process names arrive unescaped.
    text = re.sub(r"(?<=<process_name>).*?(?=</process_name>)", _escape, whole[0] if whole else "")
    try:
        root = ElementTree.fromstring(text)
    except ElementTree.ParseError as error:
        raise GpulabError(
            f"nvidia-smi's report cannot be read ({error}).",
            "Look at `nvidia-smi -q -x` on the host.",
            last_lines(document, 5),
        ) from error
    gpus = [_gpu(index, gpu) for index, gpu in enumerate(root.findall("gpu"))]
    return {"driver": root.findtext("driver_version"), "gpus": gpus}


def parse_topology(table: str) -> list[dict[str, Any]]:
    """Parse `nvidia-smi topo -m`: how each GPU reaches the other devices, and its nearest CPUs."""
    lines = re.sub(r"\x1b\[[0-9;]*m", "", table).splitlines()
    rows = [[cell.strip() for cell in line.split("\t") if cell.strip()] for line in lines]
    header = next((row for row in rows if "CPU Affinity" in row), [])
    gpus = []
    for name, *cells in (row for row in rows if row and row is not header):
        if header and re.fullmatch(r"GPU\d+", name):
            columns = dict(zip(header, cells))
            peers = header[: header.index("CPU Affinity")]
            links = {peer: columns[peer] for peer in peers if peer != name and peer in columns}
            gpus.append({"gpu": int(name[3:]), "cpus": columns.get("CPU Affinity"), "links": links})
    return gpus


def parse_nvlink(listing: str) -> list[dict[str, Any]]:
    """Parse `nvidia-smi nvlink --status`, and list the GPUs that have links."""
    _, *parts = re.split(r"^GPU (\d+):", listing, flags=re.MULTILINE)
    gpus = []
    for index, text in zip(parts[::2], parts[1::2]):
        links = len(re.findall(r"Link \d+:", text))
        rates = [float(rate) for rate in re.findall(r"Link \d+: *(\d+(?:\.\d+)?) GB/s", text)]
        if links:
            up, total = sum(rate > 0 for rate in rates), round(sum(rates), 3)
            gpus.append({"gpu": int(index), "links": links, "up": up, "gb_per_second": total})
    return gpus


def _gpu(index: int, gpu: Element) -> dict[str, Any]:
    active = [REASON_TAG.fullmatch(tag.tag) for tag in gpu.iter() if tag.text == "Active"]
    return {
        "index": index,
        "name": gpu.findtext("product_name"),
        "uuid": gpu.findtext("uuid"),
        "utilization_percent": _number(gpu, "utilization/gpu_util"),
        **_memory(gpu),
        "power_watts": _number(gpu, *POWER_DRAW),
        "power_limit_watts": _number(gpu, *POWER_LIMIT),
        "default_power_limit_watts": _number(gpu, *DEFAULT_LIMIT),
        "temperature_celsius": _number(gpu, "temperature/gpu_temp"),
        "sm_clock_mhz": _number(gpu, "clocks/sm_clock"),
        "sm_clock_max_mhz": _number(gpu, "max_clocks/sm_clock"),
        "memory_clock_mhz": _number(gpu, "clocks/mem_clock"),
        "throttled_by": [reason[1] for reason in active if reason and reason[1] != "gpu_idle"],
        "mig_enabled": gpu.findtext("mig_mode/current_mig") == "Enabled",
        "slices": [
            {
                "index": _integer(part, "index"),
                "instance": _integer(part, "gpu_instance_id"),
                "multiprocessors": _integer(part, "device_attributes/shared/multiprocessor_count"),
                **_memory(part),
            }
            for part in gpu.findall("mig_devices/mig_device")
        ],
        "processes": [
            {
                "pid": _integer(process, "pid"),
                "name": process.findtext("process_name"),
                "instance": _integer(process, "gpu_instance_id"),
                "memory_mib": _integer(process, "used_memory"),
            }
            for process in gpu.findall("processes/process_info")
        ],
    }


def _memory(owner: Element) -> dict[str, int | None]:
    return {f"memory_{k}_mib": _integer(owner, f"fb_memory_usage/{k}") for k in ("used", "total")}


def _number(owner: Element, *paths: str) -> float | None:
    for path in paths:
        if found := re.match(r"\s*(-?\d+(?:\.\d+)?)", owner.findtext(path) or ""):
            return float(found[1])
    return None


def _integer(owner: Element, path: str) -> int | None:
    number = _number(owner, path)
    return None if number is None else int(number)


def _escape(name: re.Match[str]) -> str:
    printable = "".join(character for character in name[0] if character.isprintable())
    return re.sub(r"&(?!(?:amp|lt|gt|quot|apos);)", "&amp;", printable).replace("<", "&lt;")
