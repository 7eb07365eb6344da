"""Our host against our target and against Linux's, over soft-RoCE and TCP."""

import json
import re
import secrets
import signal
import time

import pytest

from harness import BUILD, ROOT, RpcError, fio, host, wait_until
from lab import soft_roce
from lab.fio import EngineFio, engine_environment
from lab.linux_target import LinuxTarget

KIB = 1024
MIB = 1024 * KIB
DISK_SIZE = 8 * MIB
TRANSPORTS = ("RDMA", "TCP")
# An emulated guest on a busy machine can stall for seconds.
PATIENT = {"tcp_connect_timeout_ms": 60_000, "keep_alive_timeout_ms": 60_000}
SHORT_KEEP_ALIVE = {"kas": 1, "min_kato": 100}
EXAMPLE = ROOT / "examples/rdma_latency"
EXAMPLE_ADDRESS = "192.0.2.1"


def new_disk(guest):
    path = guest.shared / f"disk-{secrets.token_hex(4)}"
    path.write_bytes(bytes(DISK_SIZE))
    return path


def serve(target, path, trtype="RDMA", **options):
    name = target.rpc("bdev_aio_create", name=path.name, filename=path, block_size=512)
    return target.export(name, trtype=trtype, nqn=f"nqn.2016-06.io.spdk:{name}", **options)


def verify_sizes(guest, disks, smallest, *calls):
    """`disks` maps files to their exports. One job for each size has a queue to each of them."""
    # In the capsule, just beyond it, the largest command of our target, and one that is split.
    ranges = {smallest: 256 * KIB, 8 * KIB: MIB, 128 * KIB: MIB, 2 * MIB: 4 * MIB}
    offsets = dict(zip(ranges, (0, MIB, 2 * MIB, 4 * MIB), strict=True))
    pattern = fio.Pattern()
    jobs = {
        f"bs{bs}": {
            "bs": bs,
            "offset": offsets[bs],
            "size": size * len(disks),
            "iodepth": min(size // bs, 32),
        }
        for bs, size in ranges.items()
    }
    attaches = [fio.attach(export, f"Nvme{i}") for i, export in enumerate(disks.values())]
    results = EngineFio(
        guest,
        [host.options(**PATIENT), *calls, *attaches],
        jobs,
        filename=":".join(f"Nvme{i}n1" for i in range(len(disks))),
        rw="randwrite",
        end_fsync=1,
        **pattern.options,
    ).check()
    for job, size in zip(results, ranges.values(), strict=True):
        assert job["read"]["io_bytes"] == job["write"]["io_bytes"] == size * len(disks)
    for path in disks:
        stored = path.read_bytes()
        for bs, size in ranges.items():
            at = offsets[bs]
            is_right = stored[at : at + size] == pattern.written(at, size, bs)
            assert is_right, f"{disks[path].trtype}, in blocks of {bs}"


def test_fio_against_our_target(guest, target):
    paths = {trtype: new_disk(guest) for trtype in TRANSPORTS}
    verify_sizes(guest, {path: serve(target, path, trtype) for trtype, path in paths.items()}, 512)


def test_fio_against_linux(guest):
    linux_target = LinuxTarget(guest)
    paths = {trtype: new_disk(guest) for trtype in TRANSPORTS}
    disks = {path: linux_target.export(path, trtype) for trtype, path in paths.items()}
    verify_sizes(guest, disks, 4 * KIB)
    linux_target.remove_all()


def test_rdma_and_tcp_paths_follow_linux_ana_states(guest, target):
    def states():
        paths = host.bdevs(target)["Nvme0n1"]["driver_specific"]["nvme"]
        return [path["ns_data"]["ana_state"].replace("_", "-") for path in paths]

    def wait_for_writes():
        before = path.read_bytes()
        wait_until(lambda: load.is_running() and path.read_bytes() != before, 120, what="writes")

    # Linux logs each read and write that it refuses for its ANA state.
    guest.expect_warnings("nvmet_tcp: failed cmd .* opcode [12],")
    path, linux_target = new_disk(guest), LinuxTarget(guest)
    rdma = linux_target.export(path, "RDMA")
    exports = (rdma, linux_target.add_port(rdma.nqn, "TCP"))
    calls = [host.options(**PATIENT), *map(fio.attach, exports)]
    # With this kind of header, every pass changes the file.
    job = {"filename": "Nvme0n1", "rw": "randwrite", "size": 256 * KIB, "iodepth": 8}
    job |= {"loops": 10**6, "verify": "crc32c", "verify_fatal": 1, "verify_state_save": 0}
    load = EngineFio(guest, calls, {"load": job})
    for method, params in calls:
        target.rpc(method, **params)
    wait_for_writes()

    for wanted in (
        ["inaccessible", "non-optimized"],
        ["change", "change"],
        ["optimized", "persistent-loss"],
    ):
        for export, state in zip(exports, wanted, strict=True):
            linux_target.set_ana_state(export, state)
        wait_until(lambda wanted=wanted: states() == wanted, what=f"states {wanted}")
        if "change" not in wanted:
            wait_for_writes()
    (result,) = load.interrupt()
    assert result["read"]["io_bytes"] > 0
    target.rpc("bdev_nvme_detach_controller", name="Nvme0")
    linux_target.remove_all()


def test_the_latency_example(guest, target, tmp_path):
    folder = guest.shared / tmp_path.name
    folder.mkdir()
    changes = {
        EXAMPLE_ADDRESS: soft_roce.address(),
        "../../build": str(BUILD),
        "ramp_time=60": "ramp_time=1",
        "runtime=300": "runtime=1",
    }
    for path in EXAMPLE.iterdir():
        text = path.read_text()
        for old, new in changes.items():
            text = text.replace(old, new)
        (folder / path.name).write_text(text)
    job = (folder / "latency.fio").read_text()
    (folder / "json.fio").write_text(job.replace("spdk_conf=bdev.conf", "spdk_json_conf=bdev.json"))

    guest.run(f"scripts/rpc.py -s {target.socket_path} < {folder}/target.rpc")
    for name in ("latency.fio", "json.fio"):
        before = reads(target)
        command = ["fio", "--output-format=json", "--output=report", name]
        guest.run(command, cwd=folder, env=engine_environment(guest))
        (result,) = json.loads((folder / "report").read_text())["jobs"]
        assert result["error"] == 0
        assert 0 < result["read"]["total_ios"] <= reads(target) - before


def reads(target):
    return target.rpc("bdev_get_iostat")["bdevs"][0]["num_read_ops"]


@pytest.mark.sanitize
def test_buffers_and_bad_targets(guest, target):
    target.rpc("bdev_malloc_create", name="Malloc0", num_blocks=65536, block_size=512)
    export = target.export("Malloc0", trtype="RDMA", max_io_size=MIB)
    output = guest.run([BUILD / "test/vm/rdma_host", export.address, export.nqn, target.pid])
    assert "3 test(s) run" in output


def test_nvme_perf_discovers_and_verifies(guest, target):
    target.rpc("bdev_malloc_create", name="Malloc0", num_blocks=8192, block_size=512)
    export = target.export("Malloc0", trtype="RDMA", max_queue_depth=8)
    address = f"trtype:RDMA traddr:{export.address} trsvcid:{export.port}"
    load = ["-q", 32, "-P", 2, "-o", 4096, "-w", "randrw", "-M", 50, "-t", 1, "--verify"]
    output = guest.run([BUILD / "app/nvme_perf", "-r", address, "-c", "0x1", *load])
    assert f"RDMA (addr:{export.address} subnqn:{export.nqn})" in output
    assert reads(target) > 0


@pytest.mark.sanitize
def test_io_survives_a_killed_target_and_a_removed_device(guest, start_target):
    def freeze_under_writes():
        def has_writes():
            return target.rpc("bdev_get_iostat")["bdevs"][0]["num_write_ops"] > 0

        wait_until(lambda: load.is_running() and has_writes(), timeout=120, what="writes")
        target.process.send_signal(signal.SIGSTOP)
        # Lets the next burst leave. Nothing outside the host can see that.
        time.sleep(0.3)

    path = new_disk(guest)
    target = start_target()
    export = serve(target, path, **SHORT_KEEP_ALIVE)
    pattern = fio.Pattern()
    # After the removal, unanswered writes are held for a few keep-alive time-outs.
    options = PATIENT | {"keep_alive_timeout_ms": 2000}
    options |= {"ctrlr_loss_timeout_sec": -1, "reconnect_delay_sec": 1}
    # Each block is written once, so that a lost write shows. The pauses outlast the faults.
    job = {"filename": "Nvme0n1", "rw": "randwrite", "bs": 8 * KIB, "iodepth": 16}
    job |= {"thinktime": "80ms", "thinktime_blocks": 16, **pattern.options}
    load = EngineFio(guest, [host.options(**options), fio.attach(export)], {"load": job})

    freeze_under_writes()
    target.kill()
    target = start_target()
    serve(target, path, **SHORT_KEEP_ALIVE)

    freeze_under_writes()
    removal = guest.start("rdma link delete rxe0")
    wait_until(lambda: "rxe0 is gone" in load.process.output, what="the host to see the removal")
    target.process.send_signal(signal.SIGCONT)
    removal.check()
    soft_roce.add(guest)

    (result,) = load.check()
    assert result["read"]["io_bytes"] == DISK_SIZE
    is_right = path.read_bytes() == pattern.written(0, DISK_SIZE, 8 * KIB)
    assert is_right


def resources(guest, pid):
    """The kinds and details of what a process has on RDMA devices."""
    script = "for kind in cm_id qp cq mr pd; do echo $kind; rdma resource show $kind; done"
    threads = guest.listdir(f"/proc/{pid}/task")
    found = []
    for line in guest.run(script).splitlines():
        if " " not in line:
            kind = line
        elif any(f" pid {thread} " in line for thread in threads):
            found.append((kind, line))
    return found


@pytest.mark.sanitize
def test_refusals_options_and_a_silent_target_leave_nothing_behind(guest, start_target):
    target, initiator = start_target(), start_target(cpumask="0x1")
    export = serve(target, new_disk(guest))
    initiator.rpc("bdev_nvme_set_options", **PATIENT, rdma_max_cq_size=10)
    with pytest.raises(RpcError, match="too few; check rdma_max_cq_size"):
        host.attach(initiator, export)
    descriptors = len(initiator.descriptors())

    tuning = {"transport_tos": 32, "transport_ack_timeout": 18, "transport_retry_count": 6}
    initiator.rpc(
        "bdev_nvme_set_options", rdma_max_cq_size=60, keep_alive_timeout_ms=2000, **tuning
    )
    for text, params in [
        ("nothing listens for RDMA there", {"trsvcid": "4499"}),
        ("no such subsystem", {"subnqn": "nqn.2016-06.io.spdk:missing"}),
        ("no RDMA device leads to that address", {"hostaddr": "192.168.100.77"}),
    ]:
        with pytest.raises(RpcError, match=text):
            host.attach(initiator, export, **params)

    # No completion queue may grow, so each controller needs its own.
    host.attach(initiator, export, "Nvme0")
    host.attach(initiator, export, "Nvme1", hostaddr=export.address)
    queues = [line for kind, line in resources(guest, initiator.pid) if kind == "cq"]
    assert [int(re.search(r"cqe (\d+)", line)[1]) < 64 for line in queues] == [True, True]

    target.process.send_signal(signal.SIGSTOP)
    wait_until(lambda: "timed out" in initiator.log(), what="a Keep Alive to time out")
    target.process.send_signal(signal.SIGCONT)
    wait_until(lambda: "reconnected" in initiator.log(), what="a reconnect")

    for name in ("Nvme0", "Nvme1"):
        initiator.rpc("bdev_nvme_detach_controller", name=name)
    wait_until(
        # librdmacm keeps a protection domain of its own.
        lambda: [kind for kind, _ in resources(guest, initiator.pid)] in ([], ["pd"]),
        what="the device's objects to go",
    )
    assert len(initiator.descriptors()) <= descriptors

    # An idle host must not hold up the removal.
    soft_roce.remove(guest)
    with pytest.raises(RpcError, match="add soft-RoCE"):
        host.attach(initiator, export)
