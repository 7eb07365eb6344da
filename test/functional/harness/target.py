"""A real nvmf_tgt process, and its JSON-RPC socket."""

import json
import os
import shutil
import socket
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

from . import sanitizers
from .paths import BUILD
from .ports import free_port
from .waiting import wait_until

DEFAULT_NQN = "nqn.2016-06.io.spdk:cnode1"
RPC_TIMEOUT_S = 60
STOP_TIMEOUT_S = 30
UPGRADE_TIMEOUT_S = 60


class RpcError(Exception):
    def __init__(self, method, code, message):
        super().__init__(f"{method}: {message} ({code})")
        self.code = code
        self.message = message


@dataclass(frozen=True)
class Export:
    nqn: str
    address: str
    port: int
    trtype: str = "TCP"

    @property
    def adrfam(self):
        return "IPv6" if ":" in self.address else "IPv4"

    @property
    def listen_address(self):
        """The address as the RPC methods take it."""
        return {
            "trtype": self.trtype,
            "adrfam": self.adrfam,
            "traddr": self.address,
            "trsvcid": str(self.port),
        }


class Target:
    """Get one from the `start_target` or `target` fixture, which also checks how it ends."""

    def __init__(
        self, *args, cpumask="0x1", launcher=(), program=BUILD / "app/nvmf_tgt", **popen_options
    ):
        # Not under tmp_path, which can be longer than a socket's path may be.
        self._directory = Path(tempfile.mkdtemp(prefix="keelway-"))
        if "user" in popen_options:
            shutil.chown(self._directory, popen_options["user"])
        self.socket_path = str(self._directory / "rpc.sock")
        self._log_path = self._directory / "stderr"
        self._waits_for_rpc = "--wait-for-rpc" in args
        self._end_was_seen = False
        cores = ["-m", cpumask] if cpumask else []
        self._command = [*launcher, program, "-r", self.socket_path, *cores, *map(str, args)]
        self._popen_options = popen_options
        self.process = self._launch()
        self.pid = self.process.pid

    def _launch(self, *more_args, **popen_options):
        with self._log_path.open("ab") as log:
            streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
            options = streams | self._popen_options | popen_options
            return subprocess.Popen([*self._command, *map(str, more_args)], **options)

    def start_successor(self, *more_args, **popen_options):
        """Runs the same command with --takeover. It shares the log, and is the caller's to end."""
        return self._launch("--takeover", *more_args, **popen_options)

    def upgrade(self, *more_args, **popen_options):
        """Has a new process take over. From then on this object stands for that one."""
        successor = self.start_successor(*more_args, **popen_options)
        old = self.process
        try:
            wait_until(
                lambda: old.poll() is not None or successor.poll() is not None,
                UPGRADE_TIMEOUT_S,
                what="the old process to exit",
            )
            assert successor.poll() is None, f"the takeover failed:\n{self.log()}"
        except BaseException:
            successor.kill()
            successor.wait()
            raise
        self.process = successor
        self.pid = successor.pid
        assert old.poll() == 0, f"the old process exited with {old.poll()}:\n{self.log()}"
        self.wait_ready()

    def wait_ready(self, timeout=30):
        wait_until(self._answers, timeout, what="nvmf_tgt to answer on its socket")

    def _answers(self):
        if self.process.poll() is not None:
            raise AssertionError(f"nvmf_tgt exited with {self.wait()} at start:\n{self.log()}")
        try:
            return self.rpc("rpc_get_methods" if self._waits_for_rpc else "framework_wait_init")
        except (FileNotFoundError, ConnectionError):
            return False

    def rpc(self, method, /, **params):
        """Returns the result. Each call has its own connection, so threads may share a Target."""
        request = {"jsonrpc": "2.0", "id": 1, "method": method}
        if params:
            request["params"] = params
        line = self._exchange(json.dumps(request, default=str).encode())
        if not line:
            raise ConnectionResetError(f"nvmf_tgt closed the socket without answering {method}")
        reply = json.loads(line)
        if "error" in reply:
            raise RpcError(method, reply["error"]["code"], reply["error"]["message"])
        return reply["result"]

    def _exchange(self, request):
        with socket.socket(socket.AF_UNIX) as connection:
            connection.settimeout(RPC_TIMEOUT_S)
            connection.connect(self.socket_path)
            connection.sendall(request)
            with connection.makefile("rb") as stream:
                return stream.readline()

    def statistics(self, method="bdev_get_iostat", /, **params):
        """As rpc(), but all I/O that a host has seen end is counted, lent reads too."""
        # A lent read is counted after it is sent. This call waits for each reactor.
        self.rpc("nvmf_get_stats")
        return self.rpc(method, **params)

    def descriptors(self):
        """The numbers of those it keeps open. No other thread may be making calls."""

        def listing():
            # It closes an RPC connection some time after we do. Then the listener is left.
            wait_until(
                lambda: self._read_proc("net/unix").count(self.socket_path.encode()) == 1,
                what="the RPC connections to close",
            )
            return set(self._list_proc("fd"))

        first = listing()
        # This waits for control code, which opens some for a moment to look for RDMA devices.
        self.rpc("spdk_get_version")
        return first & listing()

    def _read_proc(self, name):
        return Path(f"/proc/{self.pid}/{name}").read_bytes()

    def _list_proc(self, name):
        return os.listdir(f"/proc/{self.pid}/{name}")

    def export(
        self, *bdev_names, nqn=DEFAULT_NQN, address="127.0.0.1", port=None, **transport_options
    ):
        """Serves the bdevs, as namespaces 1 and up of a new subsystem, to any host over TCP."""
        # Options for a transport that exists are an error, rather than silently unused.
        if transport_options or not self.rpc("nvmf_get_transports"):
            self.rpc("nvmf_create_transport", trtype="TCP", **transport_options)
        return self._serve(Export(nqn, address, port or free_port()), bdev_names)

    def _serve(self, export, bdev_names):
        nqn = export.nqn
        self.rpc("nvmf_create_subsystem", nqn=nqn, allow_any_host=True)
        for name in bdev_names:
            self.rpc("nvmf_subsystem_add_ns", nqn=nqn, namespace={"bdev_name": name})
        self.rpc("nvmf_subsystem_add_listener", nqn=nqn, listen_address=export.listen_address)
        return export

    def log(self):
        return self._log_path.read_text(errors="replace")

    def wait(self):
        """Returns the exit status, once the process has ended. Judging it is up to the caller."""
        self._end_was_seen = True
        try:
            return self.process.wait(STOP_TIMEOUT_S)
        except subprocess.TimeoutExpired:
            self.kill()
            raise AssertionError(f"nvmf_tgt did not exit within {STOP_TIMEOUT_S} s") from None

    def stop(self):
        """Sends SIGTERM and returns the exit status."""
        self.process.terminate()
        return self.wait()

    def kill(self):
        self.process.kill()
        self.wait()

    def close(self):
        """Fails unless the target ends cleanly. A crash that the test missed is caught here."""
        try:
            status = 0 if self._end_was_seen else self.stop()
            log = self.log()
            if sanitizers.has_report(log):
                raise AssertionError(f"nvmf_tgt has a sanitizer report:\n{log}")
            if "is marked read-only" in log:
                raise AssertionError(f"a method's is_read_only is wrong:\n{log}")
            if status != 0:
                raise AssertionError(f"nvmf_tgt exited with {status}:\n{log}")
        finally:
            self.kill()
            shutil.rmtree(self._directory)
