"""A QEMU guest with the kernel drivers that the outer machine may lack. See docs/testing.md."""

from . import soft_roce
from .guest import Guest, Process
from .image import LabError
from .linux_host import LinuxHost
from .machine import Drive, Machine
from .target import GuestTarget

__all__ = [
    "Drive",
    "Guest",
    "GuestTarget",
    "LabError",
    "LinuxHost",
    "Machine",
    "Process",
    "soft_roce",
]
