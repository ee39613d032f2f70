"""The typed form of catalogue.toml."""

import re
import tomllib
from importlib import resources

from pydantic import BaseModel, ConfigDict

from gpulab.errors import GpulabError, suggest

HOURS_A_MONTH = 730


class _Data(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class Machine(_Data):
    gpus: int
    on_demand: float = 0
    spot: float = 0
    spot_only: bool = False


class Gpu(_Data):
    accelerator: str
    disk_type: str
    zones: list[str]
    machines: dict[str, Machine]
    attached: bool = False
    local_ssd: bool = False
    gvnic: bool = False


class Catalogue(_Data):
    prices_dated: str
    disk_gb_month: float
    usual_spot_share: float
    gpus: dict[str, Gpu]

    def hourly_price(self, machine: Machine, spot: bool, disk_gb: int) -> float:
        spot_price = machine.spot or machine.on_demand * self.usual_spot_share
        disk = disk_gb * self.disk_gb_month / HOURS_A_MONTH
        return round((spot_price if spot else machine.on_demand) + disk, 2)


CATALOGUE = Catalogue.model_validate(
    tomllib.loads(resources.files("gpulab.lab").joinpath("catalogue.toml").read_text())
)


def gpu_name(typed: str) -> str:
    """The catalogue's name for what people type: A100, nvidia-tesla-t4, "H100 80GB HBM3"."""
    by_spelling = {
        _spelling(alias): name
        for name, gpu in CATALOGUE.gpus.items()
        for alias in (name, gpu.accelerator)
    }
    if name := by_spelling.get(_spelling(typed)):
        return name
    raise GpulabError(f"Unknown gpu {typed!r}.", suggest(typed.lower(), CATALOGUE.gpus))


def _spelling(name: str) -> str:
    return re.sub(r"nvidia|tesla|sxm[45]?|hbm\de?|gb?$|gb|[\s_-]", "", name.strip().lower())
