"""A lab's settings, checked before anything is created: Google's provider checks little."""

import ipaddress
import json
import re
from collections.abc import Mapping
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator
from pydantic.alias_generators import to_camel

from gpulab.errors import GpulabError, suggest
from gpulab.lab.catalogue import CATALOGUE, Gpu, Machine
from gpulab.units import parse_duration

IMAGE = (
    "projects/ubuntu-os-accelerator-images/global/images/family/"
    "ubuntu-accelerator-2404-amd64-with-nvidia-580"
)
RUN_LIMITS = range(30, 120 * 86400 + 1)


class Settings(BaseModel):
    model_config = ConfigDict(alias_generator=to_camel, extra="forbid", str_strip_whitespace=True)

    gpu: str = "t4"
    machine_type: str = ""
    spot: bool = True
    zone: str = ""
    image: str = IMAGE
    disk_gb: int = Field(128, ge=30, le=65536)
    run_limit: str = "4h"
    ssh_ranges: list[str] = Field(["0.0.0.0/0"], min_length=1)

    @classmethod
    def from_config(cls, config: Mapping[str, str]) -> Self:
        """From Pulumi's configuration: keys such as gpulab:diskGb, and every value a string."""
        prefix = "gpulab:"
        ours = {k.removeprefix(prefix): v for k, v in config.items() if k.startswith(prefix)}
        known = [to_camel(name) for name in cls.model_fields]
        for key in ours.keys() - known:
            raise GpulabError(f"There is no setting named {key}.", suggest(key, known))
        if "gcp:zone" in config:
            ours.setdefault("zone", config["gcp:zone"])
        try:
            return cls.model_validate(ours)
        except ValidationError as invalid:
            first = invalid.errors()[0]
            name, reason = first["loc"][0], first["msg"].removeprefix("Value error, ")
            raise GpulabError(
                f"{name} cannot be {first['input']!r}. {reason}.",
                f"Change it with: pulumi config set {name} VALUE",
            ) from None

    @property
    def gpu_entry(self) -> Gpu:
        return CATALOGUE.gpus[self.gpu]

    @property
    def machine(self) -> Machine:
        return self.gpu_entry.machines[self.machine_type]

    @property
    def region(self) -> str:
        return self.zone.rpartition("-")[0]

    @property
    def run_limit_seconds(self) -> int:
        return parse_duration(self.run_limit)

    @property
    def hourly_price(self) -> float:
        return CATALOGUE.hourly_price(self.machine, self.spot, self.disk_gb)

    @field_validator("gpu")
    @classmethod
    def _known_gpu(cls, typed: str) -> str:
        if typed.lower() not in CATALOGUE.gpus:
            raise GpulabError(f"Unknown gpu {typed!r}.", suggest(typed.lower(), CATALOGUE.gpus))
        return typed.lower()

    @field_validator("zone")
    @classmethod
    def _zone_not_region(cls, zone: str) -> str:
        if zone and not re.fullmatch(r"[a-z]+-[a-z]+\d+-[a-z]+\d*[a-z]?", zone):
            raise ValueError("A zone looks like us-central1-a")
        return zone

    @field_validator("run_limit")
    @classmethod
    def _limit_google_allows(cls, limit: str) -> str:
        if parse_duration(limit) not in RUN_LIMITS:
            raise ValueError("Google allows 30s to 120d")
        return limit

    @field_validator("ssh_ranges", mode="before")
    @classmethod
    def _networks(cls, typed: Any) -> list[str]:
        if isinstance(typed, str):
            typed = json.loads(typed) if typed.startswith("[") else typed.replace(",", " ").split()
        return [str(ipaddress.IPv4Network(str(text).strip())) for text in typed]

    @model_validator(mode="after")
    def _possible_machine(self) -> Self:
        machines = self.gpu_entry.machines
        self.zone = self.zone or self.gpu_entry.zones[0]
        self.machine_type = self.machine_type or next(iter(machines))
        if self.machine_type not in machines:
            raise GpulabError(
                f"The catalogue has no machineType {self.machine_type} with a {self.gpu}.",
                suggest(self.machine_type, machines),
            )
        if self.machine.spot_only and not self.spot:
            raise GpulabError(
                f"Google does not rent {self.machine_type} on demand.",
                "Use spot: pulumi config set spot true",
            )
        return self
