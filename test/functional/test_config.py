"""Loading and saving configurations, in SPDK's JSON and its old INI format."""

import json
import os
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest

from config_files import NQN, as_json, call, disks, line_of, null_disk, saved, write
from harness import RpcError, free_port

HOST = "nqn.2018-09.io.spdk:host1"
DHCHAP = {
    "dhchap_digests": [f"sha{bits}" for bits in (256, 384, 512)],
    "dhchap_dhgroups": ["null"] + [f"ffdhe{bits}" for bits in (2048, 3072, 4096, 6144, 8192)],
}


def stock(method, zero="", false="", /, **params):
    """A call as SPDK saves it, with every default spelt out."""
    unset = dict.fromkeys(zero.split(), 0) | dict.fromkeys(false.split(), False)
    return call(method, **unset, **params)


def stock_tuning():
    sockets = [
        stock(
            "sock_impl_set_options",
            "enable_placement_id zerocopy_threshold tls_version",
            "enable_quickack enable_zerocopy_send_client enable_ktls",
            impl_name=name,
            recv_buf_size=size,
            send_buf_size=size,
            enable_recv_pipe=True,
            enable_zerocopy_send_server=name != "uring",
        )
        for name, size in [("posix", 2 << 20), ("ssl", 4096), ("uring", 2 << 20)]
    ]
    pools = {"small_pool_count": 8192, "large_pool_count": 1024, "enable_numa": False}
    counts = dict.fromkeys(["task_count", "sequence_count", "buf_count"], 2048)
    return {
        "keyring": [],
        "iobuf": [call("iobuf_set_options", small_bufsize=8192, large_bufsize=135168, **pools)],
        "sock": [call("sock_set_default_impl", impl_name="posix"), *sockets],
        "accel": [call("accel_set_options", small_cache_size=128, large_cache_size=16, **counts)],
        "scheduler": [call("framework_set_scheduler", name="static")],
        "fsdev": [call("fsdev_set_opts", fsdev_io_pool_size=65535, fsdev_io_cache_size=256)],
        "iscsi": [
            stock(
                "iscsi_set_options",
                "error_recovery_level chap_group",
                "allow_duplicated_isid disable_chap require_chap mutual_chap",
                node_base="iqn.2016-06.io.spdk",
                max_sessions=128,
                immediate_data=True,
            )
        ],
        "scsi": None,
    }


def stock_bdevs(null_id, malloc_id):
    dif = ("md_size dif_type dif_pi_format", "dif_is_head_of_md")
    size = {"num_blocks": 256, "block_size": 4096, "physical_block_size": 4096}
    hints = (
        " preferred_write_granularity preferred_write_alignment optimal_write_size"
        " preferred_unmap_granularity preferred_unmap_alignment"
    )
    return [
        call(
            "bdev_set_options",
            bdev_io_pool_size=65535,
            bdev_io_cache_size=256,
            bdev_auto_examine=True,
            iobuf_small_cache_size=128,
            iobuf_large_cache_size=16,
        ),
        stock("bdev_raid_set_options", "process_max_bandwidth_mb_sec", process_window_size_kb=1024),
        call("bdev_iscsi_set_options", timeout_sec=30),
        stock(
            "bdev_nvme_set_options",
            "timeout_us timeout_admin_us arbitration_burst low_priority_weight"
            " medium_priority_weight high_priority_weight nvme_ioq_poll_period_us io_queue_requests"
            " transport_ack_timeout ctrlr_loss_timeout_sec reconnect_delay_sec transport_tos"
            " fast_io_fail_timeout_sec rdma_srq_size rdma_max_cq_size rdma_cm_event_timeout_ms"
            " tcp_connect_timeout_ms",
            "disable_auto_failback generate_uuids nvme_error_stat io_path_stat"
            " allow_accel_sequence rdma_umr_per_io enable_flush",
            action_on_timeout="none",
            keep_alive_timeout_ms=10000,
            nvme_adminq_poll_period_us=10000,
            delay_cmd_submit=True,
            transport_retry_count=4,
            bdev_retry_count=3,
            multipath_opts={"policy": "active_passive"},
            **DHCHAP,
        ),
        call("bdev_nvme_set_hotplug", period_us=100000, enable=False),
        stock("bdev_null_create", dif[0] + hints, dif[1], name="Null0", uuid=null_id, **size),
        stock(
            "bdev_malloc_create",
            dif[0] + " optimal_io_boundary",
            dif[1],
            name="Malloc0",
            uuid=malloc_id,
            numa_id=-1,
            **size,
        ),
        call("bdev_wait_for_examine"),
    ]


def stock_nvmf(namespace, address):
    passthru = (
        "identify_ctrlr identify_uuid_list get_log_page get_set_features sanitize"
        " security_send_recv fw_update nvme_mi vendor_specific"
    )
    return [
        call(
            "nvmf_set_config",
            discovery_filter="match_any",
            admin_cmd_passthru=dict.fromkeys(passthru.split(), False),
            dup_host_policy="allow",
            **DHCHAP,
        ),
        call("nvmf_set_max_subsystems", max_subsystems=1024),
        stock("nvmf_set_crdt", "crdt1 crdt2 crdt3"),
        stock(
            "nvmf_create_transport",
            "sock_priority ack_timeout data_wr_pool_size",
            "dif_insert_or_strip zcopy disable_command_passthru",
            trtype="TCP",
            max_queue_depth=128,
            max_io_qpairs_per_ctrlr=127,
            in_capsule_data_size=4096,
            max_io_size=131072,
            max_aq_depth=128,
            iobuf_small_cache_size=2**32 - 1,
            iobuf_large_cache_size=2**32 - 1,
            c2h_success=True,
            abort_timeout_sec=1,
            kas=100,
            min_kato=10000,
        ),
        stock(
            "nvmf_create_subsystem",
            "",
            "ana_reporting passthrough enable_nssr",
            nqn=NQN,
            allow_any_host=True,
            serial_number="S1",
            model_number="SPDK bdev Controller",
            max_namespaces=32,
            min_cntlid=1,
            max_cntlid=65519,
            dmrsl=2097152,
            wzsl=12,
        ),
        call("nvmf_subsystem_add_ns", nqn=NQN, namespace=namespace | {"no_auto_visible": False}),
        call("nvmf_subsystem_add_listener", nqn=NQN, listen_address=address, secure_channel=False),
    ]


def loopback(port):
    return {"trtype": "TCP", "adrfam": "IPv4", "traddr": "127.0.0.1", "trsvcid": str(port)}


def image(tmp_path, name):
    path = tmp_path / name
    path.write_bytes(bytes(1 << 20))
    return str(path)


def subsystem(target):
    return target.rpc("nvmf_get_subsystems", nqn=NQN)[0]


def state(target):
    """All that users and hosts can see of a configuration."""
    bdevs = [{**bdev, "driver_specific": None} for bdev in target.rpc("bdev_get_bdevs")]
    return bdevs, target.rpc("nvmf_get_transports"), target.rpc("nvmf_get_subsystems")


def test_what_a_stock_spdk_saves_loads(start_target, tmp_path):
    null_id, malloc_id = str(uuid.uuid4()), str(uuid.uuid4())
    nguid = uuid.uuid4().hex.upper()
    namespace = {"nsid": 1, "bdev_name": "Malloc0", "nguid": nguid, "uuid": malloc_id}
    address = loopback(free_port())
    text = as_json(
        **stock_tuning(), bdev=stock_bdevs(null_id, malloc_id), nvmf=stock_nvmf(namespace, address)
    )
    target = start_target("--json", write(tmp_path, text))

    ids = {bdev["name"]: bdev["uuid"] for bdev in target.rpc("bdev_get_bdevs")}
    assert ids == {"Null0": null_id, "Malloc0": malloc_id}
    assert namespace.items() <= subsystem(target)["namespaces"][0].items()
    assert address.items() <= subsystem(target)["listen_addresses"][0].items()
    assert "ignoring" not in target.log()
    options = target.rpc("sock_impl_get_options", impl_name="ssl")
    assert options | {"impl_name": "ssl"} == stock_tuning()["sock"][2]["params"]


@pytest.mark.sanitize
def test_saving_and_loading_is_a_fixed_point(start_target, tmp_path):
    remote = start_target()
    remote.rpc("bdev_malloc_create", name="Far", num_blocks=256, block_size=512)
    far = remote.export("Far")
    first = start_target("--wait-for-rpc")
    first.rpc("nvmf_set_max_subsystems", max_subsystems=77)
    first.rpc("bdev_nvme_set_options", keep_alive_timeout_ms=7000)
    first.rpc("framework_start_init")
    first.rpc("bdev_malloc_create", num_blocks=256, block_size=4096)
    for name in ("Null0", "Gone"):
        first.rpc("bdev_null_create", name=name, num_blocks=2048, block_size=512)
    first.rpc("bdev_null_resize", name="Null0", new_size=3)
    first.rpc("bdev_aio_create", name="Aio0", filename=image(tmp_path, "a"), block_size=512)
    first.rpc("bdev_uring_create", name="Uring0", filename=image(tmp_path, "u"), block_size=4096)
    first.rpc("bdev_nvme_attach_controller", name="Nvme0", subnqn=far.nqn, **far.listen_address)
    names = ("Gone", "Malloc0", "Null0", "Aio0", "Uring0", "Nvme0n1")
    first.export(*names, nqn=NQN, max_queue_depth=64)
    first.rpc("nvmf_subsystem_allow_any_host", nqn=NQN, allow_any_host=False)
    for host in (HOST, HOST + "-gone"):
        first.rpc("nvmf_subsystem_add_host", nqn=NQN, host=host)
    dropped = loopback(free_port())
    first.rpc("nvmf_subsystem_add_listener", nqn=NQN, listen_address=dropped)
    first.export(nqn=NQN + "-gone")
    first.rpc("nvmf_subsystem_remove_listener", nqn=NQN, listen_address=dropped)
    first.rpc("nvmf_subsystem_remove_host", nqn=NQN, host=HOST + "-gone")
    first.rpc("nvmf_delete_subsystem", nqn=NQN + "-gone")
    first.rpc("bdev_null_delete", name="Gone")
    before, config = state(first), saved(first)
    assert first.stop() == 0

    text = json.dumps(config)
    assert "gone" not in text.lower()
    assert '"max_subsystems": 77' in text
    assert '"keep_alive_timeout_ms": 7000' in text
    second = start_target("-c", write(tmp_path, text))
    assert saved(second) == config
    assert state(second) == before
    assert [namespace["nsid"] for namespace in subsystem(second)["namespaces"]] == [2, 3, 4, 5, 6]


def test_listeners_are_saved_after_every_disk(target):
    target.export(nqn=NQN)
    target.rpc("bdev_null_create", name="Late", num_blocks=64, block_size=512)
    target.rpc("nvmf_subsystem_add_ns", nqn=NQN, namespace={"bdev_name": "Late"})
    methods = [entry["method"] for entry in target.rpc("framework_get_config", name="nvmf")]
    assert methods[-2:] == ["nvmf_subsystem_add_ns", "nvmf_subsystem_add_listener"]


def test_only_listed_subsystems_can_be_saved(target):
    assert target.rpc("framework_get_subsystems") == [
        {"subsystem": "keyring", "depends_on": []},
        {"subsystem": "bdev", "depends_on": ["keyring"]},
        {"subsystem": "nvmf", "depends_on": ["bdev"]},
        {"subsystem": "vhost_blk", "depends_on": ["bdev"]},
        {"subsystem": "vhost_scsi", "depends_on": ["bdev"]},
        {"subsystem": "iscsi", "depends_on": ["bdev"]},
    ]
    with pytest.raises(RpcError, match="'bdevs'") as error:
        target.rpc("framework_get_config", name="bdevs")
    assert error.value.code == -32602


def test_a_missing_drive_is_only_logged_in_an_ini_file(start_target, tmp_path):
    text = """
        [Nvme]
          TransportID "trtype:pcie traddr:ffff:ff:1f.7" Nvme0
        [Null]
          Dev Small 1
    """
    target = start_target("-c", write(tmp_path, text))

    assert disks(target) == {"Small": (2048, 512)}
    assert "there is no PCI device at ffff:ff:1f.7" in target.log()


@pytest.mark.sanitize
def test_every_ini_section_is_translated(start_target, tmp_path):
    port, namespace_id = free_port(), str(uuid.uuid4())
    # The sections are in the opposite order to that in which they are needed.
    text = f"""
        [Subsystem1]
          Listen TCP 127.0.0.1:{port}
          Namespace Malloc1 0x10 {namespace_id}
          Namespace Small
          Host {HOST}
          NQN {NQN}
          SN SPDK001
          MN "A model"
          MaxNamespaces 20
          AllowAnyHost No
        [Subsystem2]
          NQN {NQN}-open
          AllowAnyHost Yes
        [Transport]
          Type tcp
          MaxQueueDepth 64
          MaxQueuesPerSession 5
          InCapsuleDataSize 8192
          MaxIOSize 65536
          IOUnitSize 8192
          MaxAQDepth 32
          NumSharedBuffers 512
          BufCacheSize 32
          MaxSRQDepth 4096
          C2HSuccess True
          DifInsertOrStrip No
        [Nvmf]
          MaxSubsystems 9
          AcceptorPollRate 10000
        [Split]
        [Null]
          Dev Small 1
        [URING]
          URING {image(tmp_path, "u")} Uring0 512
        [AIO]
          AIO '{image(tmp_path, "a b")}' AIO0 4096
        [Null]
          Dev Large 10240 4096 0 0
        [Malloc]
          NumberOfLuns 2
          LunSizeInMB 2
        [Vmd]
          Enable No
        [Bdev]
          BdevIoPoolSize 65536
    """
    target = start_target("-c", write(tmp_path, text))

    assert disks(target) == {
        "Malloc0": (4096, 512),
        "Malloc1": (4096, 512),
        "Small": (2048, 512),
        "Large": (2621440, 4096),
        "AIO0": (256, 4096),
        "Uring0": (2048, 512),
    }
    transport = {
        "max_queue_depth": 64,
        "max_io_qpairs_per_ctrlr": 4,
        "in_capsule_data_size": 8192,
        "max_io_size": 65536,
        "max_aq_depth": 32,
    }
    assert transport.items() <= target.rpc("nvmf_get_transports")[0].items()
    _, closed, opened = target.rpc("nvmf_get_subsystems")
    settings = {"serial_number": "SPDK001", "model_number": "A model", "max_namespaces": 20}
    assert (
        settings | {"allow_any_host": False, "hosts": [{"nqn": HOST}]}
    ).items() <= closed.items()
    namespaces = {entry["nsid"]: entry for entry in closed["namespaces"]}
    assert (namespaces[1]["bdev_name"], namespaces[16]["uuid"]) == ("Small", namespace_id)
    assert loopback(port).items() <= closed["listen_addresses"][0].items()
    assert (opened["allow_any_host"], opened["namespaces"]) == (True, [])
    assert "ignoring" not in target.log()


@pytest.mark.parametrize("form", ["ini", "json"])
def test_a_host_file_attaches_its_controllers(start_target, tmp_path, form):
    remote = start_target()
    exports = []
    for index in range(2):
        remote.rpc("bdev_null_create", name=f"D{index}", num_blocks=64 << index, block_size=4096)
        exports.append(remote.export(f"D{index}", nqn=f"nqn.2018-09.io.spdk:cnode{index + 1}"))
    ids = [export.listen_address | {"trtype": "tcp", "subnqn": export.nqn} for export in exports]
    if form == "ini":
        text = "[Nvme]\n"
        for index, fields in enumerate(ids):
            pairs = " ".join(f"{key}:{value}" for key, value in fields.items())
            text += f'TransportId "{pairs}" Nvme{index}\n'
        text += f"HostNQN {HOST}\nRetryCount 4\nTimeoutUsec 0\nActionOnTimeout None\n"
        text += "AdminPollRate 100000\nIOPollRate 0\nHotplugPollRate 0\n"
    else:
        method = "bdev_nvme_attach_controller"
        calls = [call(method, name=f"Nvme{i}", hostnqn=HOST, **ids[i]) for i in range(2)]
        text = as_json(bdev=calls)

    host = start_target("-c", write(tmp_path, text))
    assert disks(host) == {"Nvme0n1": (64, 4096), "Nvme1n1": (128, 4096)}
    assert remote.rpc("nvmf_subsystem_get_controllers", nqn=NQN)[0]["hostnqn"] == HOST


CLEAN_JSON = as_json(bdev=[null_disk("a#/*b", num_blocks=2048)])
SPELLINGS = {
    "JSON from Windows": "\ufeff" + CLEAN_JSON.replace("\n", "\r\n"),
    "JSON comments": "// it's\n/* \" */ # \xfc\n" + CLEAN_JSON.replace(",\n", ", // ]\n") + "/**/",
    "JSON batch": as_json(bdev=[[], [null_disk("a#/*b", num_blocks=2048)]]),
    "JSON extras": '{"note": [{}], ' + CLEAN_JSON[1:],
    "JSON alias": CLEAN_JSON.replace("bdev_null_create", "construct_null_bdev"),
    "INI from Windows": "\ufeff[Null]\r\nDev a#/*b \\\r\n 1\r\n",
    "INI case and blanks": "[ NULL ]\r\tdEV\ta#/*b  1 ",
    "INI comments": b"# it's\n; \xfc\n[Null] # one\n  # Dev c 1\nDev a#/*b 1 # MiB\n",
    "INI with equals": "[Null]\nDev = a#/*b 1",
}


@pytest.mark.parametrize("content", SPELLINGS.values(), ids=SPELLINGS)
def test_other_spellings_load_like_a_clean_file(start_target, tmp_path, content):
    target = start_target("-c", write(tmp_path, content))
    assert disks(target) == {"a#/*b": (2048, 512)}
    assert "ignoring" not in target.log()


def test_a_pipe_loads_like_a_file(start_target):
    reader, writer = os.pipe()
    os.write(writer, CLEAN_JSON.encode())
    os.close(writer)
    with os.fdopen(reader) as stdin:
        assert list(disks(start_target("--json", "/dev/stdin", stdin=stdin))) == ["a#/*b"]


def test_thousands_of_calls_load_and_save_in_order(start_target, tmp_path):
    names = [f"Null{index}" for index in range(2000)]
    target = start_target("-c", write(tmp_path, as_json(bdev=[null_disk(n) for n in names])))
    calls = target.rpc("framework_get_config", name="bdev")
    assert [c["params"]["name"] for c in calls if c["method"] == "bdev_null_create"] == names


def test_what_is_passed_over_is_logged(start_target, tmp_path):
    text = "[Global]\nReactorMask 0xF\n[Null]\nDev a 1\nDve b 1\n[Nul]\nDev c 1\n"
    target = start_target("-c", write(tmp_path, text))
    assert list(disks(target)) == ["a"]
    assert "line 2: ignoring ReactorMask in [Global]: choose the cores with -m" in target.log()
    assert "line 5: ignoring Dve in [Null]: no such key" in target.log()
    assert "line 7: ignoring Dev in [Nul]: no such section" in target.log()

    text = as_json(accel=[call("dsa_scan_accel_module")], bdev=[null_disk("a")])
    target = start_target("-c", write(tmp_path, text))
    assert list(disks(target)) == ["a"]
    assert "line 6: ignoring dsa_scan_accel_module" in target.log()


@pytest.mark.sanitize
def test_ignoring_errors_makes_the_other_calls(start_target, tmp_path):
    bad = [call("bdev_unheard_of"), null_disk("b", colour=1), call("bdev_null_delete", name="x")]
    text = as_json(bdev=[null_disk("a"), *bad, null_disk("c")])
    target = start_target("--json", write(tmp_path, text), "--json-ignore-init-errors")
    assert list(disks(target)) == ["a", "c"]
    assert f"line {line_of(text, 'unheard') - 1}: bdev_unheard_of: " in target.log()
    assert target.log().count("carrying on") == len(bad)


@pytest.mark.sanitize
def test_wait_for_rpc_holds_back_the_second_pass(start_target, tmp_path):
    early = call("sock_impl_set_options", impl_name="posix", recv_buf_size=12345)
    text = as_json(bdev=[call("framework_wait_init"), null_disk("a")], sock=[early])
    target = start_target("--wait-for-rpc", "-c", write(tmp_path, text))
    assert target.rpc("sock_impl_get_options", impl_name="posix")["recv_buf_size"] == 12345
    with ThreadPoolExecutor() as pool:
        waiter = pool.submit(lambda: target.rpc("framework_wait_init") and disks(target))
        try:
            with pytest.raises(RpcError) as error:
                disks(target)
            assert error.value.code == -1
            assert not waiter.done()
        finally:
            assert target.rpc("framework_start_init") is True
        assert list(waiter.result()) == ["a"]
    with pytest.raises(RpcError) as error:
        target.rpc("framework_start_init")
    assert error.value.code == -1


def test_a_failure_in_the_held_back_pass_ends_the_target(start_target, tmp_path):
    path = write(tmp_path, as_json(bdev=[call("bdev_null_delete", name="absent")]))
    target = start_target("--wait-for-rpc", "-c", path)
    with pytest.raises((RpcError, ConnectionError)):
        target.rpc("framework_start_init")
    assert target.wait() == 1
    assert f"{path}: line 6: bdev_null_delete: No such device" in target.log()
