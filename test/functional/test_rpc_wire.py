"""The JSON-RPC server as a client meets it: framing, envelopes, limits and slow peers."""

import contextlib
import json
import socket

import pytest

from harness import RpcError, free_port, wait_until

pytestmark = pytest.mark.sanitize

MAX_CONNECTIONS = 256
MAX_REQUEST_BYTES = 1 << 20


class Wire:
    def __init__(self, path):
        self.socket = socket.socket(socket.AF_UNIX)
        self.socket.settimeout(60)
        self.socket.connect(path)
        self.lines = self.socket.makefile("rb")

    def send(self, message):
        self.socket.sendall(message if isinstance(message, bytes) else json.dumps(message).encode())

    def receive(self):
        """None once the target has closed the connection."""
        with contextlib.suppress(ConnectionResetError):
            if line := self.lines.readline():
                return json.loads(line)
        return None

    def ask(self, message):
        with contextlib.suppress(BrokenPipeError, ConnectionResetError):
            self.send(message)
        return self.receive()

    def close(self):
        self.lines.close()
        self.socket.close()


@pytest.fixture
def connect():
    with contextlib.ExitStack() as wires:
        yield lambda target: wires.enter_context(contextlib.closing(Wire(target.socket_path)))


def request(number, method="log_get_level", **params):
    return {"jsonrpc": "2.0", "id": number, "method": method, "params": params}


def test_a_request_ends_where_its_value_ends(target, connect):
    wire = connect(target)
    for byte in json.dumps(request('}"\\{'), indent=2).replace("\n", "\r\n").encode():
        wire.send(bytes([byte]))
    assert wire.lines.readline() == b'{"jsonrpc":"2.0","id":"}\\"\\\\{","result":"NOTICE"}\n'
    for number in (0, -1, 1.5, 2**63, 2**64 - 1):
        assert wire.ask({"method": "log_get_level", "id": number, "params": None})["id"] == number


def test_pipelined_calls_run_in_order_even_if_nothing_is_read_meanwhile(target, connect):
    wire = connect(target)
    levels = ["ERROR", "INFO", "WARNING"] * 3000
    for number, level in enumerate(levels):
        wire.send({"method": "log_set_level", "params": {"level": level}})
        wire.send(request(number))
    wire.socket.shutdown(socket.SHUT_WR)
    replies = [(reply["id"], reply["result"]) for reply in iter(wire.receive, None)]
    assert replies == list(enumerate(levels))


def test_a_call_with_a_numeric_address_is_not_overtaken(target, connect):
    wire = connect(target)
    address = {"trtype": "TCP", "traddr": "127.0.0.2"}
    portals = [{"host": "127.0.0.1", "port": str(free_port())}]
    calls = [
        ("nvmf_discovery_add_referral", {"address": address}),
        ("nvmf_discovery_get_referrals", {}),
        ("nvmf_discovery_remove_referral", {"address": address}),
        ("iscsi_create_portal_group", {"tag": 1, "portals": portals, "wait": True}),
        ("iscsi_delete_portal_group", {"tag": 1}),
    ] * 600
    requests = [request(number, method, **params) for number, (method, params) in enumerate(calls)]
    wire.send("".join(map(json.dumps, requests)).encode())
    replies = [wire.receive() for _ in calls]
    assert [reply for reply in replies if "error" in reply] == []
    assert [reply["id"] for reply in replies] == list(range(len(calls)))


def test_a_batch_gets_one_array_and_only_failed_notifications_are_answered(target, connect):
    wire = connect(target)
    wire.send([{"method": "log_get_level"}, {"method": "log_get_level", "id": None}])
    replies = wire.ask([request(1), {"method": "log_get_level"}, {"method": "nope"}, 5])
    assert [(reply["id"], reply.get("error", {}).get("code")) for reply in replies] == [
        (1, None),
        (None, -32601),
        (None, -32600),
    ]


def test_a_refused_request_changes_nothing_and_the_connection_lives_on(target, connect):
    wire = connect(target)
    good = request(7, "log_set_level", level="ERROR")
    repeated = b'{"id":7,"method":"log_set_level","params":{"level":"INFO","level":"ERROR"}}'
    for message, code, text in [
        ([], -32600, "0 calls"),
        ([{}] * 16385, -32600, "16385 calls"),
        ({"id": 7}, -32600, "method"),
        (good | {"method": 3}, -32600, "method"),
        (good | {"jsonrpc": "1.0"}, -32600, '"1.0"'),
        (good | {"extra": 1}, -32600, "extra"),
        (good | {"id": [1]}, -32600, "id must be"),
        (good | {"params": 3}, -32600, "params"),
        (good | {"method": "log_set_levle"}, -32601, "Method not found"),
        (good | {"method": "x" + "é" * 900}, -32601, "Method not found"),
        (repeated, -32602, "level"),
        (request(7, "log_set_level", level="ERROR", x=1), -32603, "x is 1"),
        (request(7, "log_set_flag", flag="nope"), -32602, 'flag is "nope"'),
    ]:
        error = wire.ask(message)["error"]
        assert (error["code"], error.keys()) == (code, {"code", "message"})
        assert text in error["message"]
    assert wire.ask(request(8))["result"] == "NOTICE"


def test_malformed_json_ends_that_connection_only(target, connect):
    bystander = connect(target)
    for text, cause in [
        (b'{\n "method": nope}', "line 2, column"),
        ("{“method”: 1}".encode(), "line 1, column 2"),
        (b'{"method": "lost quote}\n', "line 1"),
        (b'{"method": "\xff"}', "0xff"),
        (b'{"method": "a\\u0000"}', "line 1"),
        (b"GET / HTTP/1.1\r\n", "line 1, column 1"),
        (b"[" * 33, "deeper than 32"),
        (b'{"method": "' + b"x" * MAX_REQUEST_BYTES, f"longer than {MAX_REQUEST_BYTES}"),
    ]:
        wire = connect(target)
        reply = wire.ask(text)
        assert (reply["id"], reply["error"]["code"]) == (None, -32700)
        assert cause in reply["error"]["message"]
        assert wire.receive() is None
    assert bystander.ask(request(1))["result"] == "NOTICE"


def test_a_request_cut_short_is_reported(target, connect):
    wire = connect(target)
    wire.send(b'{"method": "log_get_level"')
    wire.socket.shutdown(socket.SHUT_WR)
    assert wire.receive()["error"]["code"] == -32700


def test_the_longest_request_is_served(target, connect):
    text = json.dumps(request(1)).encode()
    longest = text[:-1].ljust(MAX_REQUEST_BYTES - 1) + b"}"
    assert connect(target).ask(longest)["result"] == "NOTICE"


def test_clients_that_stall_or_never_read_hold_up_neither_others_nor_the_exit(target, connect):
    connect(target).send(b'{"method": "log_get')
    deaf = connect(target)
    deaf.socket.settimeout(0.5)
    # Without a bound on its backlog the target would take all of this.
    with pytest.raises(TimeoutError):
        deaf.send(json.dumps(request(1, "rpc_get_methods")).encode() * 200_000)
    assert target.rpc("log_get_level") == "NOTICE"
    assert target.stop() == 0
    assert "yet to answer" not in target.log()


def test_connections_beyond_the_limit_are_told_so(target, connect):
    def admitted():
        wire = connect(target)
        return wire if "result" in wire.ask(request(1)) else None

    # The harness's own connection may take a moment to be seen as closed.
    wires = [wait_until(admitted) for _ in range(MAX_CONNECTIONS)]
    assert f"at most {MAX_CONNECTIONS}" in connect(target).receive()["error"]["message"]
    wires[0].close()
    wait_until(admitted, what="the freed place to be given out")


def test_later_requests_overtake_one_that_waits(start_target, connect):
    wire = connect(start_target("--wait-for-rpc"))
    for number in range(20):
        wire.send(request(number, "framework_wait_init"))
    wire.send([request("wait", "framework_wait_init"), request("after")])
    assert wire.ask(request("quick"))["id"] == "quick"

    wire.send(request("start", "framework_start_init"))
    replies = [wire.receive() for _ in range(22)]
    (batch,) = (reply for reply in replies if isinstance(reply, list))
    replies.remove(batch)
    assert {reply["id"]: reply["result"] for reply in batch} == {"wait": True, "after": "NOTICE"}
    assert {reply["id"] for reply in replies if reply["result"]} == {*range(20), "start"}


def test_a_waiting_call_is_answered_at_shutdown(start_target, connect):
    target = start_target("--wait-for-rpc")
    wire = connect(target)
    wire.send(request(1, "framework_wait_init"))
    assert wire.ask(request(2))["id"] == 2
    assert target.stop() == 0
    assert "error" in wire.receive()
    assert "yet to answer" not in target.log()


def test_methods_are_callable_only_in_their_state(start_target):
    target = start_target("--wait-for-rpc")
    for refused, allowed in [
        ("thread_get_stats", "framework_start_init"),
        ("framework_start_init", "thread_get_stats"),
    ]:
        current = target.rpc("rpc_get_methods", current=True)
        assert allowed in current
        assert refused not in current
        with pytest.raises(RpcError, match="framework is initialized") as failure:
            target.rpc(refused)
        assert failure.value.code == -1
        target.rpc(allowed)


def test_aliases_work_and_are_listed_on_request(target):
    assert target.rpc("get_spdk_version")["fields"]["major"] == 26
    assert "get_spdk_version" not in target.rpc("rpc_get_methods")
    assert "get_spdk_version" in target.rpc("rpc_get_methods", include_aliases=True)


def test_a_call_can_be_checked_without_running_it(target):
    assert target.rpc("rpc_check_call", method="log_set_level", params={"level": "ERROR"})
    assert target.rpc("log_get_level") == "NOTICE"
    with pytest.raises(RpcError, match="level is missing"):
        target.rpc("rpc_check_call", method="log_set_level")
