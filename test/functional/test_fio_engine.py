"""The fio engine's own behaviour. Most of it needs no target."""

import contextlib
import errno
import json
import os
import re
import select
import shutil
import signal
import socket
import socketserver
import subprocess
import threading
from pathlib import Path

import pytest

from harness import free_port, wait_until
from harness.fio import (
    ENGINE,
    Fio,
    Pattern,
    attach,
    environment,
    job_file,
    malloc,
    run_fio,
    start_fio,
    write_config,
)

MIB = 2**20
ENDLESS = {"rw": "randrw", "iodepth": 8, "time_based": 1, "runtime": 600}


@pytest.fixture
def ram(tmp_path):
    """A configuration with two RAM disks."""
    return write_config(tmp_path / "ram.json", malloc("A", 2), malloc("B", 1, block_size=4096))


@pytest.fixture
def disk(tmp_path):
    """A file of 1 MiB, and its configuration as the bdev "File"."""
    path = tmp_path / "disk"
    path.write_bytes(b"\xff" * MIB)
    params = {"name": "File", "filename": path, "block_size": 512, "fallocate": True}
    return path, write_config(tmp_path / "file.json", ("bdev_aio_create", params))


@pytest.fixture
def remote(target, tmp_path):
    """An exported RAM disk, and the configuration that makes it Nvme0n1."""
    method, params = malloc("Disk")
    target.rpc(method, **params)
    export = target.export("Disk")
    return export, write_config(tmp_path / "host.json", attach(export))


def rpc(path, method, **params):
    """Calls the RPC server inside fio. None until it listens."""
    with socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(60)
        if connection.connect_ex(str(path)) != 0:
            return None
        connection.sendall(json.dumps({"id": 1, "method": method, "params": params}).encode())
        with connection.makefile() as stream:
            return json.loads(stream.readline())["result"]


def wait_for_reads(fio, iostat):
    def reading():
        reply = fio.is_running() and iostat()
        return reply and all(bdev["num_read_ops"] > 0 for bdev in reply["bdevs"])

    wait_until(reading, what="fio's reads")


class Relay(socketserver.BaseRequestHandler):
    """Passes a connection on to the target, and keeps what the host sent."""

    def handle(self):
        sent = bytearray()
        self.server.streams.append(sent)
        with socket.create_connection(self.server.upstream) as target:
            peers = {self.request: target, target: self.request}
            with contextlib.suppress(ConnectionError):
                while data := (source := select.select(peers, [], [])[0][0]).recv(65536):
                    if source is self.request:
                        sent += data
                    peers[source].sendall(data)


@pytest.fixture
def watched(remote):
    """Like `remote`'s configuration, with a function that counts the host's shutdown requests."""
    export, config = remote
    # Property Set of the register CC, at 0x14, with its field SHN at "normal".
    shutdown = re.compile(rb"\x7f...\x00.{39}\x14\0\0\0.[\x40-\x7f]", re.DOTALL)
    with socketserver.ThreadingTCPServer((export.address, free_port()), Relay) as relay:
        relay.upstream, relay.streams = (export.address, export.port), []
        threading.Thread(target=relay.serve_forever, args=[0.01]).start()
        write_config(config, attach(export, trsvcid=str(relay.server_address[1])))
        yield config, lambda: sum(len(shutdown.findall(sent)) for sent in relay.streams)
        relay.shutdown()


# Loading


@pytest.mark.sanitize
@pytest.mark.parametrize("preload", [False, True], ids=["path", "preload"])
def test_loads_and_verifies(ram, preload):
    engine = "spdk_bdev" if preload else ENGINE
    jobs = {"a": {"filename": "A", "rw": "randwrite", "iodepth": 4, **Pattern().options}}

    [job] = run_fio(ram, jobs, preload=preload, ioengine=engine).check()

    assert job["write"]["io_bytes"] == job["read"]["io_bytes"] == 2 * MIB


def test_other_programs_survive_the_preload():
    env = environment(preload_engine=True) | {"LD_BIND_NOW": "1"}
    result = subprocess.run(["echo", "alive"], env=env, capture_output=True, text=True)
    assert (result.returncode, result.stdout, result.stderr) == (0, "alive\n", "")


@pytest.mark.parametrize("preload", [False, True], ids=["path", "preload"])
def test_another_fio_gets_a_message(ram, tmp_path, preload):
    version = subprocess.check_output(["fio", "--version"]).strip()
    other_version = b"fio-9" + version[len(b"fio-9") :]
    other = tmp_path / "fio"
    other.write_bytes(Path(shutil.which("fio")).read_bytes().replace(version, other_version))
    other.chmod(0o700)
    text = job_file(ram, {"a": {"filename": "A"}}, ioengine="spdk_bdev" if preload else ENGINE)

    with Fio(tmp_path, job_text=text, program=other, preload=preload) as fio:
        fio.wait()

    assert fio.status == 1
    assert f"built for {version.decode()} and cannot run in {other_version.decode()}" in fio.output


def test_spdk_tuning_is_accepted(ram):
    options = {"spdk_mem": 512, "spdk_single_seg": 1, "env_context": "--no-huge", "zone_append": 0}
    run_fio(ram, {"a": {"filename": "A"}}, log_flags="all", **options).check()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"thread": None}, "thread=1 is missing"),
        ({"thread": None, "create_serialize": 0}, "thread=1 is missing"),
        ({"spdk_json_conf": None}, "no configuration is given; set spdk_json_conf="),
        ({"spdk_json_conf": "absent.json"}, "absent.json"),
        ({"spdk_conf": "ram.json"}, "spdk_conf and spdk_json_conf are both set"),
        ({"filename": "C"}, "filename=C: there is no such bdev; choose from A, B"),
        ({"filename": None}, "there is no such bdev"),
        ({"filename": "B", "bs": 512}, "bs=512 does not suit B"),
        ({"filename": "B", "offset": 512}, "not a multiple of the bdev's block size"),
        ({"io_submit_mode": "offload"}, "io_submit_mode=offload is not supported"),
        ({"zone_append": 1}, "zone_append is set, but there are no zoned bdevs"),
        ({"log_flags": "nonsense"}, "there is no component 'nonsense'"),
    ],
)
def test_bad_job_gets_a_message_and_creates_nothing(ram, tmp_path, options, message):
    fio = run_fio(ram, {"a": {"rw": "write", "size": "64k"}}, **{"filename": "A"} | options)

    assert fio.status != 0
    assert message in fio.output
    assert list(tmp_path.iterdir()) == [ram]


def test_second_configuration_is_refused(ram, disk):
    jobs = {"a": {"filename": "A"}, "b": {"filename": "File", "spdk_json_conf": disk[1]}}
    fio = run_fio(ram, jobs)
    assert fio.status != 0
    assert "all jobs share one configuration" in fio.output


def test_write_to_a_read_only_bdev_is_refused(disk):
    path, config = disk
    params = {"name": "File", "filename": path, "block_size": 512, "readonly": True}
    write_config(config, ("bdev_aio_create", params))

    fio = run_fio(config, {"a": {"filename": "File", "rw": "write"}})

    assert fio.status != 0
    assert "File is read-only" in fio.output


# Jobs and files


@pytest.mark.sanitize
@pytest.mark.parametrize("serialize", [0, 1])
def test_wildcard_covers_every_bdev(ram, serialize):
    jobs = {"all": {"filename": "*", "numjobs": 3, "create_serialize": serialize}}
    results = run_fio(ram, jobs).check()
    assert [job["read"]["io_bytes"] for job in results] == [3 * MIB] * 3


@pytest.mark.sanitize
def test_jobs_behind_a_stonewall_see_earlier_data(ram):
    jobs = {
        "write": {"rw": "write", "do_verify": 0},
        "check": {"rw": "read", "stonewall": 1},
        "again": {"rw": "randread", "stonewall": 1, "verify_async": 1, "iodepth": 4},
    }
    results = run_fio(ram, jobs, filename="A:B", **Pattern().options).check()
    assert [job["read"]["io_bytes"] for job in results] == [0, 3 * MIB, 3 * MIB]


def test_file_with_a_bdevs_name_is_left_alone(ram, tmp_path):
    namesake = tmp_path / "A"
    namesake.write_text("mine")

    run_fio(ram, {"a": {"filename": "A:B", "rw": "write", "unlink": 1, "size": "8m"}}).check()

    assert namesake.read_text() == "mine"
    assert sorted(tmp_path.iterdir()) == [namesake, ram]


@pytest.mark.sanitize
def test_trim_and_sync_reach_the_file(disk):
    path, config = disk
    pattern = Pattern()
    half = MIB // 2
    jobs = {
        "write": {"rw": "write", "fsync": 8, "sync": 1, "fsync_on_close": 1, **pattern.options},
        "trim": {"rw": "trim", "bs": "64k", "offset": half},
    }

    write, trim = run_fio(config, jobs, filename="File", size=half, iodepth=4).check()

    assert write["sync"]["total_ios"] > 0
    assert trim["trim"]["io_bytes"] == half
    same = path.read_bytes() == pattern.written(0, half, 4096) + bytes(half)
    assert same


@pytest.mark.sanitize
def test_jobs_that_pause_or_batch_finish_their_io(remote):
    variants = [
        {"rate_iops": 200},
        {"thinktime": "5ms", "thinktime_blocks": 3},
        {"iodepth_batch_complete_min": 0, "iodepth_batch_complete_max": 0},
        {"iodepth_batch": 8, "iodepth_batch_complete_min": 4, "iodepth_batch_complete_max": 6},
        {"iodepth_low": 2},
        # Two of these threads would write their offsets into one pattern, and fail each other.
        {"verify_async": 1},
    ]
    jobs = {f"job{i}": {"offset": i * 2**18, **options} for i, options in enumerate(variants)}
    shared = {"filename": "Nvme0n1", "rw": "randwrite", "size": "160k", "iodepth": 16}

    for job in run_fio(remote[1], jobs, **shared, **Pattern().options).check():
        assert job["write"]["total_ios"] == job["read"]["total_ios"] == 40


def test_thinking_outlasts_the_keep_alive_and_io_time_outs(target, remote):
    export, config = remote
    limits = {"keep_alive_timeout_ms": 1000, "timeout_us": 1_000_000, "bdev_retry_count": 0}
    write_config(config, ("bdev_nvme_set_options", limits), attach(export))
    jobs = {"slow": {"size": "8k", "thinktime": "1500ms", "thinktime_blocks": 1}}

    [job] = run_fio(config, jobs, filename="Nvme0n1").check()

    assert job["read"]["total_ios"] == 2


def test_client_and_server(watched, tmp_path):
    config, shutdowns = watched
    port = free_port()
    job_path = tmp_path / "job.fio"
    jobs = {"a": {"filename": "Nvme0n1", "rw": "randwrite", "iodepth": 8, **Pattern().options}}
    job_path.write_text(job_file(config, jobs))

    def listening():
        sockets = Path("/proc/net/tcp").read_text()
        return server.is_running() and f"0100007F:{port:04X} 00000000:0000 0A" in sockets

    with Fio(tmp_path, f"--server=ip:127.0.0.1,{port}") as server:
        wait_until(listening, what="fio's server")
        for runs in [1, 2]:
            arguments = ["--output-format=json", f"--client=ip:127.0.0.1,{port}", job_path]
            with Fio(tmp_path, *arguments) as client:
                [job] = client.wait().check()
            assert job["write"]["io_bytes"] == job["read"]["io_bytes"] == 4 * MIB
            assert shutdowns() == runs
        server.interrupt()


# Failures and endings


@pytest.mark.sanitize
def test_failed_read_fails_the_job(disk, tmp_path_factory):
    path, config = disk
    server = tmp_path_factory.mktemp("rpc") / "s"
    jobs = {"a": {"filename": "File", **ENDLESS, "rw": "read"}}

    with start_fio(config, jobs, spdk_rpc_listen_addr=server) as fio:
        wait_for_reads(fio, lambda: rpc(server, "bdev_get_iostat"))
        os.truncate(path, MIB // 2)
        fio.wait()

    assert fio.status != 0
    assert fio.jobs[0]["error"] == errno.EIO
    assert "io_u error on file File" in fio.output


def test_failed_sync_fails_the_job(target, disk, tmp_path):
    target.rpc("bdev_aio_create", name="Disk", filename=disk[0], block_size=512)
    call = attach(target.export("Disk"), ctrlr_loss_timeout_sec=1, reconnect_delay_sec=1)
    config = write_config(tmp_path / "host.json", call)
    log = tmp_path / "sync.log"
    # fio refuses a log that has nothing but syncs.
    log.write_text(
        "fio version 2 iolog\nNvme0n1 add\nNvme0n1 open\nNvme0n1 wait 1 0\nNvme0n1 sync 0 0\n"
    )

    fio = run_fio(config, {"a": {"read_iolog": log, "exec_prerun": f"kill -9 {target.pid}"}})

    assert target.wait() == -signal.SIGKILL
    assert fio.status != 0
    assert "sync of Nvme0n1 failed" in fio.output


@pytest.mark.sanitize
def test_removed_bdevs_fail_their_jobs_only(disk, tmp_path_factory):
    path, config = disk
    file = ("bdev_aio_create", {"name": "File", "filename": path, "block_size": 512})
    write_config(config, file, malloc("Ram"), malloc("Stays"))
    server = tmp_path_factory.mktemp("rpc") / "s"
    jobs = {name: {"filename": name} for name in ["File", "Ram", "Stays"]}

    with start_fio(config, jobs, spdk_rpc_listen_addr=server, **ENDLESS) as fio:
        wait_for_reads(fio, lambda: rpc(server, "bdev_get_iostat"))
        assert rpc(server, "bdev_aio_delete", name="File")
        assert rpc(server, "bdev_malloc_delete", name="Ram")
        assert [bdev["name"] for bdev in rpc(server, "bdev_get_bdevs")] == ["Stays"]
        fio.interrupt()

    assert [job["error"] for job in fio.jobs] == [errno.ENODEV, errno.ENODEV, 0]
    assert "one of the job's bdevs was removed" in fio.output
    assert not server.exists()


@pytest.mark.sanitize
def test_removed_namespace_fails_the_job(target, remote):
    export, config = remote
    with start_fio(config, {"a": ENDLESS}, filename="Nvme0n1") as fio:
        wait_for_reads(fio, lambda: target.rpc("bdev_get_iostat"))
        target.rpc("nvmf_subsystem_remove_ns", nqn=export.nqn, nsid=1)
        fio.wait()

    assert fio.status != 0
    assert fio.jobs[0]["error"] in {errno.EIO, errno.ENODEV}


@pytest.mark.parametrize("last_file", ["Nvme0n1", "Missing"])
def test_controller_is_shut_down_once_after_the_last_job(watched, last_file):
    config, shutdowns = watched
    jobs = {"a": {"filename": "Nvme0n1"}, "b": {"filename": last_file, "stonewall": 1}}

    fio = run_fio(config, jobs, size="16k")

    assert (fio.status == 0) == (last_file == "Nvme0n1")
    assert shutdowns() == 1


@pytest.mark.sanitize
def test_ctrl_c_reports_what_was_done(target, watched):
    config, shutdowns = watched
    jobs = {"now": ENDLESS, "never": {"stonewall": 1}}
    with start_fio(config, jobs, filename="Nvme0n1") as fio:
        wait_for_reads(fio, lambda: target.rpc("bdev_get_iostat"))
        fio.interrupt()

    assert fio.jobs[0]["error"] == 0
    assert fio.jobs[0]["read"]["total_ios"] > 0
    assert shutdowns() == 1


def test_waits_asleep_for_a_frozen_target_until_ctrl_c(target, remote):
    def every_thread_sleeps():
        stats = Path(f"/proc/{fio.process.pid}/task").glob("*/stat")
        return all(stat.read_text().rpartition(") ")[2][0] == "S" for stat in stats)

    with start_fio(remote[1], {"a": ENDLESS}, filename="Nvme0n1") as fio:
        wait_for_reads(fio, lambda: target.rpc("bdev_get_iostat"))
        target.process.send_signal(signal.SIGSTOP)
        try:
            # Its threads run on for a moment after the signal.
            os.waitid(os.P_PID, target.pid, os.WSTOPPED)
            wait_until(every_thread_sleeps, timeout=5, what="fio to sleep")
            fio.interrupt()
        finally:
            target.process.send_signal(signal.SIGCONT)

    assert fio.jobs[0]["error"] == errno.ECANCELED
    assert "the device did not answer" in fio.output
