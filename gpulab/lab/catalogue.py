"""The typed form of catalogue.toml."""

import tomllib
from importlib import resources

from pydantic import BaseModel, ConfigDict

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
