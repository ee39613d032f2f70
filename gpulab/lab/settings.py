"""A lab's settings, checked before anything is created: Google's provider checks little."""

import re
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import AfterValidator as After
from pydantic import BaseModel, ConfigDict, Field, ValidationError, ValidationInfo, model_validator
from pydantic import BeforeValidator as Before
from pydantic.alias_generators import to_camel

from gpulab.errors import INVOKE, GpulabError, suggest
from gpulab.lab import mig as layouts
from gpulab.lab import value_parsers
from gpulab.lab.catalogue import CATALOGUE, HOURS_A_MONTH, Gpu, choose_machine, gpu_name
from gpulab.lab.setting_keys import EVERYWHERE, or_remove, own_keys
from gpulab.project import stack_folder
from gpulab.units import parse_duration

CLUSTERS_ONLY = ("pools", "addons", "apiRanges", "maxNodes", "timeSharing", "profiling")


class Settings(BaseModel):
    """Once validated, nothing that follows from another setting is left empty.

    The text under each field goes into the manual.
    """

    model_config = ConfigDict(alias_generator=to_camel, extra="forbid", str_strip_whitespace=True)

    kind: Annotated[Literal["vm"], Before(value_parsers.vm_kind)] = "vm"
    """`vm` for one machine, or `gke` for a cluster."""
    gpu: Annotated[str, After(gpu_name)] = "t4"
    """The GPU model. `A100` (40 GB) and Google's names, such as `nvidia-tesla-t4`, work too."""
    gpu_count: int = Field(0, ge=1)
    """How many GPUs the machine has. By default it is the fewest that Google rents."""
    machine_type: Annotated[str, After(str.lower)] = ""
    """A machine of the catalogue. By default it is the smallest that has those GPUs."""
    spot: bool = True
    """Whether to rent a spot VM, which is cheaper and can be preempted."""
    zone: Annotated[str, After(value_parsers.zone)] = ""
    """By default this is `gcp:zone`, or else the GPU's first zone, in `gcp:region` if that is
    set."""
    driver: str = ""
    """The NVIDIA driver, `580` (the default) or `595`. It chooses an image of Ubuntu 24.04."""
    image: str = ""
    """Another image: `projects/P/global/images/NAME`, or `.../images/family/NAME`."""
    disk_gb: Annotated[int, Field(ge=30, le=65536), Before(value_parsers.gigabytes)] = 128
    """The size of the boot disk, such as `200`, `1,000 GB` or `2TB`."""
    disk_type: Annotated[str, After(str.lower)] = ""
    """The type of the boot disk. By default it is the usual one for the GPU."""
    data_disk_gb: Annotated[int, Field(le=65536), Before(value_parsers.data_gigabytes)] = 0
    """The size of a second disk for data and models: 10 or more, or 0 for none."""
    buckets: Annotated[list[str], Before(value_parsers.buckets)] = []
    """The Cloud Storage buckets that the lab may read, as a list or separated by commas."""
    run_limit: Annotated[str, After(value_parsers.run_limit)] = "4h"
    """Google stops the VM this long after each start. It can be from `30s` to `120d`."""
    idle_limit: Annotated[str, After(value_parsers.idle_limit)] = "30m"
    """The VM powers off after this long without work: `5m` or more, or `off`."""
    mig: str = ""
    """The MIG slices of each GPU, such as `3g.40gb,2x1g.10gb`."""
    mig_file: str = ""
    """A mig-parted file instead. The path starts at the folder of the stack's file."""
    mig_name: str = ""
    """The configuration to take from that file."""
    ssh_ranges: Annotated[list[str], Before(value_parsers.address_ranges)] = Field(
        [EVERYWHERE], min_length=1
    )
    """The addresses that may connect, as a list or separated by commas."""
    iap: bool = False
    """Whether to do without a public address. SSH then uses IAP, and downloads Cloud NAT."""
    os_login: bool = False
    """Whether to log in with your Google account, in place of the stack's key."""
    network: Annotated[str, After(value_parsers.network)] = ""
    """An existing network, by name or path. By default the lab makes its own."""
    subnet: Annotated[str, After(value_parsers.subnet)] = ""
    """The subnet of that network. It is needed unless the network is in auto mode."""
    labels: Annotated[dict[str, str], Before(value_parsers.labels)] = Field({}, max_length=60)
    """Labels for the VM, as a map or as `team=ml,env=dev`."""

    @classmethod
    def from_config(cls, config: Mapping[str, str]) -> Self:
        """Read Pulumi's configuration: keys such as gpulab:diskGb, and every value a string."""
        ours = own_keys(config, ALL_KEYS)
        known = [to_camel(name) for name in cls.model_fields]
        by_lower_case = {name.lower(): name for name in known}
        if unknown := ours.keys() - known:
            key = min(unknown)
            advice = suggest(by_lower_case.get(key.lower(), key), known)
            if key in ("project", "region"):
                advice = f"Did you mean gcp:{key}?"
            if key in CLUSTERS_ONLY:
                advice = f"It is for a GKE lab: {INVOKE} up --set kind=gke. Or:"
            raise GpulabError(f"There is no setting named {key}.", or_remove(advice, key))
        if "gcp:zone" in config:
            ours.setdefault("zone", config["gcp:zone"])
        try:
            return cls.model_validate(ours, context=config.get("gcp:region"))
        except ValidationError as invalid:
            raise value_parsers.refusal(invalid, ours) from None

    @property
    def gpu_entry(self) -> Gpu:
        return CATALOGUE.gpus[self.gpu]

    @property
    def gpus(self) -> list[str]:
        return [self.gpu]

    @property
    def region(self) -> str:
        return region_of(self.zone)

    @property
    def run_limit_seconds(self) -> int:
        return parse_duration(self.run_limit)

    @property
    def idle_limit_seconds(self) -> int:
        """The idle limit, or 0 for never."""
        return value_parsers.idle_seconds(self.idle_limit)

    @property
    def disk_monthly_price(self) -> float:
        rates = CATALOGUE.disk_gb_month
        data = self.data_disk_gb * rates[self.data_disk_type]
        return round(self.disk_gb * rates[self.disk_type] + data, 2)

    @property
    def data_disk_type(self) -> str:
        """The type that most GPUs share, and not diskType: a change would replace the disk."""
        return self.gpu_entry.disk_types[0]

    @property
    def hourly_price(self) -> float:
        _, machine = choose_machine(self.gpu, self.gpu_count, self.machine_type, self.spot)
        price = CATALOGUE.machine_price(machine, self.spot)
        return round(price + self.disk_monthly_price / HOURS_A_MONTH, 2)

    @cached_property
    def placements(self) -> list[layouts.Placement]:
        if self.mig_name and not self.mig_file:
            raise GpulabError("migName picks a layout from migFile, which is not set.", "Set both.")
        layout = "" if self.mig.lower() in value_parsers.OFF else self.mig
        if not (layout or self.mig_file):
            return []
        file = stack_folder() / Path(self.mig_file).expanduser() if self.mig_file else None
        return layouts.plan(self.gpu, self.gpu_count, layout or None, file, self.mig_name or None)

    def network_path(self, project: str) -> str | None:
        """Return the path of the existing network, if one is named."""
        if not self.network or "/" in self.network:
            return self.network or None
        return f"projects/{project}/global/networks/{self.network}"

    def subnet_path(self, project: str) -> str | None:
        if not self.subnet or "/" in self.subnet:
            return self.subnet or None
        owner = self.network.split("/")[1] if "/" in self.network else project
        return f"projects/{owner}/regions/{self.region}/subnetworks/{self.subnet}"

    @model_validator(mode="after")
    def _fill_in_and_cross_check(self, info: ValidationInfo) -> Self:
        self.machine_type, machine = choose_machine(
            self.gpu, self.gpu_count, self.machine_type, self.spot
        )
        self.gpu_count = machine.gpus
        self.disk_type = self._disk_type()
        self.image = self._image()
        self.zone = self._zone(preferred_region=info.context)
        if self.subnet and not self.network:
            raise GpulabError("subnet needs its network.", f"{INVOKE} up --set network=NAME")
        if self.iap and "ssh_ranges" in self.model_fields_set:
            raise GpulabError(
                "With iap the VM has no public address, so sshRanges would do nothing.",
                f"Remove one: {INVOKE} up --set sshRanges=",
            )
        _ = self.placements  # refuses a layout that does not fit
        return self

    def _disk_type(self) -> str:
        allowed = self.gpu_entry.disk_types
        if self.disk_type not in ("", *allowed):
            raise GpulabError(
                f"{self.machine_type} cannot boot from diskType {self.disk_type}.",
                suggest(self.disk_type, allowed),
            )
        return self.disk_type or allowed[0]

    def _image(self) -> str:
        if self.image and self.driver:
            raise GpulabError(
                "driver chooses the image, so it cannot be set together with image.",
                f"Remove one: {INVOKE} up --set driver=",
            )
        if self.driver not in ("", *CATALOGUE.drivers):
            raise GpulabError(
                f"The catalogue has no image with driver {self.driver}.",
                f"{suggest(self.driver, CATALOGUE.drivers)} Or set image instead.",
            )
        usual = CATALOGUE.image_family.format(driver=self.driver or CATALOGUE.drivers[0])
        return re.sub(value_parsers.API_PREFIX, "", self.image) or usual

    def _zone(self, preferred_region: str | None) -> str:
        subnet_region = self.subnet.split("/")[3] if "/" in self.subnet else None
        if self.zone and subnet_region not in (None, self.region):
            raise GpulabError(
                f"The subnet is in {subnet_region}, but the zone is {self.zone}.",
                f"Set zone to one in {subnet_region}.",
            )
        region = subnet_region or preferred_region
        known = [zone for zone in self.gpu_entry.zones if region in (None, region_of(zone))]
        if not (self.zone or known):
            raise GpulabError(
                f"The catalogue knows no zone of {region} with a {self.gpu}.",
                f"Name one, which `{INVOKE} doctor` then checks: {INVOKE} up --set zone={region}-a",
            )
        return self.zone or known[0]


ALL_KEYS = (*map(to_camel, Settings.model_fields), *CLUSTERS_ONLY)


def region_of(zone: str) -> str:
    return zone.rpartition("-")[0]
