"""A JSON-RPC client for nvmf_tgt, or for SPDK."""

import contextlib
import json
import os
import socket
import sys
import time
from collections.abc import Callable, Iterable
from typing import Any, Self

Json = dict[str, Any]

DEFAULT_ADDRESS = "/var/tmp/spdk.sock"
SERVICE_ADDRESS = "/run/keelway/rpc.sock"
ADDRESS_RULE = f"$KEELWAY_SOCKET, else {DEFAULT_ADDRESS} if it exists, else {SERVICE_ADDRESS}"
DEFAULT_PORT = 5260
DEFAULT_TIMEOUT_S = 60.0
RETRY_PAUSE_S = 0.2


class CommandError(Exception):
    """A failure whose text is all that the user needs."""


class ClosedError(CommandError):
    """The target ended the connection before it replied."""


class ConnectError(CommandError):
    """The target was not reached, so nothing was sent. The cause is the system's error."""


class RpcError(CommandError):
    """The target's refusal. Other programs parse its text, which is laid out as SPDK's is."""

    def __init__(self, request: Json, error: Json) -> None:
        shown = {**request.get("params", {}), "method": request["method"], "req_id": request["id"]}
        super().__init__(
            f"request:\n{json.dumps(shown, indent=2)}\n"
            f"Got JSON-RPC error response\nresponse:\n{json.dumps(error, indent=2)}"
        )
        self.code: int = error["code"]
        self.message: str = error["message"]
        self._origin = (request, error)

    def __reduce__(self) -> tuple[type[Self], tuple[Json, Json]]:
        """So that it can be raised in a pool of processes."""
        return type(self), self._origin


def default_address() -> str:
    if chosen := os.environ.get("KEELWAY_SOCKET"):
        return chosen
    try:
        is_ours = os.lstat(DEFAULT_ADDRESS).st_uid == os.geteuid()
    except OSError:
        return SERVICE_ADDRESS
    # Anyone can make it, and would then get the calls and secrets that are meant for the service.
    return DEFAULT_ADDRESS if is_ours or not os.path.exists(SERVICE_ADDRESS) else SERVICE_ADDRESS


def _family(address: str) -> socket.AddressFamily:
    for family in (socket.AF_INET, socket.AF_INET6):
        with contextlib.suppress(OSError):
            socket.inet_pton(family, address)
            return family
    return socket.AF_UNIX


def _is_closed(connection: socket.socket) -> bool:
    connection.setblocking(False)
    try:
        return not connection.recv(1, socket.MSG_PEEK)
    except OSError as error:
        return not isinstance(error, BlockingIOError)


class Client:
    """One connection, made at the first call. An IP address selects TCP, and None the default."""

    def __init__(
        self,
        address: str | None = None,
        *,
        port: int = DEFAULT_PORT,
        timeout_s: float = DEFAULT_TIMEOUT_S,
        retries: int = 0,
        trace: bool = False,
    ) -> None:
        self._address = address
        self._port = port
        self._timeout_s = timeout_s
        self._retries = retries
        self._trace = trace
        self._socket: socket.socket | None = None
        self._last_id = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __getattr__(self, method: str) -> Callable[..., Any]:
        """`client.method(name=value)`, as SPDK's plugins call. None stands for an unset value."""
        if method.startswith("_"):
            raise AttributeError(method)
        return lambda **params: self.call(
            method, {name: value for name, value in params.items() if value is not None}
        )

    @property
    def address(self) -> str:
        # Chosen afresh for each attempt, as a target that is starting has no socket yet.
        return default_address() if self._address is None else self._address

    def close(self) -> None:
        if self._socket:
            self._socket.close()
        self._socket = None

    def call(self, method: str, params: Json | None = None) -> Any:
        request = self._request(method, params)
        reply = self._exchange(request)
        if "error" in reply:
            raise RpcError(request, reply["error"])
        return reply["result"]

    def call_batch(self, calls: Iterable[tuple[str, Json | None]]) -> list[Any]:
        """Returns each call's result or RpcError, in the order of the calls."""
        requests = [self._request(method, params) for method, params in calls]
        replies = self._exchange(requests) if requests else []
        if isinstance(replies, dict):
            raise CommandError(f"The batch was refused: {replies['error']['message']}")
        by_id = {reply["id"]: reply for reply in replies}
        pairs = ((request, by_id[request["id"]]) for request in requests)
        return [
            RpcError(request, reply["error"]) if "error" in reply else reply["result"]
            for request, reply in pairs
        ]

    def _request(self, method: str, params: Json | None) -> Json:
        self._last_id += 1
        request: Json = {"jsonrpc": "2.0", "method": method, "id": self._last_id}
        return request | {"params": params} if params else request

    def _connect(self) -> socket.socket:
        retries = self._retries
        while True:
            address = self.address
            family = _family(address)
            peer = address if family == socket.AF_UNIX else (address, self._port)
            connection = socket.socket(family)
            try:
                connection.settimeout(self._timeout_s)
                connection.connect(peer)
                return connection
            except (OSError, OverflowError) as error:
                connection.close()
                if retries <= 0:
                    remedy = self._remedy(address, error)
                    raise ConnectError(f"Cannot connect to {peer}: {error}. {remedy}") from error
            retries -= 1
            time.sleep(RETRY_PAUSE_S)

    def _remedy(self, address: str, error: Exception) -> str:
        if isinstance(error, PermissionError):
            return "Run this as the target's user, or with sudo."
        if self._address is not None:
            return "Is nvmf_tgt running, and does -s name its socket?"
        if os.environ.get("KEELWAY_SOCKET"):
            return "Is nvmf_tgt running, and does $KEELWAY_SOCKET name its socket?"
        if address == DEFAULT_ADDRESS and os.path.exists(os.path.dirname(SERVICE_ADDRESS)):
            return f"If its target has ended, remove it, or give -s {SERVICE_ADDRESS}."
        return (
            f"No target answers at {DEFAULT_ADDRESS} either. " * (address != DEFAULT_ADDRESS)
            + "Start one with `systemctl start keelway` or `nvmf_tgt`, or name its socket with -s."
        )

    def _exchange(self, message: Json | list[Json]) -> Any:
        # After an upgrade or a restart. Nothing has been sent, so no call can run twice.
        if self._socket and _is_closed(self._socket):
            self.close()
        self._socket = self._socket or self._connect()
        self._show("request", message)
        try:
            self._socket.settimeout(self._timeout_s)
            # A target that turns the request away says why before it closes.
            with contextlib.suppress(BrokenPipeError, ConnectionResetError):
                self._socket.sendall(json.dumps(message).encode())
            reply = json.loads(self._receive_line(self._socket))
        except TimeoutError:
            self.close()
            raise CommandError(
                f"Timeout: no reply within {self._timeout_s:g} s. The call may still take effect; "
                "-t allows more time."
            ) from None
        except OSError:
            self.close()
            raise ClosedError("Connection closed by the target before it replied.") from None
        except ValueError as error:
            self.close()
            raise CommandError(f"{self.address} does not answer in JSON-RPC: {error}") from None
        except BaseException:
            # The reply may yet come, and must not be taken for the next call's.
            self.close()
            raise
        self._show("response", reply)
        return reply

    def _receive_line(self, connection: socket.socket) -> bytearray:
        deadline = time.monotonic() + self._timeout_s
        line = bytearray()
        while not line.endswith(b"\n"):
            connection.settimeout(max(deadline - time.monotonic(), 1e-6))
            if not (data := connection.recv(1 << 16)):
                raise ConnectionResetError
            line += data
        return line

    def _show(self, kind: str, message: object) -> None:
        if self._trace:
            print(f"{kind}:\n{json.dumps(message, indent=2)}", file=sys.stderr)


class DryRunClient(Client):
    """Prints each call in place of making it."""

    def call(self, method: str, params: Json | None = None) -> None:
        print("Request:\n" + json.dumps({"method": method, "params": params or {}}, indent=2))

    def call_batch(self, calls: Iterable[tuple[str, Json | None]]) -> list[Any]:
        for method, params in calls:
            self.call(method, params)
        return []
