"""--state: calls that wait for something that is missing, while the rest is served."""

import errno
import json
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from config_files import NQN, as_json, call, disks, null_disk, saved
from harness import Export, dhchap, free_port, host, iscsi, wait_until
from harness.ceph import PLUGIN
from harness.metrics import Endpoint
from harness.nvme_tcp import HOST_NQN, CommandError
from harness.nvmf import OTHER_HOST, add_disk, add_namespace, add_ram_disk, check_io, listen
from state_files import call_set

pytest_plugins = ["harness.nvmf_fixtures", "state_files"]
pytestmark = pytest.mark.sanitize

NODE = f"{iscsi.NODE_BASE}:disk1"
ADD_NS = "nvmf_subsystem_add_ns"
LISTEN = "nvmf_subsystem_add_listener"
ADD_LUN = "iscsi_target_node_add_lun"
ADD_TARGET = "vhost_scsi_controller_add_target"
BLK = "vhost_create_blk_controller"
USERS = ["bdev_set_qos_limit", ADD_NS, "nvmf_ns_add_host", BLK, ADD_TARGET, ADD_LUN]


def use_parts_of(target, base):
    """Gives a part of the disk to every front end, before a RAM disk where there is room."""
    parts = target.rpc("bdev_split_create", base_bdev=base, split_count=4)
    target.rpc("bdev_set_qos_limit", name=parts[0], rw_ios_per_sec=20000)
    export = target.export(nqn=NQN)
    add_namespace(target, export, parts[0], no_auto_visible=True)
    target.rpc("nvmf_ns_add_host", nqn=NQN, nsid=1, host=HOST_NQN)
    add_namespace(target, export, add_ram_disk(target, "Ram"))
    target.rpc(BLK, ctrlr="blk", dev_name=parts[1])
    target.rpc("vhost_create_scsi_controller", ctrlr="scsi")
    target.rpc(ADD_TARGET, ctrlr="scsi", scsi_target_num=0, bdev_name=parts[2])
    iscsi.export(target, parts[3], add_ram_disk(target, "Lun"))
    return export


def luns(state):
    return sorted(lun["lun_id"] for lun in state.rpc("iscsi_get_target_nodes")[0]["luns"])


def unordered(document):
    """A LUN that comes back is the last of its node."""
    for each in document["subsystems"][-1]["config"]:
        each["params"].get("luns", []).sort(key=lambda lun: lun["lun_id"])
    return call_set(document)


@pytest.fixture
def lacking(state, tmp_path):
    """Restarted while the file of the bdev File is called `away`."""
    target = state.start()
    state.export = use_parts_of(target, add_disk(target, "aio", tmp_path, "File"))
    state.whole = saved(target)
    (tmp_path / "File").rename(tmp_path / "away")
    state.crash()
    return state


def test_the_rest_is_served_and_nothing_is_lost(lacking, attach, tmp_path):
    assert lacking.kept() == ["bdev_aio_create", "bdev_split_create", *USERS]
    reasons = [each["reason"] for each in lacking.rpc("state_get_kept_calls")]
    assert str(tmp_path / "File") in reasons[0]
    assert reasons[0] in lacking.target.log()
    assert reasons[1] == "it needs bdev File, from kept call 1"
    assert "bdev_aio_create" in json.dumps(saved(lacking.target))
    controller = attach(lacking.export)
    assert controller.namespaces() == [2]
    check_io(controller.io_queue(), nsid=2)
    assert luns(lacking) == [1]

    lacking.restart()
    assert len(lacking.rpc("state_retry_kept_calls")) == len(reasons)
    (tmp_path / "away").rename(tmp_path / "File")
    assert unordered(saved(lacking.crash())) == unordered(lacking.whole)


def test_the_metrics_count_them(lacking):
    endpoint = Endpoint()
    lacking.crash(*endpoint.option)
    assert endpoint.scrape()("state_kept_calls") == len(USERS) + 2


def test_retry(lacking, attach, tmp_path):
    (tmp_path / "away").rename(tmp_path / "File")
    assert lacking.rpc("state_retry_kept_calls") == []
    check_io(attach(lacking.export).io_queue(), nsid=1)
    assert unordered(saved(lacking.target)) == unordered(lacking.whole)
    assert unordered(saved(lacking.crash())) == unordered(lacking.whole)
    assert lacking.kept() == []


def test_names_and_numbers_are_reserved(lacking):
    for name in "ABC":
        lacking.add_null(name)
    for method, params in [
        ("bdev_null_create", null_disk("File")["params"]),
        ("bdev_null_create", null_disk("Filep0")["params"]),
        (ADD_NS, {"nqn": NQN, "namespace": {"bdev_name": "A", "nsid": 1}}),
        (BLK, {"ctrlr": "blk", "dev_name": "A"}),
        (ADD_TARGET, {"ctrlr": "scsi", "scsi_target_num": 0, "bdev_name": "A"}),
        (ADD_LUN, {"name": NODE, "lun_id": 0, "bdev_name": "A"}),
    ]:
        error = lacking.error(method, **params)
        assert (error.code, "reserved by kept call" in error.message) == (-errno.EEXIST, True)
    assert add_namespace(lacking.target, lacking.export, "A") == 3
    assert lacking.rpc(ADD_TARGET, ctrlr="scsi", scsi_target_num=-1, bdev_name="B") == 1
    lacking.rpc(ADD_LUN, name=NODE, bdev_name="C")
    assert luns(lacking) == [1, 2]


def test_forgetting_takes_the_calls_that_need_it(lacking):
    kept = lacking.rpc("state_get_kept_calls")
    assert lacking.error("state_forget_kept_call", id=999).code == -errno.ENOENT
    assert lacking.rpc("state_forget_kept_call", id=kept[3]["id"]) == kept[3:5]
    assert lacking.error("bdev_malloc_delete", name="File").code == -errno.ENODEV
    assert lacking.rpc("bdev_aio_delete", name="File")
    assert lacking.kept() == []
    lacking.add_null("File")
    assert list(disks(lacking.crash())) == ["Ram", "Lun", "File"]
    assert lacking.kept() == []


def test_a_namesake_inherits_no_kept_call(lacking, tmp_path):
    lacking.rpc("nvmf_delete_subsystem", nqn=NQN)
    lacking.rpc("nvmf_create_subsystem", nqn=NQN)
    lacking.rpc("iscsi_delete_target_node", name=NODE.upper())
    for name in ("blk", "scsi"):
        lacking.rpc("vhost_delete_controller", ctrlr=name)
    assert lacking.kept() == ["bdev_aio_create", "bdev_split_create", "bdev_set_qos_limit"]
    (tmp_path / "away").rename(tmp_path / "File")
    assert lacking.crash().rpc("nvmf_get_subsystems", nqn=NQN)[0]["namespaces"] == []


@pytest.mark.parametrize(("name", "longer"), [("backup", "backup2"), ("lu", "lun0")])
def test_a_similar_name_is_another_disk(state, tmp_path, name, longer):
    def start_without(missing):
        (tmp_path / missing).rename(tmp_path / "away")
        state.crash()
        (tmp_path / "away").rename(tmp_path / missing)

    target = state.start()
    target.export(*(add_disk(target, "aio", tmp_path, each) for each in (name, longer)))
    start_without(name)
    assert state.kept() == ["bdev_aio_create", ADD_NS]
    start_without(longer)
    state.rpc("bdev_aio_delete", name=name)
    assert state.kept() == ["bdev_aio_create", ADD_NS]


@pytest.mark.parametrize("missing", ["disk", "ptpl"])
def test_a_deleted_disk_takes_the_kept_calls_above_its_stack(state, tmp_path, missing):
    """The stack stays, and would give the namespace's identity to the next disk of that name."""
    (tmp_path / "disk").write_bytes(bytes(8192))
    (tmp_path / "ptpl").mkdir()
    state.start().export(nqn=NQN)
    state.rpc("bdev_error_create", base_name="Diskp0")
    state.rpc("bdev_split_create", base_bdev="Disk", split_count=2)
    state.rpc("bdev_aio_create", name="Disk", filename=tmp_path / "disk", block_size=512)
    namespace = {"bdev_name": "EE_Diskp0", "ptpl_file": tmp_path / "ptpl/file"}
    state.rpc(ADD_NS, nqn=NQN, namespace=namespace)
    (tmp_path / missing).rename(tmp_path / "away")
    state.crash()
    assert ADD_NS in state.kept()
    state.rpc("bdev_aio_delete", name="Disk")
    assert state.kept() == []


def test_a_call_that_is_being_made_is_not_forgotten(state, closing):
    port = free_port()
    address = Export(NQN, "127.0.0.1", port).listen_address
    attach = call("bdev_nvme_attach_controller", name="Far", subnqn=NQN, **address)
    state.path.write_text(as_json(bdev=[attach]))
    state.start()
    slow = closing(socket.create_server(("127.0.0.1", port)))
    slow.settimeout(30)
    with ThreadPoolExecutor() as pool:
        retry = pool.submit(state.rpc, "state_retry_kept_calls")
        with slow.accept()[0], slow:
            assert state.error("state_forget_kept_call", id=1).code == -errno.EBUSY
    assert state.rpc("state_forget_kept_call", id=1) == retry.result()


def test_a_node_keeps_a_name_that_is_not_an_iqn(state, tmp_path):
    state.start("--wait-for-rpc")
    state.rpc("iscsi_set_options", node_base="storage")
    state.rpc("framework_start_init")
    luns = [{"bdev_name": add_disk(state.target, "aio", tmp_path, "File"), "lun_id": 0}]
    params = {"alias_name": "a", "luns": luns, "pg_ig_maps": [], "queue_depth": 8}
    state.rpc("iscsi_create_target_node", name="disk1", **params)
    (tmp_path / "File").unlink()
    (node,) = state.crash().rpc("iscsi_get_target_nodes")
    assert node["name"] == "storage:disk1"
    assert state.kept() == ["bdev_aio_create", ADD_LUN]


def test_hosts_wait_while_every_disk_is_missing(state, attach, tmp_path):
    target = state.start()
    names = [add_disk(target, "aio", tmp_path, name) for name in "ABCD"]
    back, replaced, given_up = (target.export(name, nqn=f"{NQN}-{name}") for name in names[:3])
    neighbour = target.export(add_ram_disk(target), nqn=NQN, port=back.port)
    node = iscsi.export(target, names[3])
    for name in names:
        (tmp_path / name).rename(tmp_path / f"{name}.away")
    state.crash().upgrade()
    assert state.kept().count(LISTEN) == 3
    for export in (replaced, given_up):
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection((export.address, export.port))
    check_io(attach(neighbour).io_queue())
    with pytest.raises(CommandError) as caught:
        attach(back)
    assert not caught.value.do_not_retry
    with iscsi.Initiator(node) as session, pytest.raises(iscsi.LoginError, match="0x0301"):
        session.login()

    add_namespace(state.target, replaced, state.add_null("New"))
    assert attach(replaced).namespaces() == [2]
    state.rpc("bdev_aio_delete", name="C")
    assert attach(given_up).namespaces() == []
    for name in "ABD":
        (tmp_path / f"{name}.away").rename(tmp_path / name)
    assert state.rpc("state_retry_kept_calls") == []
    check_io(attach(back).io_queue())
    with iscsi.Initiator(node) as session:
        session.login().ready(0)


def test_a_missing_key_shuts_its_host_out(state, attach, tmp_path):
    target = state.start()
    export = target.export(add_ram_disk(target))
    key = dhchap.Key(1)
    name = dhchap.add_key(target, tmp_path, key)
    target.rpc("nvmf_subsystem_add_host", nqn=export.nqn, host=HOST_NQN, dhchap_key=name)
    (tmp_path / name).rename(tmp_path / "away")
    state.crash()
    assert state.kept() == ["keyring_file_add_key", "nvmf_subsystem_add_host"]
    # The subsystem is open to any host, and this one must still not get in without its key.
    with pytest.raises(CommandError) as caught:
        attach(export)
    # Linux would never try again.
    assert not caught.value.do_not_retry
    check_io(attach(export, hostnqn=OTHER_HOST).io_queue())
    (tmp_path / "away").rename(tmp_path / name)
    assert state.rpc("state_retry_kept_calls") == []
    dhchap.Host(HOST_NQN, export.nqn, key, None).run(attach(export, enable=False).admin)


def test_a_removed_host_does_not_come_back(state):
    add_host = call("nvmf_subsystem_add_host", nqn=NQN, host=HOST_NQN, dhchap_key="absent")
    state.path.write_text(as_json(nvmf=[call("nvmf_create_subsystem", nqn=NQN), add_host]))
    state.start()
    assert state.kept() == ["nvmf_subsystem_add_host"]
    assert state.rpc("nvmf_subsystem_remove_host", nqn=NQN, host=HOST_NQN)
    assert HOST_NQN not in json.dumps(saved(state.crash()))


def test_a_failed_option_stops_the_start(state, tmp_path):
    state.path.write_text(as_json(bdev=[call("scsi_set_ptpl_dir", path=str(tmp_path / "absent"))]))
    assert "scsi_set_ptpl_dir" in state.refusal()


def test_an_address_that_is_not_free(state, attach):
    target = state.start()
    export = target.export(add_ram_disk(target))
    other = listen(target, Export(export.nqn, export.address, free_port()))
    target.kill()
    with socket.create_server((export.address, export.port)):
        state.start()
    assert state.kept() == [LISTEN]
    check_io(attach(other).io_queue())
    assert state.rpc("state_retry_kept_calls") == []
    check_io(attach(export).io_queue())


def test_absent_plugins_and_drives(state):
    missing = [
        call("bdev_absent_create", name="Plugged", size=2**64 - 1),
        call("bdev_nvme_attach_controller", name="Drive", trtype="PCIe", traddr="ffff:ff:1f.7"),
    ]
    state.path.write_text(as_json(bdev=[*missing, null_disk("A")]))
    state.start().upgrade()
    assert list(disks(state.restart())) == ["A"]
    kept = state.rpc("state_get_kept_calls")
    assert [call(each["method"], **each["params"]) for each in kept] == missing
    for name in ("Plugged", "Driven1"):
        assert "reserved" in state.error("bdev_null_create", **null_disk(name)["params"]).message


@pytest.mark.skipif(not PLUGIN.exists(), reason="built without librbd")
def test_an_unreachable_ceph(state, closing):
    silent = closing(socket.create_server(("127.0.0.1", 0)))
    config = {"mon_host": f"v2:127.0.0.1:{silent.getsockname()[1]}", "keyring": "/dev/null"}
    config["client_mount_timeout"] = "1"
    image = call(
        "bdev_rbd_create", name="Ceph0", pool_name="p", rbd_name="i", block_size=512, config=config
    )
    state.path.write_text(as_json(bdev=[image, null_disk("A")]))
    assert list(disks(state.start())) == ["A"]
    (kept,) = state.rpc("state_get_kept_calls")
    assert kept["params"] == image["params"]
    assert "check mon_host" in kept["reason"]


@pytest.fixture
def remote(target):
    return target.export(add_ram_disk(target, "Far"))


def test_an_unreachable_target(state, target, remote, attach):
    host.attach(state.start(), remote)
    export = state.target.export("Nvme0n1", nqn=NQN)
    state.target.kill()
    address = {"nqn": remote.nqn, "listen_address": remote.listen_address}
    target.rpc("nvmf_subsystem_remove_listener", **address)
    state.start()
    assert state.kept() == ["bdev_nvme_attach_controller", ADD_NS, LISTEN]
    listen(target, remote)
    assert state.rpc("state_retry_kept_calls") == []
    check_io(attach(export).io_queue())


def test_a_disk_that_vanishes_stays_wanted_and_no_other_takes_its_place(
    state, target, remote, attach
):
    def put_in_place(name):
        target.rpc("nvmf_subsystem_remove_ns", nqn=remote.nqn, nsid=1)
        wait_until(lambda: "Nvme0n1" not in disks(state.target))
        add_namespace(target, remote, name, nsid=1)
        wait_until(lambda: "Nvme0n1" in disks(state.target))

    host.attach(state.start(), remote)
    export = use_parts_of(state.target, "Nvme0n1")
    whole = unordered(saved(state.target))
    add_ram_disk(target, "Other")
    put_in_place("Other")
    assert sorted(state.kept()) == sorted(USERS)
    assert len(state.rpc("state_retry_kept_calls")) == len(USERS)
    put_in_place("Far")
    assert state.rpc("state_retry_kept_calls") == []
    assert unordered(saved(state.target)) == whole

    put_in_place("Other")
    state.crash()
    assert sorted(state.kept()) == sorted(USERS)
    assert attach(export).namespaces() == [2]
    put_in_place("Far")
    assert unordered(saved(state.crash())) == whole


def test_a_base_that_comes_late_is_saved_by_uuid(state, target, remote):
    host.attach(state.start(), remote)
    state.rpc("bdev_error_create", base_name="Nvme0n2")
    add_namespace(target, remote, add_ram_disk(target, "Late"))
    uuid = target.rpc("bdev_get_bdevs", name="Late")[0]["uuid"]
    wait_until(lambda: uuid.encode() in state.journal.read_bytes(), what="a save without a call")


def test_a_disk_that_is_detached_is_not_kept(state, remote):
    host.attach(state.start(), remote)
    state.target.export("Nvme0n1", nqn=NQN)
    state.rpc("bdev_nvme_detach_controller", name="Nvme0")
    assert state.kept() == []
    assert ADD_NS not in json.dumps(saved(state.crash()))
