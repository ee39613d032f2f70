"""Stands in for the GPUs of the throw-away machine, with the habits that NVIDIA documents.

An A100 in a VM changes MIG mode only at a boot, and then keeps it. An H100 changes at once and
forgets at a boot. Slices never outlive a boot, and removing none is an error.
"""

import json
import os
import sys
from pathlib import Path

FILE = Path("/var/lib/standin/gpus.json")
CARDS = {
    "a100": ("NVIDIA A100-SXM4-80GB", "0x20B210DE", "8.0"),
    "h100": ("NVIDIA H100 80GB HBM3", "0x233010DE", "9.0"),
    "t4": ("Tesla T4", "0x1EB810DE", "7.5"),
}
PROFILES = {
    19: ("1g.10gb", 1, range(7)),
    14: ("2g.20gb", 2, [0, 2, 4]),
    9: ("3g.40gb", 4, [0, 4]),
    0: ("7g.80gb", 8, [0]),
}


def leave(message, status=0):
    print(message)
    if os.access(FILE, os.W_OK) and json.dumps(state) != before:
        FILE.with_suffix(".new").write_text(json.dumps(state))
        FILE.with_suffix(".new").rename(FILE)
    sys.exit(status)


def value_of(flag):
    return arguments[arguments.index(flag) + 1]


def field(index, gpu, key):
    mode = {True: "Enabled", False: "Disabled"} if state["card"] != "t4" else {}
    return {
        "index": index,
        "uuid": f"GPU-{index}bababab-0000",
        "name": name,
        "driver_version": state["driver"],
        "memory.total": 81920,
        "pci.device_id": pci_id,
        "compute_cap": capability,
        "mig.mode.current": mode.get(gpu["mig"], "[N/A]"),
        "mig.mode.pending": mode.get(gpu["pending"], "[N/A]"),
        "utilization.gpu": "[N/A]" if gpu["mig"] else state.get("utilization", 0),
    }[key]


def listing():
    for index, gpu in enumerate(gpus):
        yield f"GPU {index}: {name} (UUID: {field(index, gpu, 'uuid')})"
        for number, part in enumerate(part for part in gpu["slices"] if part["usable"]):
            uuid = f"MIG-{index}-{part['start']}-{part['serial']}"
            yield f"  MIG {PROFILES[part['id']][0]:11} Device  {number}: (UUID: {uuid})"


def set_mode(gpu):
    gpu["pending"] = value_of("-mig") == "1"
    is_held = Path("/run/standin/active/nvidia-persistenced").exists()
    if state["card"] == "a100" or is_held:
        leave("Warning: MIG mode is in pending state for GPU 00000000:00:04.0:Not Supported")
    gpu["mig"] = gpu["pending"]
    leave("All done.")


def slots(part):
    return set(range(part["start"], part["start"] + PROFILES[part["id"]][1]))


def manage_slices(index, gpu):
    slices = gpu["slices"]
    if not gpu["mig"]:
        leave("No MIG-enabled devices found.", 6)
    if "-lgip" in arguments:
        leave("\n".join(f"|   {index}  MIG {p[0]}  {i}  1/1  9.75 |" for i, p in PROFILES.items()))
    if "-lgipp" in arguments:
        row = "GPU  {} Profile ID {:2} Placements: {{{}}}:{}"
        rows = [row.format(index, i, ",".join(map(str, p[2])), p[1]) for i, p in PROFILES.items()]
        leave("\n".join(rows))
    if "-cgi" in arguments:
        for place in value_of("-cgi").split(","):
            profile, start = map(int, place.split(":"))
            state["serial"] = state.get("serial", 0) + 1
            new = {"id": profile, "start": start, "usable": "-C" in arguments}
            if start not in PROFILES[profile][2] or any(slots(new) & slots(s) for s in slices):
                leave("Failed to create GPU instances: Insufficient Resources", 7)
            slices.append({**new, "serial": state["serial"]})
        leave("Successfully created GPU instances")
    if not slices:
        leave("No GPU instances found: Not Found", 6)
    if "-lgi" in arguments:
        row = "|   {}  MIG {}  {id}  {serial}  {start}:{}  |"
        leave("\n".join(row.format(index, *PROFILES[s["id"]][:2], **s) for s in slices))
    if state.get("processes") or ("-dgi" in arguments and any(s["usable"] for s in slices)):
        leave("Unable to destroy: In use by another client", 19)
    gpu["slices"] = [] if "-dgi" in arguments else [{**s, "usable": False} for s in slices]
    leave("Successfully destroyed")


before = FILE.read_text()
state, arguments = json.loads(before), sys.argv[1:]
gpus, (name, pci_id, capability) = state["gpus"], CARDS[state["card"]]

if arguments == ["--standin-boot"]:
    for gpu in gpus:
        if state["card"] != "a100":
            gpu["pending"] = False
        gpu.update(mig=gpu["mig"] if state.get("stuck") else gpu["pending"], slices=[])
    leave("")
if arguments == ["-L"]:
    leave("\n".join(listing()))
if arguments[0] == "--query-compute-apps=pid":
    leave("\n".join(map(str, state.get("processes", []))))
if arguments[0].startswith("--query-gpu="):
    keys = arguments[0].partition("=")[2].split(",")
    leave("\n".join(", ".join(str(field(i, g, k)) for k in keys) for i, g in enumerate(gpus)))
if os.geteuid() and not {"-lgip", "-lgipp"} & set(arguments):
    leave("Insufficient Permissions", 4)
if "-mig" in arguments:
    set_mode(gpus[int(value_of("-i"))])
manage_slices(int(value_of("-i")), gpus[int(value_of("-i"))])
