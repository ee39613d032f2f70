"""One GPU pool of a GKE lab: a machine as a VM lab would have it, and how its GPUs are shared."""

import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator
from pydantic.alias_generators import to_camel

from gpulab.errors import INVOKE, GpulabError, suggest
from gpulab.lab import value_parsers
from gpulab.lab.catalogue import CATALOGUE
from gpulab.lab.mig_profiles import MODELS
from gpulab.lab.setting_keys import or_remove
from gpulab.lab.settings import Settings, region_of
from gpulab.lab.stack_outputs import WHOLE_GPU, Pool

MACHINE_KEYS = ("gpu", "gpuCount", "machineType", "spot", "zone", "diskGb", "diskType")
MIG_KEYS = ("mig", "migFile", "migName")
USE_KEYS = ("maxNodes", "timeSharing", "profiling")
POOL_KEYS = (*MACHINE_KEYS, *MIG_KEYS, *USE_KEYS)
LAYOUT = "nvidia.com/mig.config"  # the label by which the Operator picks a node's layout


class Use(BaseModel):
    model_config = ConfigDict(alias_generator=to_camel, frozen=True)

    max_nodes: int = Field(1, ge=1, le=1000)
    """The most nodes that the pool may grow to."""
    time_sharing: int = Field(0, ge=0, le=48)
    """How many pods may share each GPU or slice, up to 48. With 0 there is no sharing."""
    profiling: bool = True
    """Whether every pod on the pool may read the GPU's hardware counters."""

    @field_validator("time_sharing", mode="before")
    @classmethod
    def _alone_is_not_sharing(cls, typed: str) -> str:
        return "0" if typed.strip().lower() in ("1", *value_parsers.OFF) else typed


@dataclass(frozen=True)
class PoolSettings:
    name: str
    node: Settings
    use: Use
    prefers_operator: bool

    @property
    def mig_size(self) -> str:
        """The one size that GKE can fill every GPU with, if the layout has no other."""
        sizes = {each.profile for each in self.node.placements}
        is_on_every_gpu = len(self.layout) == self.node.gpu_count
        size = sizes.pop() if len(sizes) == 1 and is_on_every_gpu else ""
        mig = self.node.gpu_entry.mig
        return size if mig and size in mig.gke_sizes else ""

    @property
    def layout(self) -> dict[int, Counter[str]]:
        """The slices asked for, by GPU."""
        slices: dict[int, Counter[str]] = {}
        for each in self.node.placements:
            slices.setdefault(each.gpu, Counter())[each.profile] += 1
        return slices

    @property
    def has_operator(self) -> bool:
        """Whether NVIDIA's GPU Operator brings the driver and the device plugin, not GKE."""
        return not self.mig_size and (bool(self.layout) or self.prefers_operator)

    @property
    def has_installer(self) -> bool:
        """Whether we run Google's driver installer: GKE would give it no module option."""
        return self.use.profiling and not self.has_operator

    @property
    def labels(self) -> dict[str, str]:
        """The labels of its nodes, besides GKE's."""
        if not self.has_operator:
            return {"nvidia.com/gpu.deploy.operands": "false"}
        labels = {
            "gke-no-default-nvidia-gpu-device-plugin": "true",
            "nvidia.com/device-plugin.config": self.config_name,
        }
        return labels | ({LAYOUT: self.config_name} if self.layout else {})

    @property
    def config_name(self) -> str:
        """Its key in the Operator's ConfigMaps, which must not be that of a default."""
        return f"pool-{self.name}"

    @property
    def resources(self) -> dict[str, int]:
        """What one node offers the scheduler."""
        if self.mig_size:
            (size,) = [p for p in MODELS[self.node.gpu].profiles if p.name == self.mig_size]
            counts = Counter({WHOLE_GPU: size.most * self.node.gpu_count})
        else:
            counts = Counter(
                f"nvidia.com/mig-{each.profile.replace('+', '.')}" for each in self.node.placements
            )
            counts += {WHOLE_GPU: self.node.gpu_count - len(self.layout)}
        return {name: count * (self.use.time_sharing or 1) for name, count in counts.items()}

    def describe(self) -> Pool:
        node = self.node
        return Pool(
            name=self.name,
            gpu=node.gpu,
            gpu_count=node.gpu_count,
            machine_type=node.machine_type,
            zone=node.zone,
            spot=node.spot,
            mig_size=self.mig_size,
            resources=self.resources,
            hourly_price_usd=node.hourly_price,
            **self.use.model_dump(),
        )


def read_pool(
    name: str, keys: Mapping[str, str], cluster_zone: str, prefers_operator: bool
) -> PoolSettings:
    if unknown := keys.keys() - set(POOL_KEYS):
        key = min(unknown)
        advice = or_remove(suggest(key, POOL_KEYS), key)
        raise GpulabError(f"There is no setting named {key}.", advice)
    try:
        use = Use.model_validate({key: keys[key] for key in USE_KEYS if key in keys})
    except ValidationError as invalid:
        raise value_parsers.refusal(invalid, keys) from None
    machine = {f"gpulab:{key}": value for key, value in keys.items() if key not in USE_KEYS}
    node = Settings.from_config({"gpulab:zone": cluster_zone} | machine)
    region = region_of(cluster_zone)
    if node.region != region:
        raise GpulabError(
            f"Its zone {node.zone} is outside the cluster's region, {region}.",
            f"Change it with: {INVOKE} up --set zone={cluster_zone}",
        )
    nearby = [zone for zone in CATALOGUE.gpus[node.gpu].zones if region_of(zone) == region]
    if "zone" not in keys and nearby and cluster_zone not in nearby:
        node.zone = nearby[0]
    return PoolSettings(name, node, use, prefers_operator)


def aimed_at(pool: str, advice: str) -> str:
    """Turn the commands in advice for a VM's settings into those for a pool's."""
    return re.sub(r"--set (\w+)=", rf"--set pools.{pool}.\1=", advice)
