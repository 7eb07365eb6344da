"""The lab's own promises, on which the other tests here rely."""

import pytest

from harness import ROOT
from lab import soft_roce


def test_only_the_shared_folder_gets_out(guest, tmp_path):
    guest.run(f"cp README.md {guest.shared}/copy; mkdir -p {tmp_path}; touch {tmp_path}/stray")
    assert (guest.shared / "copy").read_bytes() == (ROOT / "README.md").read_bytes()
    assert not list(tmp_path.iterdir())


def test_a_failed_command_and_a_kernel_warning_are_seen(guest):
    with pytest.raises(AssertionError, match="ended with 3:\nthe reason"):
        guest.run("echo the reason >&2; exit 3")
    start = guest.mark_kernel_log()
    guest.write("/dev/kmsg", "<4>a warning\n")
    guest.write("/dev/kmsg", "<6>mere news\n")
    assert [line.split("] ")[1] for line in guest.unexpected_warnings(start)] == ["a warning"]
    guest.expect_warnings("a warning")


def test_soft_roce_devices_come_and_go(guest):
    soft_roce.add(guest, 1)
    soft_roce.remove(guest, 0)
    assert guest.listdir("/sys/class/infiniband") == ["rxe1"]
    soft_roce.restore(guest)
    assert guest.listdir("/sys/class/infiniband") == ["rxe0"]
