"""TLS with Linux's host and target, and keys that nvme-cli made and put in the kernel's keyring.

KEELWAY_TLS_TOOLS names the Debian release whose nvme-cli is fetched, such as trixie.
"""

import os
import re

import pytest

from harness import fio, host, tls
from lab.fio import EngineFio, KernelFio
from lab.linux_host import HOST_NQN, Controller
from lab.linux_target import CONFIG, LinuxTarget
from lab.tls_tools import TlsTools

RELEASE = os.environ.get("KEELWAY_TLS_TOOLS")
# tlshd 1.4 fails every session on the guest's kernel, which lacks TLS_TX_MAX_PAYLOAD_LEN.
TLSHD_RELEASE = "trixie"
SIZE = 4 << 20
BLOCK_SIZES = (4 << 10, 256 << 10)

pytestmark = [
    pytest.mark.skipif(not RELEASE, reason="set KEELWAY_TLS_TOOLS=trixie to fetch tlshd"),
    pytest.mark.parametrize("version", [0, 1]),
]


@pytest.fixture(scope="module")
def tools():
    return TlsTools(RELEASE)


@pytest.fixture(scope="module")
def tlshd_tools():
    return TlsTools(TLSHD_RELEASE)


@pytest.fixture(autouse=True)
def _tlshd(tools, tlshd_tools, guest):
    guest.run("modprobe -a tls nvme-keyring")
    guest.write("/tmp/tlshd.conf", "[authenticate]\nkeyrings=.nvme\n")
    daemon = guest.start(tlshd_tools.command("tlshd", "-s", "-c", "/tmp/tlshd.conf"))
    yield
    print(daemon.output)


def insert_key(guest, tools, nqn, version):
    """Returns the path of the configured key."""
    # tlshd 1.0 cannot use a key of 48 bytes, which --hmac 2 makes.
    flags = ["--hmac", 1, "--identity", version, "--hostnqn", HOST_NQN, "--subsysnqn", nqn]
    output = guest.run(tools.command("nvme", "gen-tls-key", *flags, "--insert"))
    path = f"/tmp/psk-{os.urandom(4).hex()}"
    guest.write(path, re.search(r"NVMeTLSkey-1:\S+", output)[0])
    guest.run(["chmod", "600", path])
    return path


def verify(guest, disk, start, **options):
    pattern = fio.Pattern()
    jobs = {f"bs{bs}": {"bs": bs, "offset": i * SIZE // 2} for i, bs in enumerate(BLOCK_SIZES)}
    start(jobs, size=SIZE // 2, rw="randwrite", iodepth=8, **pattern.options, **options).check()
    expected = b"".join(
        pattern.written(job["offset"], SIZE // 2, job["bs"]) for job in jobs.values()
    )
    is_right = disk.read_bytes() == expected
    assert is_right


@pytest.fixture
def disk(guest):
    path = guest.shared / f"disk-{os.urandom(4).hex()}"
    path.write_bytes(bytes(SIZE))
    return path


def test_linux_host_connects(guest, tools, linux, target, disk, version):
    name = target.rpc("bdev_aio_create", name="Disk", filename=disk, block_size=512)
    export = target.export(name, nqn=f"nqn.2016-06.io.spdk:tls{version}")
    path = insert_key(guest, tools, export.nqn, version)
    target.rpc("keyring_file_add_key", name="key0", path=path)
    tls.secure(target, export, HOST_NQN, "key0")

    flags = [*linux.fabric_flags(export), "-n", export.nqn, "--tls"]
    guest.run(tools.command("nvme", "connect", *flags))
    controller = Controller(guest, *linux.controllers(), export.nqn)
    assert int(controller.attribute("tls_key"), 16) != 0
    device = f"/dev/{controller.disk()}"
    verify(guest, disk, lambda jobs, **shared: KernelFio(guest, jobs, **shared), filename=device)


def test_our_host_connects(guest, tools, disk, version):
    kernel = LinuxTarget(guest)
    export = kernel.export(disk, "TCP", nqn=f"nqn.2016-06.io.spdk:linux-tls{version}")
    port = f"{CONFIG}/ports/1"
    guest.run(f"""
        rm {port}/subsystems/*
        echo tls1.3 > {port}/addr_tsas
        echo required > {port}/addr_treq
        ln -s {CONFIG}/subsystems/{export.nqn} {port}/subsystems/
    """)
    path = insert_key(guest, tools, export.nqn, version)
    # For the forms of the key that it does not have, which our host offers first.
    guest.expect_warnings("nvmet_tcp: queue .* TLS handshake")
    # This is close_notify, TLS's goodbye.
    guest.expect_warnings("nvmet_tcp: queue .* TLS Alert desc 0$")
    calls = [
        host.options(tcp_connect_timeout_ms=60_000, keep_alive_timeout_ms=60_000),
        fio.attach(export, hostnqn=HOST_NQN, psk=path),
    ]

    def start(jobs, **shared):
        return EngineFio(guest, calls, jobs, end_fsync=1, **shared)

    verify(guest, disk, start, filename="Nvme0n1")
    kernel.remove_all()
