"""A machine on which the PCIe driver cannot work."""

import pytest

from harness import RpcError
from lab import Machine


@pytest.fixture
def machine():
    return Machine(nvme_drives=1)


def test_a_missing_iommu_is_explained(guest, target):
    address = guest.machine.drive_address(0)
    with pytest.raises(RpcError, match=r"IOMMU.*intel_iommu=on"):
        target.rpc("bdev_nvme_attach_controller", name="Nvme0", trtype="PCIe", traddr=address)
