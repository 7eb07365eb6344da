"""The rbd plugin against a real Ceph, with Ceph's own tools as the witness."""

import itertools
import json
import os
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from harness import BUILD, ROOT, RpcError, fio, free_port, nvme, nvmf, reservations, wait_until
from harness.ceph import PLUGIN, POOL, Ceph, new_key
from harness.handover import fail_an_upgrade
from harness.nvme import Status
from harness.nvmf import KIB, MIB

pytest_plugins = ["harness.nvmf_fixtures"]
pytestmark = pytest.mark.skipif(not PLUGIN.exists(), reason="built without librbd")

EXAMPLE = ROOT / "examples/ceph_gateways"
HOST_PATH_ERROR = 0x370
SHARED_WORKERS = 256
ONCS_RESERVATIONS = 1 << 5
RESERVATION_MASK, RESERVATION_PERSISTENCE = 0x82, 0x83


@pytest.fixture(scope="session")
def cluster(tmp_path_factory):
    with Ceph(tmp_path_factory.mktemp("ceph")) as running:
        yield running


@pytest.fixture
def ceph(cluster, monkeypatch):
    """Also the default cluster of every process that the test starts."""
    monkeypatch.setenv("CEPH_CONF", str(cluster.config_file))
    return cluster


@pytest.fixture
def image(ceph):
    return ceph.create_image()


@pytest.fixture
def start_gateway(ceph, start_target):
    return lambda *args, **options: start_target("--plugin", "rbd", *args, **options)


@pytest.fixture
def gateway(start_gateway):
    return start_gateway()


def create(gateway, image, block_size=512, **params):
    params = {"pool_name": POOL, "rbd_name": image, "block_size": block_size} | params
    return gateway.rpc("bdev_rbd_create", **params)


def serve(gateway, image, **options):
    """Exports the image as Ceph0, over a connection with these options of Ceph's."""
    gateway.rpc("bdev_rbd_register_cluster", name="ceph", config_param=options)
    return gateway.export(create(gateway, image, cluster_name="ceph"))


def bdev(gateway, name="Ceph0"):
    return gateway.rpc("bdev_get_bdevs", name=name)[0]


def writes(gateway):
    return gateway.rpc("bdev_get_iostat")["bdevs"][0]["num_write_ops"]


def rpc_py(gateway, *args, text=None):
    command = [ROOT / "scripts/rpc.py", "-s", gateway.socket_path, *map(str, args)]
    result = subprocess.run(command, input=text, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def test_only_the_plugin_links_ceph():
    assert b"librbd" in subprocess.check_output(["ldd", PLUGIN])
    libraries = subprocess.check_output(["ldd", BUILD / "app/nvmf_tgt", fio.ENGINE])
    assert b"libkeelway" in libraries
    assert b"librados" not in libraries


def test_example_survives_the_loss_of_a_gateway(ceph, start_gateway, tmp_path):
    size = 16 * MIB
    image = ceph.create_image(size // MIB)
    ports = {"4421": str(free_port()), "4422": str(free_port())}

    def adapted(name):
        text = (EXAMPLE / name).read_text().replace("disk0", image).replace("${SIZE}", str(size))
        for usual, free in ports.items():
            for form in ("-s {}\n", '"{}"'):
                text = text.replace(form.format(usual), form.format(free))
        return text

    first, second = start_gateway(), start_gateway()
    rpc_py(first, text=adapted("gateway1.rpc"))
    rpc_py(second, text=adapted("gateway2.rpc"))
    (tmp_path / "host.json").write_text(adapted("host.json"))
    with fio.Fio(tmp_path, f"--ioengine={fio.ENGINE}", job_text=adapted("verify.fio")) as run:
        wait_until(lambda: run.is_running() and writes(first) >= 32, what="the first's writes")
        first.kill()
        (job,) = run.wait().check()
    assert job["write"]["io_bytes"] == size
    assert job["read"]["io_bytes"] >= size
    assert writes(second) > 0
    pattern = fio.Pattern()
    pattern.tag = b"Keelway!"
    assert ceph.read_image(image) == pattern.written(0, size, 16 * KIB)


@pytest.mark.sanitize
def test_each_operation_reaches_the_image(ceph, gateway, image, attach):
    controller = attach(serve(gateway, image))
    queue = controller.io_queue()
    expected = bytearray(16 * MIB)

    def write(offset, length, **options):
        expected[offset : offset + length] = data = os.urandom(length)
        queue.run(nvme.write(offset // 512, data, **options))

    write(0, MIB)
    write(4 * MIB - 512, 128 * KIB, fua=True)  # Across two objects.
    write(8 * MIB, MIB)
    write(16 * MIB - 512, 512)
    queue.run(nvme.flush())
    for lba, blocks, deallocate in (
        (1, 3, False),
        (9, 1, True),
        (100, 700, True),
        (999, 99, False),
    ):
        queue.run(nvme.write_zeroes(lba, blocks, deallocate=deallocate))
        expected[lba * 512 : (lba + blocks) * 512] = bytes(blocks * 512)
    queue.run(nvme.dataset_management([(8 * MIB // 512, 4 * MIB // 512)]))
    expected[8 * MIB : 9 * MIB] = bytes(MIB)
    # Ceph leaves the data of a small discard, so hosts are promised no zeros.
    assert controller.namespace().dlfeat == 0

    assert ceph.read_image(image) == expected
    for offset in (0, 4 * MIB - 64 * KIB, 8 * MIB):
        assert queue.run(nvme.read(offset // 512, MIB)).data == expected[offset : offset + MIB]
    objects = ceph.run("rbd", "diff", "--whole-object", "--format=json", image)
    assert 2 not in [extent["offset"] // (4 * MIB) for extent in json.loads(objects)]


def fused(queue, lba, expected, data, **options):
    requests = queue.submit_all(nvme.compare_and_write(lba, expected, data, **options))
    return [queue.wait(request).status for request in requests]


@pytest.mark.sanitize
def test_two_gateways_serve_one_disk(ceph, start_gateway, image, attach):
    gateways = start_gateway(), start_gateway()
    cached = {"rbd cache": "true", "rbd_cache_policy": "writeback"}
    controllers = [attach(serve(gateway, image, **cached)) for gateway in gateways]
    one, other = queues = [controller.io_queue() for controller in controllers]
    assert bdev(gateways[0])["uuid"] == bdev(gateways[1])["uuid"]

    for writer, reader in (queues, queues[::-1]) * 2:
        writer.run(nvme.flush())  # Ceph's cache writes through until it has seen one.
        data = nvmf.check_io(writer)
        assert reader.run(nvme.read(0, len(data))).data == data

    # Of two that expect the same, exactly one wins.
    assert controllers[0].identify().fuses == 1
    assert controllers[0].namespace().nacwu == 0
    current = bytes(512)
    for _ in range(20):
        offers = os.urandom(512), os.urandom(512)
        pairs = [
            queue.submit_all(nvme.compare_and_write(9000, current, offer))
            for queue, offer in zip(queues, offers, strict=True)
        ]
        results = [[q.wait(r).status for r in pair] for q, pair in zip(queues, pairs, strict=True)]
        assert sorted(result[0] for result in results) == [0, Status.COMPARE_FAILURE]
        current = offers[results.index([0, 0])]
        assert other.run(nvme.read(9000, 512)).data == current
    assert fused(one, 0, bytes(1024), bytes(1024))[0] == Status.ATOMIC_UNIT_EXCEEDED

    # A gateway's resize, and another client's, reach both.
    assert gateways[0].rpc("bdev_rbd_resize", name="Ceph0", new_size=20) is True
    assert controllers[0].namespace().nsze == 20 * MIB // 512
    assert json.loads(ceph.run("rbd", "info", "--format=json", image))["size"] == 20 * MIB
    wait_until(lambda: controllers[1].namespace().nsze == 20 * MIB // 512)
    ceph.run("rbd", "resize", "--size=24", image)
    wait_until(lambda: all(each.namespace().nsze == 24 * MIB // 512 for each in controllers))
    nvmf.check_io(other, lba=24 * MIB // 512 - 8)
    with pytest.raises(RpcError, match="shrinking would lose data"):
        gateways[1].rpc("bdev_rbd_resize", name="Ceph0", new_size=20)

    ceph.run("rbd", "resize", "--size=8", "--allow-shrink", image)
    wait_until(lambda: "I/O past them fails" in gateways[0].log())
    assert one.execute(nvme.write(8 * MIB // 512 - 1, bytes(1024))).status != 0
    nvmf.check_io(one)


@pytest.mark.parametrize("stripe", [512, 1024])
def test_miscompare_in_small_stripes(ceph, gateway, attach, stripe):
    image = ceph.create_image(options=("--stripe-unit", stripe, "--stripe-count", 2))
    controller = attach(serve(gateway, image))
    queue = controller.io_queue()
    is_offered = stripe >= 1024
    for lba in (0, 1, 3, 8191):
        status = fused(queue, lba, bytes(511) + b"x", bytes(512))[0]
        assert status == (Status.COMPARE_FAILURE if is_offered else Status.INVALID_FIELD)
    assert controller.identify().fuses == is_offered
    nvmf.check_io(queue)


@pytest.mark.sanitize
def test_read_only_bdev_follows_and_keeps_its_image(ceph, gateway, attach):
    image = ceph.create_image(features="layering,exclusive-lock")
    controller = attach(gateway.export(create(gateway, image, read_only=True)))
    queue = controller.io_queue()
    ceph.run("rbd", "resize", "--size=20", image)
    wait_until(lambda: controller.namespace().nsze == 20 * MIB // 512)
    assert queue.run(nvme.read(20 * MIB // 512 - 1, 512)).data == bytes(512)
    queue.run(nvme.flush())
    assert ceph.run("rbd", "lock", "list", image) == b""
    # Its reads would give zeros, and no error.
    with pytest.raises(AssertionError, match="still has watchers"):
        ceph.run("rbd", "rm", image)


def test_reader_needs_no_right_to_write_and_takes_no_lock(ceph, gateway, image, attach):
    journaled = ceph.create_image(features="exclusive-lock,journaling")
    caps = "mon", "profile rbd", "osd", "profile rbd-read-only"
    key = ceph.run("ceph", "auth", "get-or-create-key", "client.reader", *caps).decode().strip()
    options = {"mon_host": ceph.monitor, "keyring": "/dev/null", "key": key}
    names = (
        create(gateway, image, read_only=True, user_id="reader", config=options),
        create(gateway, journaled, read_only=True),
    )
    queue = attach(gateway.export(*names)).io_queue()
    for nsid in (1, 2):
        assert queue.run(nvme.read(0, 512, nsid=nsid)).data == bytes(512)
    assert ceph.run("rbd", "lock", "list", journaled) == b""
    assert gateway.log().count("cannot be watched") == 2


def test_nothing_that_one_process_keeps_is_offered(gateway, image, attach, tmp_path):
    name = create(gateway, image, block_size=4096)
    # What holds for a bdev holds for those on top of it.
    (part,) = gateway.rpc("bdev_split_create", base_bdev=name, split_count=1)
    export = gateway.export(part)
    host = reservations.Host(attach, export, "a")
    controller = host.controller

    def check_namespace():
        namespace = controller.namespace()
        assert (namespace.rescap, namespace.nacwu) == (0, 0)
        for command in (
            reservations.register(1),
            reservations.acquire(1, 1),
            reservations.report(),
        ):
            assert host.status(command) == Status.INVALID_OPCODE
        for feature in (RESERVATION_MASK, RESERVATION_PERSISTENCE):
            for command in (
                nvme.get_feature(feature, nsid=1),
                nvme.set_feature(feature, 0, nsid=1),
            ):
                assert controller.admin.execute(command).status == Status.INVALID_FIELD
        statuses = fused(host.queue, 0, bytes(4096), b"x" * 4096, block_size=4096)
        assert statuses == [Status.INVALID_FIELD] * 2
        assert host.queue.run(nvme.read(0, 4096, block_size=4096)).data == bytes(4096)

    assert not controller.identify().oncs & ONCS_RESERVATIONS
    assert controller.identify().fuses == 0
    check_namespace()
    nvmf.add_namespace(gateway, export, nvmf.add_ram_disk(gateway))
    assert controller.identify().oncs & ONCS_RESERVATIONS
    assert host.status(reservations.register(1, nsid=2)) == 0
    check_namespace()

    gateway.rpc("nvmf_subsystem_remove_ns", nqn=export.nqn, nsid=1)
    with pytest.raises(RpcError, match="give local_reservations"):
        nvmf.add_namespace(gateway, export, part, ptpl_file=str(tmp_path / "file"))
    nvmf.add_namespace(gateway, export, part, local_reservations=True)
    assert controller.namespace().rescap != 0
    assert host.status(reservations.register(1)) == 0
    assert '"local_reservations": true' in json.dumps(
        gateway.rpc("framework_get_config", name="nvmf")
    )


def test_spdks_commands_and_a_saved_configuration(ceph, start_gateway, image, attach, tmp_path):
    gateway, other_image = start_gateway(), ceph.create_image()
    options = {"mon_host": ceph.monitor, "keyring": "/dev/null", "key": ceph.key}
    flags = " ".join(f"--config {name}={value}" for name, value in options.items())
    files = {"config_file": str(ceph.config_file), "key_file": str(ceph.key_file)}
    commands = f"""\
bdev_rbd_register_cluster c1 --user admin --config-file {ceph.config_file} \
--key-file {ceph.key_file} --config-param key={ceph.key}
construct_rbd_bdev {POOL} {image} 4096 -c c1
bdev_rbd_create {POOL} {other_image} 512 --readonly --user admin {flags}
bdev_rbd_resize Ceph0 17
"""
    assert rpc_py(gateway, text=commands).split() == ["c1", "Ceph0", "Ceph1", "true"]
    info = {"cluster_name": "c1", "user_id": "admin", "config_param": {"key": "(hidden)"}, **files}
    assert gateway.rpc("bdev_rbd_get_clusters_info") == [info]
    assert json.loads(rpc_py(gateway, "bdev_rbd_get_clusters_info", "-b", "c1")) == info
    listing = gateway.rpc("bdev_get_bdevs")
    names = {"pool_name": POOL, "rbd_name": image}
    assert listing[0]["driver_specific"] == {"rbd": names | info}
    assert listing[1]["driver_specific"]["rbd"]["config"] == options | {"key": "(hidden)"}
    assert listing[0]["num_blocks"] == 17 * MIB // 4096

    saved = tmp_path / "saved.json"
    saved.write_text(rpc_py(gateway, "save_config"))
    restarted = start_gateway("-c", saved)
    assert restarted.rpc("bdev_get_bdevs") == listing
    assert ceph.key not in gateway.log() + restarted.log()
    controller = attach(restarted.export("Ceph1"))
    queue = controller.io_queue()
    assert controller.namespace().nsattr == 1
    assert queue.execute(nvme.write(0, b"x" * 512)).status == Status.WRITE_PROTECTED
    assert queue.run(nvme.read(0, 512)).data == bytes(512)
    assert restarted.stop() == 0

    gateway.rpc("delete_rbd_bdev", name="Ceph0")
    gateway.rpc("bdev_rbd_delete", name="Ceph1")
    gateway.rpc("bdev_rbd_unregister_cluster", name="c1")
    assert "rbd" not in json.dumps(gateway.rpc("framework_get_config", name="bdev"))
    ceph.run("rbd", "rename", image, f"{image}-renamed")
    (tmp_path / "old.conf").write_text(f"[Ceph]\n  Ceph {POOL} {image}-renamed 4096\n")
    assert bdev(start_gateway("-c", tmp_path / "old.conf"))["uuid"] == listing[0]["uuid"]


@pytest.mark.sanitize
def test_mistakes_are_named(ceph, gateway, image, tmp_path):
    def refused(text, method, **params):
        with pytest.raises(RpcError, match=text) as caught:
            gateway.rpc(f"bdev_rbd_{method}", **params)
        assert secret not in caught.value.message

    secret = new_key()
    refused("no cluster is registered", "get_clusters_info")
    refused("no option 'nonsense'", "register_cluster", name="c", config_param={"nonsense": "1"})
    for key in (secret, f"{secret}!"):
        refused("user_id and the key", "register_cluster", name="c", config_param={"key": key})
    refused("config_param", "register_cluster", name="c", config_param=f"key={secret}")
    refused("config_param", "register_cluster", name="c", config_param={"key": [secret]})
    refused("config_file", "register_cluster", name="c", config_file=str(tmp_path / "absent"))
    refused("cannot read key_file", "register_cluster", name="c", key_file=str(tmp_path / "absent"))
    refused("core mask", "register_cluster", name="c", core_mask="none")
    gateway.rpc("bdev_rbd_register_cluster", name="c")
    refused("registered already", "register_cluster", name="c")

    good = {"pool_name": POOL, "rbd_name": image, "block_size": 512, "cluster_name": "c"}
    refused("no cluster 'd'", "create", **good | {"cluster_name": "d"})
    refused("the pool of image 'absent/", "create", **good | {"pool_name": "absent"})
    refused("open image 'rbd/absent'", "create", **good | {"rbd_name": "absent"})
    refused("1000", "create", **good | {"block_size": 1000})
    ceph.run("rbd", "config", "image", "set", image, "rbd_cache", "true")
    refused("the image sets rbd_cache", "create", **good)
    ceph.run("rbd", "config", "image", "remove", image, "rbd_cache")
    name = gateway.rpc("bdev_rbd_create", **good, read_only=True)
    refused("may be the same disk", "create", **good)
    refused("read-only", "resize", name=name, new_size=32)
    refused("has bdevs", "unregister_cluster", name="c")
    refused("Malloc0", "delete", name=nvmf.add_ram_disk(gateway))
    gateway.rpc("bdev_rbd_delete", name=name)
    gateway.rpc("bdev_rbd_unregister_cluster", name="c")
    assert secret not in gateway.log()


@pytest.mark.skipif(not {0, 1} <= os.sched_getaffinity(0), reason="needs cores 0 and 1")
@pytest.mark.parametrize("mask", [None, "[0]"])
def test_cephs_threads_keep_off_the_reactors_core(gateway, image, attach, mask):
    gateway.rpc("bdev_rbd_register_cluster", name="c", **({"core_mask": mask} if mask else {}))
    nvmf.check_io(attach(gateway.export(create(gateway, image, cluster_name="c"))).io_queue())
    cores = {}
    for task in Path(f"/proc/{gateway.pid}/task").iterdir():
        name = (task / "comm").read_text()
        if name.startswith(("msgr-worker", "io_context_pool", "safe_timer")):
            cores[task.name] = os.sched_getaffinity(int(task.name))
    assert len(cores) > 3
    wanted = {0} if mask else os.sched_getaffinity(0) - {0}
    assert all(each == wanted for each in cores.values()), cores


def test_time_outs_have_defaults_that_the_user_may_change(ceph, gateway):
    address = f"{gateway.socket_path}.ceph"
    options = {"admin_socket": address, "rados_mon_op_timeout": "40"}
    gateway.rpc("bdev_rbd_register_cluster", name="c", config_param=options)
    settings = json.loads(ceph.run("ceph", "--admin-daemon", address, "config", "show"))
    names = "rados_osd_op_timeout", "rados_mon_op_timeout", "client_mount_timeout"
    assert [float(settings[name]) for name in names] == [15, 40, 15]


@pytest.mark.sanitize
def test_write_from_an_outage_never_lands(ceph, start_gateway, image, attach):
    patient, hasty = start_gateway(), start_gateway()
    waits = attach(serve(patient, image, rados_osd_op_timeout="0")).io_queue()
    export = serve(hasty, image, rados_osd_op_timeout="3")
    gives_up = attach(export).io_queue()
    nvmf.add_namespace(hasty, export, nvmf.add_ram_disk(hasty))
    before = nvmf.check_io(waits)

    ceph.stop_osd()
    try:
        delayed = waits.submit(nvme.write(8, b"d" * 512))
        stale = gives_up.submit(nvme.write(0, b"s" * len(before)))
        nvmf.check_io(gives_up, nsid=2)
        assert gives_up.wait(stale).status == HOST_PATH_ERROR
        assert not stale.do_not_retry
    finally:
        ceph.start_osd()
    assert waits.wait(delayed).status == 0
    # Had Ceph kept the write, it would have sent it ahead of this read.
    wait_until(lambda: gives_up.execute(nvme.read(0, 512)).status == 0)
    assert ceph.read_image(image).startswith(before + b"d" * 512)
    assert "timed out" in hasty.log()


def test_no_change_is_answered_before_the_osd_has_it(ceph, gateway, image, attach):
    """That is all there is to Flush and FUA, even if the user asks for Ceph's cache."""
    export = serve(gateway, image, rbd_cache="true", rbd_cache_writethrough_until_flush="false")
    nvmf.add_namespace(gateway, export, nvmf.add_ram_disk(gateway))
    queue = attach(export).io_queue()
    nvmf.check_io(queue)
    changes = [nvme.write(0, bytes(512), fua=True), nvme.write_zeroes(1, 1, fua=True)]
    with ceph.frozen_osd():
        waiting = queue.submit_all([*changes, nvme.write(2, bytes(512)), nvme.flush()])
        for _ in range(20):
            nvmf.check_io(queue, nsid=2)
        assert [request.status for request in waiting] == [None] * len(waiting)
    assert [queue.wait(request).status for request in waiting] == [0] * len(waiting)


def test_full_cluster_refuses_only_what_needs_room(ceph, gateway, start_gateway, image, attach):
    def set_ratios(**ratios):
        for level, ratio in ratios.items():
            ceph.run("ceph", "osd", f"set-{level}-ratio", ratio)

    def append():
        return queue.execute(nvme.write(next(unused), bytes(512))).status

    queue = attach(serve(gateway, image)).io_queue()
    patient = attach(serve(start_gateway(), image, rados_osd_op_timeout="0")).io_queue()
    unused = itertools.count(128 * KIB // 512)
    queue.run(nvme.write(0, os.urandom(128 * KIB)))
    try:
        # Each is a floor for the next.
        set_ratios(nearfull=0.0001, backfillfull=0.0001, full=0.0001)
        wait_until(lambda: append() == Status.CAPACITY_EXCEEDED, 60, what="the pool to fill")
        waiting = patient.submit(nvme.write(4 * MIB // 512, bytes(512)))
        nvmf.check_io(queue)
        queue.run(nvme.flush())
    finally:
        set_ratios(full=0.95, backfillfull=0.9, nearfull=0.85)
    wait_until(lambda: append() == Status.SUCCESS, 60, what="the pool to have room")
    assert patient.wait(waiting).status == Status.SUCCESS


@pytest.mark.sanitize
def test_blocklisted_gateway_sends_hosts_elsewhere(ceph, gateway, image, attach):
    queue = attach(serve(gateway, image)).io_queue()
    before = nvmf.check_io(queue)
    (watcher,) = json.loads(ceph.run("rbd", "status", "--format=json", image))["watchers"]
    ceph.run("ceph", "osd", "blocklist", "add", watcher["address"])
    wait_until(lambda: queue.execute(nvme.read(0, 512)).status == HOST_PATH_ERROR)
    for command in (nvme.write(0, bytes(512)), nvme.write_zeroes(0, 8, deallocate=True)):
        assert queue.execute(command).status == HOST_PATH_ERROR
    assert "blocklisted this client" in gateway.log()
    assert ceph.read_image(image).startswith(before)
    assert gateway.rpc("bdev_rbd_delete", name="Ceph0") is True


def test_hung_cluster_holds_up_nothing_else(ceph, start_gateway, image, attach):
    deleting, stopping = gateways = start_gateway(), start_gateway()
    queues = [attach(serve(each, image, rados_osd_op_timeout="0")).io_queue() for each in gateways]
    other_image = ceph.create_image()
    with (
        socket.create_server(("127.0.0.1", 0)) as silent,
        ThreadPoolExecutor() as pool,
        ceph.frozen_osd(),
    ):
        for queue in queues:
            queue.submit(nvme.write(0, bytes(512)))
            queue.execute(nvme.read(0, 512, nsid=9))  # Its answer shows that the write is in.
        opening = pool.submit(create, deleting, other_image, cluster_name="ceph")
        options = {
            "mon_host": f"v2:127.0.0.1:{silent.getsockname()[1]}",
            "client_mount_timeout": "1",
        }
        connecting = pool.submit(
            deleting.rpc, "bdev_rbd_register_cluster", name="silent", config_param=options
        )
        stopping.process.terminate()
        ram = deleting.export(nvmf.add_ram_disk(deleting), nqn=nvmf.OTHER_NQN)
        nvmf.check_io(attach(ram).io_queue())
        assert deleting.rpc("bdev_rbd_delete", name="Ceph0") is True
        assert stopping.wait() == 0
        with pytest.raises(RpcError, match="timed out; check mon_host"):
            connecting.result()
        assert not opening.done()
    assert opening.result() == "Ceph1"


def test_calls_that_hang_leave_workers_for_files(ceph, gateway, attach, tmp_path):
    serve(gateway, ceph.create_image(), rados_osd_op_timeout="0")
    file = gateway.export(nvmf.add_disk(gateway, "aio", tmp_path), nqn=nvmf.OTHER_NQN)
    queue = attach(file).io_queue()
    tasks = Path(f"/proc/{gateway.pid}/task")
    before = len(list(tasks.iterdir()))
    with ThreadPoolExecutor(SHARED_WORKERS) as pool, ceph.frozen_osd():
        for _ in range(SHARED_WORKERS):
            pool.submit(create, gateway, "absent", cluster_name="ceph")
        wait_until(lambda: len(list(tasks.iterdir())) > before + SHARED_WORKERS - 8)
        for _ in range(20):  # Meanwhile the last calls arrive.
            nvmf.check_io(queue)
            queue.run(nvme.write_zeroes(0, 8))
            queue.run(nvme.flush())


@pytest.mark.sanitize
def test_deletion_under_io_from_two_reactors(ceph, start_gateway, attach):
    image = ceph.create_image(features="layering,exclusive-lock,object-map")
    gateway = start_gateway(cpumask=str(sorted(os.sched_getaffinity(0))[:2]))
    export = gateway.export()
    controller = attach(export)
    queues = [controller.io_queue() for _ in range(4)]
    for _ in range(4):
        name = create(gateway, image)
        nvmf.add_namespace(gateway, export, name)
        data = os.urandom(8 * KIB)
        lbas = [range(i * 4096, (i + 1) * 4096, 128) for i in range(len(queues))]
        batches = [
            queue.submit_all(
                [each for lba in own for each in (nvme.write(lba, data), nvme.read(lba, 32 * KIB))]
            )
            for queue, own in zip(queues, lbas, strict=True)
        ]
        assert queues[0].wait(batches[0][0]).status == 0
        gateway.rpc("bdev_rbd_delete", name=name)
        statuses = [[q.wait(r).status for r in b] for q, b in zip(queues, batches, strict=True)]
        stored = ceph.read_image(image)
        for own, results in zip(lbas, statuses, strict=True):
            for lba, status in zip(own, results[::2], strict=True):
                assert (stored[lba * 512 :][: len(data)] == data) == (status == 0)
    wait_until(lambda: b"Watchers: none" in ceph.run("rbd", "status", image))


@pytest.mark.sanitize
def test_fio_jobs_use_an_image_directly(ceph, image, tmp_path):
    params = {"pool_name": POOL, "rbd_name": image, "block_size": 512}
    config = fio.write_config(tmp_path / "bdev.json", ("bdev_rbd_create", params))
    pattern = fio.Pattern()
    jobs = {f"job{i}": {"offset": i * MIB} for i in range(3)}
    shape = {"rw": "randwrite", "bs": 4 * KIB, "size": MIB, "iodepth": 32}
    fio.run_fio(config, jobs, filename="Ceph0", **shape, **pattern.options).check()
    assert ceph.read_image(image)[: 3 * MIB] == pattern.written(0, 3 * MIB, 4 * KIB)


@pytest.mark.sanitize
def test_an_upgrade_passes_on_the_exclusive_lock_of_the_same_image(ceph, target, attach):
    def listed(*command):
        return json.loads(ceph.run("rbd", *command, image, "--format", "json"))

    image = ceph.create_image(features="layering,exclusive-lock")
    export = serve(target, image)
    first = nvmf.check_io(attach(export).io_queue())
    fail_an_upgrade(target)
    assert len(listed("lock", "list")) == 1
    target.upgrade()
    assert listed("lock", "list") == []
    assert len(listed("status")["watchers"]) == 1
    queue = attach(export).io_queue()
    second = nvmf.check_io(queue, lba=8)
    assert ceph.read_image(image).startswith(first + second)

    ceph.run("rbd", "rename", image, f"{image}-old")
    ceph.run("rbd", "rename", ceph.create_image(), image)
    assert target.start_successor().wait(60) == 1
    assert "'Ceph0' would not have the storage" in target.log()
    assert queue.run(nvme.read(0, len(first))).data == first
