"""The one module that runs Pulumi and reads stacks."""

import json
import os
import platform
import shutil
import subprocess
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from gpulab import programs
from gpulab.errors import GpulabError, last_lines
from gpulab.lab.outputs import FORMAT_VERSION, Lab
from gpulab.project import project_root

PACKAGES = ["pulumi-core==3.125.0", "pulumi-sdk-python==3.125.0"]
OFFICIAL_INSTALL = Path("~/.pulumi").expanduser()
NOT_LOGGED_IN = "PULUMI_ACCESS_TOKEN must be set"
OR_LOCAL = "To profile this machine instead, add --host local."


def find_pulumi() -> Path | None:
    """The user's own, else the one that we installed."""
    ours = programs.installed("pulumi", PACKAGES)
    folders = [*os.get_exec_path(), OFFICIAL_INSTALL / "bin", *([ours / "bin"] if ours else [])]
    found = shutil.which("pulumi", path=os.pathsep.join(map(str, folders)))
    return Path(found) if found else None


def install_pulumi() -> Path:
    if platform.system() == "Linux":
        return programs.install("pulumi", PACKAGES) / "bin/pulumi"
    # conda-forge lacks a build for Apple's processors, so Pulumi's own installer is used.
    from pulumi import automation

    try:
        return Path(automation.PulumiCommand.install(root=str(OFFICIAL_INSTALL)).command)
    except Exception as error:  # it raises whatever its download and its shell script do
        raise GpulabError(
            "Could not install Pulumi.", "Install it with: brew install pulumi", str(error)
        ) from error


def selected_lab() -> tuple[str, Lab] | None:
    """The selected stack's name and lab. None if there is no Pulumi, no stack or an empty one."""
    pulumi = find_pulumi()
    stack = _selected_stack(pulumi) if pulumi else None
    if not pulumi or not stack or stack.get("resourceCount") == 0:
        return None
    name = stack["name"]
    if stack.get("updateInProgress"):
        raise GpulabError(f"Stack {name} is being updated.", f"Wait for Pulumi to end. {OR_LOCAL}")
    # A stack that was never brought up has no count, and nor has one that cannot be loaded.
    if "resourceCount" not in stack and not _resources(pulumi, name):
        return None

    outputs = _json(pulumi, "stack", "output", "--stack", name, "--json", "--show-secrets")
    if outputs.get("formatVersion", FORMAT_VERSION) > FORMAT_VERSION:
        raise GpulabError(f"Stack {name} was made by a newer gpulab.", "Update gpulab.")
    try:
        return name, Lab.model_validate(outputs)
    except ValidationError:
        if not _resources(pulumi, name):
            return None
        raise GpulabError(
            f"Stack {name} has resources but no complete lab.",
            f"Finish it with `pulumi up`, or remove it with `pulumi destroy`. {OR_LOCAL}",
        ) from None


def _selected_stack(pulumi: Path) -> dict[str, Any] | None:
    try:
        stacks = _json(pulumi, "stack", "ls", "--json")
    except GpulabError as error:
        if NOT_LOGGED_IN in error.evidence and not any(project_root().glob("Pulumi.*.yaml")):
            return None
        raise
    return next((stack for stack in stacks if stack.get("current")), None)


def _resources(pulumi: Path, name: str) -> list[str]:
    """The types of a stack's resources, without Pulumi's own."""
    deployment = _json(pulumi, "stack", "export", "--stack", name).get("deployment") or {}
    types = [resource["type"] for resource in deployment.get("resources") or []]
    return [kind for kind in types if not kind.startswith("pulumi:")]


def _json(pulumi: Path, *arguments: str) -> Any:
    done = subprocess.run(
        [pulumi, "--non-interactive", *arguments],
        cwd=project_root(),
        env={**os.environ, "PULUMI_SKIP_UPDATE_CHECK": "true"},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
    )
    if done.returncode:
        needs_passphrase = "passphrase" in done.stderr.lower()
        advice = (
            "Set PULUMI_CONFIG_PASSPHRASE to the stack's passphrase."
            if needs_passphrase
            else "Make `pulumi stack` work, for example with `pulumi login`."
        )
        raise GpulabError(
            "The Pulumi stack cannot be read.", f"{advice} {OR_LOCAL}", last_lines(done.stderr)
        )
    return json.loads(done.stdout)
