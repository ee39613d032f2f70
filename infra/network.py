"""A lab's own network, which lets in SSH and nothing else."""

import pulumi
import pulumi_gcp as gcp

from gpulab.lab.settings import Settings


class LabNetwork(pulumi.ComponentResource):
    def __init__(
        self, name: str, settings: Settings, opts: pulumi.ResourceOptions | None = None
    ) -> None:
        super().__init__("gpulab:index:LabNetwork", name, None, opts)

        # Other things in the project may have come to depend on the API, so it outlives the lab.
        api = gcp.projects.Service(
            f"{name}-compute",
            service="compute.googleapis.com",
            disable_on_destroy=False,
            opts=pulumi.ResourceOptions(parent=self),
        )
        network = gcp.compute.Network(
            name,
            auto_create_subnetworks=False,
            opts=pulumi.ResourceOptions(parent=self, depends_on=[api]),
        )
        self.subnet = gcp.compute.Subnetwork(
            name,
            network=network.id,
            region=settings.region,
            ip_cidr_range="10.10.0.0/24",
            # Two subnets of one network cannot share a range, even while moving region.
            opts=pulumi.ResourceOptions(parent=self, delete_before_replace=True),
        )
        gcp.compute.Firewall(
            f"{name}-ssh",
            network=network.id,
            direction="INGRESS",
            source_ranges=settings.ssh_ranges,
            allows=[{"protocol": "tcp", "ports": ["22"]}],
            opts=pulumi.ResourceOptions(parent=self),
        )
        self.register_outputs({"subnet": self.subnet.id})
