"""SPDK's iSCSI configuration files: INI, saved JSON, and the file of CHAP secrets."""

import pytest

from config_files import as_json, call, null_disk, refusal, saved, write
from harness import RpcError, free_port
from harness.iscsi import DIGESTS, NODE_BASE, Chap, Initiator, LoginError, Node, discover

pytestmark = pytest.mark.sanitize

CHAP = Chap("user", "a secret; #1", "target", "the-target-secret")
AUTH_FILE = f"""
[Global]
  Comment "not a group"
[AuthGroup7]
  Comment "Two users"
  Auth "{CHAP.user}" "{CHAP.secret}" {CHAP.muser} {CHAP.msecret}
  Auth other other-secret
  stray-secret
[AuthGroup8]
  Auth third third-secret
"""
NO_CHAP = {"disable_chap": False, "require_chap": False, "mutual_chap": False, "chap_group": 0}


@pytest.fixture
def auth_file(tmp_path):
    path = tmp_path / "auth.conf"
    path.write_text(AUTH_FILE)
    return str(path)


def start_from(start_target, path):
    target = start_target("-c", str(path))
    target.rpc("framework_wait_init")
    return target


def test_an_ini_file_serves_its_disks(start_target, tmp_path, auth_file):
    node = Node("iqn.2020-07.example:disk1", "127.0.0.1", free_port())
    second_port = free_port()
    text = f"""
        [TargetNode1]
          TargetName disk1
          TargetAlias "Data Disk1"
          Mapping PortalGroup3 InitiatorGroup2
          AuthMethod CHAP Mutual
          AuthGroup AuthGroup7
          UseDigest Header Data
          LUN0 Malloc0
          LUN12 Malloc1
          QueueDepth 16
        [TargetNode2]
          TargetName iqn.2020-07.other:bare
          Mapping PortalGroup3 InitiatorGroup2
          AuthMethod None
          AuthGroup None
          UseDigest Auto
          LUN0 Malloc2
        [iSCSI]
          NodeBase "iqn.2020-07.example"
          AuthFile {auth_file}
          Timeout 31
          MaxQueueDepth 32
          DiscoveryAuthMethod CHAP
          DiscoveryAuthGroup AuthGroup8
          ErrorRecoveryLevel 0
        [PortalGroup3]
          Portal DA1 {node.portal}
          Portal DA2 127.0.0.1:{second_port}@0x1
        [InitiatorGroup2]
          InitiatorName !iqn.2020-07.example:banned
          InitiatorName ANY
          Netmask 127.0.0.0/24
        [Malloc]
          NumberOfLuns 3
          LunSizeInMB 1
    """
    target = start_from(start_target, write(tmp_path, text))
    maps = [{"pg_tag": 3, "ig_tag": 2}]
    full, bare = target.rpc("iscsi_get_target_nodes")
    assert full == NO_CHAP | {
        "name": node.name,
        "alias_name": "Data Disk1",
        "pg_ig_maps": maps,
        "luns": [{"bdev_name": "Malloc0", "lun_id": 0}, {"bdev_name": "Malloc1", "lun_id": 12}],
        "queue_depth": 16,
        "require_chap": True,
        "mutual_chap": True,
        "chap_group": 7,
        "header_digest": True,
        "data_digest": True,
    }
    assert (bare["disable_chap"], bare["data_digest"], bare["queue_depth"]) == (True, False, 32)
    assert target.rpc("iscsi_get_options")["nop_timeout"] == 31
    portals = [f"{node.portal},3", f"127.0.0.1:{second_port},3"]
    third = Chap("third", "third-secret")
    assert discover(node, third) == {node.name: portals, bare["name"]: portals}
    assert discover(node, third, name="iqn.2020-07.example:banned") == {}
    with pytest.raises(LoginError):
        discover(node)
    with Initiator(node).login(CHAP, **DIGESTS) as session:
        session.ready(12)
        session.write(0, b"a" * 512, lun=12)
        assert session.read(0, 1, lun=12) == b"a" * 512
    assert "auth.conf: line 8: ignoring a line" in target.log()
    assert "-secret" not in target.log()


NODE = "[TargetNode1]\nTargetName a\nMapping PortalGroup1 InitiatorGroup1\n"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[PortalGroup]\nPortal A 127.0.0.1", "line 1: 'PortalGroup' is not PortalGroup and a"),
        ("[PortalGroup1]\nPortal A ::1:3260", "line 2, column 10: Portal: '::1:3260' is not"),
        ("[InitiatorGroup1]\nInitiatorName ANY", "line 1: [InitiatorGroup1] has no Netmask"),
        ("[AuthGroup1]\nAuth hidden", "line 2, column 1: Auth: a value is missing"),
        (NODE, "line 1: [TargetNode1] has no LUN0"),
        (NODE + "LUN0 a\nAuthMethod CHAPS", "line 5, column 12: AuthMethod: 'CHAPS' is not"),
        (NODE + "Mapping InitiatorGroup1 PortalGroup1", "line 4, column 9: Mapping: 'Initiator"),
    ],
)
def test_a_mistake_in_an_ini_file_is_placed(tmp_path, text, message):
    log = refusal(tmp_path, write(tmp_path, text))
    assert message in log
    assert "hidden" not in log


def test_a_file_as_spdk_saves_it_loads(start_target, tmp_path, auth_file):
    """The calls, their order and their parameters are those of spdk_iscsi_config_json()."""
    node = Node(f"{NODE_BASE}:disk1", "127.0.0.1", free_port())
    options = NO_CHAP | {
        "auth_file": auth_file,
        "node_base": NODE_BASE,
        "max_sessions": 65535,
        "max_connections_per_session": 2,
        "max_queue_depth": 64,
        "default_time2wait": 2,
        "default_time2retain": 20,
        "first_burst_length": 8192,
        "immediate_data": True,
        "allow_duplicated_isid": False,
        "error_recovery_level": 0,
        "nop_timeout": 60,
        "nop_in_interval": 30,
        "max_large_datain_per_connection": 64,
        "max_r2t_per_connection": 4,
        "pdu_pool_size": 36864,
        "immediate_data_pool_size": 16384,
        "data_out_pool_size": 2048,
    }
    portals = [{"host": node.address, "port": str(node.port)}]
    described = NO_CHAP | {
        "name": node.name,
        "alias_name": "one",
        "pg_ig_maps": [{"pg_tag": 1, "ig_tag": 2}],
        "luns": [{"bdev_name": "Null0", "lun_id": 0}],
        "queue_depth": 64,
        "require_chap": True,
        "chap_group": 7,
        "header_digest": False,
        "data_digest": False,
    }
    calls = [
        call("iscsi_set_options", **options),
        call("iscsi_create_portal_group", tag=1, portals=portals, private=False),
        call("iscsi_create_initiator_group", tag=2, initiators=["ANY"], netmasks=["ANY"]),
        call("iscsi_create_target_node", **described),
        call("iscsi_create_auth_group", tag=7, secrets=[CHAP.entry]),
    ]
    text = as_json(bdev=[null_disk("Null0")], scsi=None, iscsi=calls)
    target = start_from(start_target, write(tmp_path, text))
    assert target.rpc("iscsi_get_target_nodes") == [described]
    Initiator(node).login(CHAP).close()
    with pytest.raises(LoginError):
        Initiator(node).login(Chap("other", "other-secret"))

    # Only a group of the file gives way, and only to a sound one.
    groups = target.rpc("iscsi_get_auth_groups")
    for tag, secrets in ((7, []), (8, [CHAP.entry] * 2)):
        with pytest.raises(RpcError, match="already exists"):
            target.rpc("iscsi_create_auth_group", tag=tag, secrets=secrets)
    assert target.rpc("iscsi_get_auth_groups") == groups

    # A group that was deleted must not come back from the file.
    target.rpc("iscsi_delete_auth_group", tag=8)
    ours = {entry["subsystem"]: entry["config"] for entry in saved(target)["subsystems"]}
    assert target.stop() == 0
    again = start_from(start_target, write(tmp_path, as_json(**ours)))
    assert again.rpc("iscsi_get_auth_groups") == [{"tag": 7, "secrets": [CHAP.entry]}]


def test_an_auth_file_may_be_missing_but_not_wrong(start_target, tmp_path):
    target = start_target("--wait-for-rpc")
    path = tmp_path / "auth.conf"
    target.rpc("iscsi_set_options", auth_file=str(path))
    assert f"{path} does not exist" in target.log()
    for lines in ("Auth a hidden\nAuth a hidden", "Auth a hidden b", "Auth a " + "hidden" * 50):
        path.write_text(f"[AuthGroup1]\nAuth a b\n[AuthGroup2]\n{lines}")
        with pytest.raises(RpcError, match=r"auth\.conf: line 3") as failure:
            target.rpc("iscsi_set_options", auth_file=str(path))
        assert "hidden" not in failure.value.message
    target.rpc("framework_start_init")
    assert target.rpc("iscsi_get_auth_groups") == []
