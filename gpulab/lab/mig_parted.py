"""Reads the configuration files of NVIDIA's mig-parted, bare or inside a ConfigMap."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, field_validator

from gpulab.errors import GpulabError, suggest
from gpulab.invalid_values import explain

EXAMPLE = "A mig-parted file has `version: v1` and `mig-configs:`; docs/reference/mig.md shows one."


def _unquoted(value: Any) -> Any:
    return int(value) if isinstance(value, str) and value.strip().isdecimal() else value


Count = Annotated[int, Field(ge=0, strict=True), BeforeValidator(_unquoted)]


class Entry(BaseModel):
    model_config = ConfigDict(extra="forbid", alias_generator=lambda name: name.replace("_", "-"))

    devices: Literal["all"] | list[Count]
    mig_enabled: bool
    mig_devices: dict[str, Count] | None = None
    device_filter: list[int] = []

    @field_validator("devices", mode="before")
    @classmethod
    def _in_any_case(cls, value: Any) -> Any:
        return value.strip().lower() if isinstance(value, str) else value

    @field_validator("device_filter", mode="before")
    @classmethod
    def _read_pci_ids(cls, value: Any) -> list[Any]:
        listed = value if isinstance(value, list) else [value] if value else []
        if not all(re.fullmatch(r"(?i) *(0x)?[0-9a-f]+ *", str(item)) for item in listed):
            raise ValueError('Give PCI IDs, such as "0x20B010DE" or a list of them')
        return [int(item, 16) if isinstance(item, str) else item for item in listed]

    def applies_to(self, pci_id: int) -> bool:
        return not self.device_filter or pci_id in self.device_filter


def read_config(file: Path, name: str | None) -> list[Entry]:
    """Return the entries of one named configuration. A file with only one needs no name."""
    configs = _configs(file)
    if name is None and len(configs) == 1:
        (name,) = configs
    if name not in configs:
        cause = f"has no configuration named {name!r}" if name else "needs a configuration's name"
        raise GpulabError(f"{file} {cause}.", suggest(name or "", configs))
    listed = configs[name]
    if not listed or not isinstance(listed, list):
        raise GpulabError(f"{name} in {file} is not a list of entries.", EXAMPLE)
    return [_entry(item, f"Entry {n} of {name} in {file}") for n, item in enumerate(listed, 1)]


def _entry(item: Any, where: str) -> Entry:
    try:
        entry = Entry.model_validate(item)
    except ValidationError as error:
        raise GpulabError(
            f"{where} is not valid.",
            "An entry looks like: {devices: [0, 1], mig-enabled: true, mig-devices: {1g.5gb: 2}}",
            explain(error, item, [name.replace("_", "-") for name in Entry.model_fields]),
        ) from error
    if entry.mig_devices and not entry.mig_enabled:
        raise GpulabError(
            f"{where} lists slices but turns MIG off.",
            "Set mig-enabled: true, or remove mig-devices.",
        )
    return entry


def _configs(file: Path) -> dict[str, Any]:
    from ruamel.yaml.error import YAMLError

    try:
        documents = _mappings(file.read_bytes())
        for listing in [each for each in documents if isinstance(each.get("items"), list)]:
            documents += [item for item in listing["items"] if isinstance(item, dict)]
        for wrapper in [each for each in documents if each.get("kind") == "ConfigMap"]:
            if isinstance(data := wrapper.get("data"), dict):
                for text in data.values():
                    if "mig-configs" in str(text):
                        documents += _mappings(text)
    except OSError as error:
        raise GpulabError(f"Cannot read {file}: {error.strerror}.", "Check the path.") from error
    except (YAMLError, ValueError, TypeError) as error:
        raise GpulabError(f"{file} is not valid YAML.", EXAMPLE, str(error)) from error

    found = [each for each in documents if isinstance(each.get("mig-configs"), dict)]
    if len(found) != 1 or not found[0]["mig-configs"]:
        amount = "more than one set of" if len(found) > 1 else "no"
        raise GpulabError(f"{file} holds {amount} mig-configs.", EXAMPLE)
    if str(found[0].get("version")).lower() != "v1":
        raise GpulabError(f"{file} is not version v1 of mig-parted's format.", EXAMPLE)
    return {str(name): entries for name, entries in found[0]["mig-configs"].items()}


def _mappings(source: object) -> list[dict[Any, Any]]:
    from gpulab import yaml_files

    stream = source if isinstance(source, bytes) else str(source)
    documents = yaml_files.load_all(stream, "safe")
    return [document for document in documents if isinstance(document, dict)]
