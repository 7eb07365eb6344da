"""examples/rdma_drives, with only addresses, paths and durations changed."""

import json
import re
import secrets

import pytest

from harness import BUILD, ROOT
from harness.fio import Pattern
from lab import soft_roce
from lab.fio import engine_environment
from lab.linux_host import HOST_ID, HOST_NQN, TIMEOUT_S, Controller
from pcie_machine import EXAMPLE_DRIVES, MACHINE

EXAMPLE = ROOT / "examples/rdma_drives"
DRIVE_SIZE = 1 << 20
VERIFY_BS = 32 << 10
NICS = 4
HUGEPAGES = "/sys/kernel/mm/hugepages/hugepages-2048kB"
LOAD_IOS = 256


@pytest.fixture
def machine():
    return MACHINE


def edit(paths, changes):
    for path in paths:
        text = path.read_text()
        for old, new in changes.items():
            text = re.sub(old, new, text)
        path.write_text(text)


def copy_example(guest, release, addresses):
    folder = guest.shared / f"example-{release}"
    for path in EXAMPLE.rglob("*.*"):
        if path.is_file():
            copy = folder / path.relative_to(EXAMPLE)
            copy.parent.mkdir(parents=True, exist_ok=True)
            copy.write_text(path.read_text())
    unused = iter(addresses)
    edit([folder / release / "target.rpc"], {r"0000:\w\w:00\.0": lambda _: next(unused)})
    changes = {
        r"192\.0\.2\.(\d)": lambda match: soft_roce.address(int(match[1]) - 1),
        r"\.\./\.\./\.\./build": str(BUILD),
        "ramp_time=60": "ramp_time=0",
        "time_based=1": f"number_ios={LOAD_IOS}",
    }
    edit(filter(lambda path: path.is_file(), folder.rglob("*")), changes)
    return folder


def run_fio(guest, folder, job, env):
    quick = ["--clocksource=clock_gettime", "--disk_util=0"]
    guest.run(["fio", "--output-format=json", "--output=report", *quick, job], cwd=folder, env=env)
    text = (folder / "report").read_text()
    (result,) = json.loads(text[text.index("{\n") :])["jobs"]
    assert result["error"] == 0
    return result


def load_and_verify(guest, drives, folder, verify_job, env):
    """Returns what each drive then holds."""

    def reads():
        return [drives.statistics(index)["rd_operations"] for index in EXAMPLE_DRIVES]

    before = reads()
    result = run_fio(guest, folder, "load.fio", env)
    assert result["read"]["total_ios"] + result["write"]["total_ios"] >= 2 * LOAD_IOS
    assert all(new > old for old, new in zip(before, reads(), strict=True))

    tag = secrets.token_bytes(7)
    result = run_fio(guest, folder, verify_job, env | {"TAG": tag.hex()})
    assert result["read"]["io_bytes"] == len(EXAMPLE_DRIVES) * DRIVE_SIZE
    contents = []
    for index in EXAMPLE_DRIVES:
        pattern = Pattern()
        pattern.tag = tag + bytes([index])
        contents.append(pattern.written(0, DRIVE_SIZE, VERIFY_BS))
        is_right = guest.drive_image(index).read_bytes() == contents[index]
        assert is_right, f"the image of drive {index}"
    return contents


def connect_linux(guest, linux, folder):
    flags = ["--hostnqn", HOST_NQN, "--hostid", HOST_ID, "--keep-alive-tmo", TIMEOUT_S]
    # Linux registers memory for each slot of each queue, which is slow under emulation.
    guest.run(["sh", folder / "connect.sh", *flags, "--queue-size=16"])
    # The guest has no udev to make the links.
    links = {}
    for name in linux.controllers():
        controller = Controller(guest, name, nqn=None)
        identity = f"{controller.attribute('model')} {controller.attribute('serial')}"
        links[f"/dev/disk/by-id/nvme-{identity.replace(' ', '_')}"] = f"/dev/{controller.disk()}"
    edit(folder.glob("*.fio"), links)


@pytest.fixture
def hugepages(guest):
    yield lambda count: guest.write(f"{HUGEPAGES}/nr_hugepages", count)
    guest.write(f"{HUGEPAGES}/nr_hugepages", 0)


@pytest.mark.parametrize(("release", "pages"), [("19.10", 0), ("24.01", 384)])
def test_sixteen_drives(guest, hugepages, drives, linux, start_target, release, pages):
    hugepages(pages)
    for nic in range(1, NICS):
        soft_roce.add(guest, nic)
    folder = copy_example(guest, release, [drives.bind(index) for index in EXAMPLE_DRIVES])
    target = start_target(cpumask="0x3")
    guest.run(f"scripts/rpc.py -s {target.socket_path} < {folder}/{release}/target.rpc")
    if pages:
        assert int(guest.read(f"{HUGEPAGES}/free_hugepages")) < pages

    load_and_verify(guest, drives, folder / release, "../verify.fio", engine_environment(guest))
    connect_linux(guest, linux, folder / "linux")
    contents = load_and_verify(guest, drives, folder / "linux", "verify.fio", {})
    linux.disconnect_all()
    assert target.stop() == 0

    controllers = [drives.give_to_kernel(index) for index in EXAMPLE_DRIVES]
    disks = " ".join(f"/dev/{controller.disk()}" for controller in controllers)
    guest.run(f"cat {disks} > {folder}/found")
    is_right = (folder / "found").read_bytes() == b"".join(contents)
    assert is_right, "what the kernel's driver reads"
