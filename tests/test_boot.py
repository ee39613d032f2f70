"""The boot script, with a folder for the VM's disk and stand-ins for driver and reboot."""

import os
import subprocess
import sys

import pytest

from gpulab.remote import boot


class Vm:
    def __init__(self, root):
        self.root, self.commands = root, root / "commands"
        (root / "bin").mkdir()
        (root / "proc/driver/nvidia").mkdir(parents=True)
        for name in ("update-initramfs", "systemctl"):
            (root / "bin" / name).write_text(f'#!/bin/sh\necho {name} "$@" >> "{self.commands}"\n')
            (root / "bin" / name).chmod(0o755)

    def boots(self, driver_obeys=True):
        """The driver loads first, with the options that are on disk by then."""
        options = "".join(path.read_text() for path in self.root.glob("etc/modprobe.d/*.conf"))
        opened = (
            driver_obeys and "options nvidia NVreg_RestrictProfilingToAdminUsers=0\n" in options
        )
        (self.root / "proc/driver/nvidia/params").write_text(
            f"RmProfilingAdminOnly: {int(not opened)}\n"
        )
        self.commands.write_text("")
        env = os.environ | {"PATH": str(self.root / "bin")}
        status = subprocess.run(
            [sys.executable, "-IS", boot.__file__, self.root], env=env
        ).returncode
        return status, self.commands.read_text().splitlines()


@pytest.fixture
def vm(tmp_path):
    return Vm(tmp_path)


def test_the_first_boot_sets_the_option_and_reboots_and_later_ones_do_nothing(vm):
    assert vm.boots() == (0, ["update-initramfs -u -k all", "systemctl reboot"])
    assert vm.boots() == (0, [])
    assert vm.boots() == (0, [])


def test_a_driver_that_ignores_the_option_causes_no_reboot_loop(vm):
    vm.boots(driver_obeys=False)

    assert vm.boots(driver_obeys=False) == (1, [])
    assert vm.boots(driver_obeys=False) == (1, [])


def test_a_deleted_option_is_repaired(vm):
    vm.boots()
    vm.boots()
    (vm.root / boot.OPTION_FILE).unlink()

    assert vm.boots()[1][-1] == "systemctl reboot"
