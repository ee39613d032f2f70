"""Stands in for systemctl in the throw-away machine, where init.py does the rebooting."""

import configparser
import shlex
import subprocess
import sys
from pathlib import Path

STATE = Path("/var/lib/standin")
PHASE = Path("/run/systemd/system/state")
ACTIVE = Path("/run/standin/active")


def service(unit):
    parser = configparser.ConfigParser()
    parser.read_string(Path("/etc/systemd/system", unit).read_text())
    return parser["Service"]


verb, *units = (word for word in sys.argv[1:] if not word.startswith("-"))
if verb == "is-system-running":
    print(PHASE.read_text())
    sys.exit(PHASE.read_text() != "running")
if verb == "is-active":
    print("active" if (ACTIVE / units[0]).exists() else "inactive")
    sys.exit(0 if (ACTIVE / units[0]).exists() else 3)

with (STATE / "commands").open("a") as commands:
    print("systemctl", verb, *units, file=commands)
if verb == "reboot":
    PHASE.write_text("stopping")
    (STATE / "shutdown-seconds").touch()
    (STATE / "rebooting.new").write_text((STATE / "shutdown-seconds").read_text())
    (STATE / "rebooting.new").rename(STATE / "rebooting")
elif verb == "enable":
    (STATE / "at-boot" / units[0]).write_text(f"#!/bin/sh\n{service(units[0])['ExecStart']}\n")
    (STATE / "at-boot" / units[0]).chmod(0o755)
elif verb == "disable":
    (STATE / "at-boot" / units[0]).unlink()
elif verb == "stop":
    (ACTIVE / units[0]).unlink()
elif verb == "start":
    ACTIVE.mkdir(parents=True, exist_ok=True)
    (ACTIVE / units[0]).touch()
elif verb == "restart":
    settings, console = service(units[0]), (STATE / "console").open("a")
    argv, folder = shlex.split(settings["ExecStart"]), settings["WorkingDirectory"]
    subprocess.Popen(argv, cwd=folder, stdout=console, stderr=console)
elif verb not in ("daemon-reload", "poweroff"):
    sys.exit(f"Unknown command verb {verb}.")
