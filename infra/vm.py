"""One GPU machine that is ready for profilers and stops by itself."""

from importlib import resources

import pulumi
import pulumi_gcp as gcp
import pulumi_tls as tls
from network import LabNetwork

from gpulab.lab.settings import Settings

SSH_USER = "gpulab"


class VmLab(pulumi.ComponentResource):
    def __init__(
        self,
        name: str,
        settings: Settings,
        network: LabNetwork,
        opts: pulumi.ResourceOptions | None = None,
    ) -> None:
        super().__init__("gpulab:index:VmLab", name, None, opts)
        gpu = settings.gpu_entry

        # A resource, because a key made by this program would change at every `up`.
        key = tls.PrivateKey(name, algorithm="ED25519", opts=pulumi.ResourceOptions(parent=self))
        self.private_key = key.private_key_openssh  # the provider marks it secret

        attached = gcp.compute.InstanceGuestAcceleratorArgs(
            type=gpu.accelerator, count=settings.machine.gpus
        )
        self.instance = gcp.compute.Instance(
            name,
            zone=settings.zone,
            machine_type=settings.machine_type,
            guest_accelerators=[attached] if gpu.attached else None,
            boot_disk={
                "auto_delete": True,
                "initialize_params": {
                    "image": settings.image,
                    "size": settings.disk_gb,
                    "type": gpu.disk_type,
                },
            },
            network_interfaces=[
                gcp.compute.InstanceNetworkInterfaceArgs(
                    subnetwork=network.subnet.id,
                    nic_type="GVNIC" if gpu.gvnic else None,
                    access_configs=[gcp.compute.InstanceNetworkInterfaceAccessConfigArgs()],
                )
            ],
            scheduling=_scheduling(settings),
            metadata=_metadata(key.public_key_openssh),
            labels={"created-by": "gpulab"},
            desired_status="RUNNING",
            allow_stopping_for_update=True,
            opts=pulumi.ResourceOptions(
                parent=self,
                depends_on=[network],
                # Most projects have quota for one GPU, so the old VM must go first.
                delete_before_replace=True,
                # Local SSDs attach themselves, and would make the next `up` replace the VM.
                ignore_changes=["scratchDisks"] if gpu.local_ssd else [],
            ),
        )
        self.register_outputs({"instance": self.instance.name})


def _scheduling(settings: Settings) -> gcp.compute.InstanceSchedulingArgs:
    discard_ssd = gcp.compute.InstanceSchedulingOnInstanceStopActionArgs(discard_local_ssd=True)
    return gcp.compute.InstanceSchedulingArgs(
        provisioning_model="SPOT" if settings.spot else "STANDARD",
        preemptible=settings.spot,
        automatic_restart=False,
        on_host_maintenance="TERMINATE",  # no machine with a GPU can migrate
        instance_termination_action="STOP",  # keeps the disk
        max_run_duration=gcp.compute.InstanceSchedulingMaxRunDurationArgs(
            seconds=settings.run_limit_seconds
        ),
        on_instance_stop_action=discard_ssd if settings.gpu_entry.local_ssd else None,
    )


def _metadata(public_key: pulumi.Output[str]) -> dict[str, pulumi.Input[str]]:
    return {
        "ssh-keys": public_key.apply(lambda key: f"{SSH_USER}:{key.strip()}"),
        "block-project-ssh-keys": "TRUE",
        "enable-oslogin": "FALSE",
        "enable-guest-attributes": "TRUE",  # where the VM publishes its host keys
        # Unlike metadata_startup_script, this can change without replacing the VM.
        "startup-script": resources.files("gpulab.remote").joinpath("boot.py").read_text(),
    }
