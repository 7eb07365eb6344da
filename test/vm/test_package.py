"""The Debian packages under a real systemd, from installation to purge."""

import json
import re

import pytest

from harness import Export, wait_until
from harness.package import build_packages
from lab import Machine, soft_roce
from lab.guest import TIMEOUT_S

NQN = "nqn.2016-06.io.spdk:cnode1"
IMAGE = "/var/lib/keelway/disk.img"
LOW_PORTS = """[Service]
CapabilityBoundingSet=CAP_NET_BIND_SERVICE
AmbientCapabilities=CAP_NET_BIND_SERVICE"""
# The agent is the guest's first process, so systemd gets a namespace in which it is. It sees none
# of the outer machine's units, and dpkg none of its packages, which would be slow to read.
BOOT = """
    units=/lib/systemd/system
    mkdir /run/units
    cp $units/systemd-journald.service $units/systemd-journald*.socket /run/units
    rm /run/units/*audit* /run/units/*@*
    for folder in $units $units-generators /etc/systemd /var/lib/dpkg /var/log /tmp /var/tmp; do
        mount -t tmpfs tmpfs $folder
    done
    mkdir /etc/systemd/system /var/lib/dpkg/info /var/lib/dpkg/updates
    touch /var/lib/dpkg/status
    rm -f /usr/sbin/policy-rc.d
    cp /run/units/* $units
    for name in sysinit basic multi-user shutdown; do echo '[Unit]' > $units/$name.target; done
    echo 'Wants=systemd-journald.service systemd-journald-dev-log.socket' >> $units/basic.target
    echo 'Requires=basic.target' >> $units/multi-user.target
    mount -t cgroup2 cgroup2 /sys/fs/cgroup
    export container=lab
    exec /lib/systemd/systemd --unit=multi-user.target --log-target=journal
"""


@pytest.fixture
def machine():
    return Machine(iommu=True, nvme_drives=2, kernel_arguments=("hugepages=128",))


class System:
    """Commands in the namespaces of systemd."""

    def __init__(self, guest):
        self._guest = guest
        unshare = ["unshare", "--pid", "--mount-proc", "--kill-child"]
        # /tmp is about to be covered, and the packages may be there.
        guest.run(["cp", "-t", "/run", *guest.shared.glob("*.deb")])
        self._init = guest.start([*unshare, "sh", "-ec", BOOT], cwd="/")
        wait_until(self._is_up, TIMEOUT_S, "systemd to start")

    def _is_up(self):
        assert self._init.poll() is None, self._init.output
        return "systemd" in self._guest.listdir("/run") and "private" in self._guest.listdir(
            "/run/systemd"
        )

    def start(self, script):
        spaces = f"/proc/{self._init.pid}/ns"
        enter = ["nsenter", f"--mount={spaces}/mnt", f"--pid={spaces}/pid_for_children"]
        return self._guest.start([*enter, "sh", "-ec", script], cwd="/")

    def run(self, script):
        process = self.start(script)
        assert process.wait() == 0, f"{script}\n{process.output}\n{self.journal()}"
        return process.output

    def journal(self):
        return self.start("journalctl --sync; journalctl -o cat").check()

    def service(self):
        shown = self.run("systemctl show keelway -p MainPID,ActiveState,NRestarts,InvocationID")
        return dict(line.split("=") for line in shown.splitlines())

    def rpc(self, method, /, **params):
        request = json.dumps({"id": 1, "method": method, "params": params}).encode()
        reply = json.loads(self._guest.exchange("/run/keelway/rpc.sock", request))
        assert "result" in reply, reply
        return reply["result"]


def check_sandbox(guest, system, drives):
    """Every kind of disk and front end that the unit's hardening must leave usable."""
    device = f"/dev/{drives.give_to_kernel(0).disk()}"
    address = drives.bind(1)
    guest.run(
        f"chown keelway {device} /dev/vfio/[0-9]*; chmod 666 /dev/infiniband/* /dev/vfio/vfio"
    )
    system.rpc("bdev_uring_create", name="Device", filename=device)
    system.rpc("bdev_nvme_attach_controller", name="Drive", trtype="PCIe", traddr=address)
    system.rpc("bdev_malloc_create", name="Ram", num_blocks=8192, block_size=512)
    system.rpc("vhost_create_blk_controller", ctrlr="guest0", dev_name="Ram")
    assert guest.run("stat -c '%G %a' /run/keelway/vhost/guest0").split() == ["keelway", "770"]
    export = Export(f"{NQN}.rdma", soft_roce.address(), 4420, "RDMA")
    system.rpc("nvmf_create_transport", trtype="RDMA")
    system.rpc("nvmf_create_subsystem", nqn=export.nqn, allow_any_host=True)
    for name in ("Device", "Driven1"):
        system.rpc("nvmf_subsystem_add_ns", nqn=export.nqn, namespace={"bdev_name": name})
    system.rpc("nvmf_subsystem_add_listener", nqn=export.nqn, listen_address=export.listen_address)
    assert guest.read("/sys/kernel/mm/hugepages/hugepages-2048kB/free_hugepages") != "128"
    return export


def round_trip(guest, disk):
    guest.run(f"""
        head -c 64K /dev/urandom > /run/written
        dd if=/run/written of=/dev/{disk} bs=64K oflag=direct
        dd if=/dev/{disk} bs=64K count=1 iflag=direct | cmp - /run/written
    """)


def test_the_service_from_installation_to_purge(guest, linux, drives, tmp_path):
    packages = build_packages(tmp_path)
    for name in ("keelway", "libkeelway1"):
        (guest.shared / f"{name}.deb").write_bytes(packages[name].read_bytes())
    system = System(guest)
    install = "dpkg --force-depends -i /run/libkeelway1.deb /run/keelway.deb"

    system.run(f"{install}; systemctl is-enabled keelway")
    first = system.service()
    assert first["ActiveState"] == "active", system.journal()
    status = system.run(f"cat /proc/{first['MainPID']}/status")
    assert re.search(r"^Uid:\t[1-9].*^CapEff:\t0+$.*^Seccomp:\t2", status, re.M | re.S)
    system.run(f"runuser -u keelway -- truncate -s 16M {IMAGE}; keelway export --nqn {NQN} {IMAGE}")
    controller = linux.connect(Export(NQN, "127.0.0.1", 4420))
    disk = controller.disk()
    rdma = check_sandbox(guest, system, drives)

    # A package upgrade is a reload.
    system.run("dpkg --force-depends -i /run/keelway.deb")
    second = system.service()
    assert second["MainPID"] != first["MainPID"]
    assert second | {"MainPID": first["MainPID"]} == first, system.journal()
    over_rdma = linux.connect(rdma)
    for name in (over_rdma.disk(1), over_rdma.disk(2), disk):
        round_trip(guest, name)

    # Neither a failed reload nor a takeover from outside the service disturbs it.
    guest.write("/etc/default/keelway", 'KEELWAY_OPTIONS="--plugin /no/such.so"\n')
    assert system.start("systemctl reload keelway").wait() == 1
    assert "the live upgrade failed" in system.run(
        "/var/lib/dpkg/info/keelway.postinst configure 0"
    )
    guest.write("/etc/default/keelway", 'KEELWAY_OPTIONS="-m 0x2"\n')
    outsider = system.start("runuser -u keelway -- nvmf_tgt --takeover -r /run/keelway/rpc.sock")
    assert (outsider.wait(), "use systemctl reload" in outsider.output) == (1, True)
    assert system.service() == second
    guest.write(f"/sys/class/nvme/{over_rdma.name}/delete_controller", 1)

    # needrestart's hook reloads too, and a reload applies new options and drop-ins.
    system.run(f"""
        mkdir /etc/systemd/system/keelway.service.d
        echo '{LOW_PORTS}' > /etc/systemd/system/keelway.service.d/override.conf
        systemctl daemon-reload
        /etc/needrestart/restart.d/keelway.service
    """)
    low = Export(NQN, "127.0.0.1", 900)
    system.rpc("nvmf_subsystem_add_listener", nqn=NQN, listen_address=low.listen_address)
    assert [each["lcore"] for each in system.rpc("framework_get_reactors")["reactors"]] == [1]
    round_trip(guest, disk)
    journal = system.journal()
    assert journal.count("Cannot load the plugin") == 2, journal
    assert not re.search("not our child|keelway.service: (Main process|Deactivated)", journal), (
        journal
    )
    linux.disconnect_all()

    # After a crash it comes back with its exports, even if systemd takes that for a clean exit.
    before = system.rpc("nvmf_get_subsystems")
    system.run("systemctl kill --signal=HUP keelway")
    wait_until(
        lambda: {("NRestarts", "1"), ("ActiveState", "active")} <= system.service().items(),
        TIMEOUT_S,
        "the restart",
    )
    assert system.rpc("nvmf_get_subsystems") == before

    system.run("dpkg --purge keelway libkeelway1; test ! -e /usr/share/keelway")
    assert "Shutting down" in system.journal()
    assert guest.listdir("/var/lib/keelway") == ["disk.img"]
    guest.run(f"cmp -n 65536 /run/written {IMAGE}")
