"""Starts programs here or over ssh, and makes sure that none outlives the benchmark."""

import contextlib
import os
import shlex
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import IO, TypeVar

from keelway.client import Client, CommandError, RpcError
from keelway.system import SBIN, SEARCH_PATH, read
from keelway.text import printable

from .model import BenchError, NotRunError
from .settings import Host

Command = Sequence[str | Path]
Found = TypeVar("Found")
COMMAND_TIMEOUT_S = 120
POLL_S = 0.05
ERROR_LINES = 4
SSH_OPTIONS = ("-oBatchMode=yes", "-oConnectTimeout=10")


def last_lines(text: str) -> str:
    return printable(" / ".join(text.strip().splitlines()[-ERROR_LINES:]))


def core_list(cores: Sequence[int]) -> str:
    return ",".join(map(str, cores))


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


def wait_until(condition: Callable[[], Found], failure: str) -> Found:
    """Returns the condition's first true value."""
    deadline = time.monotonic() + COMMAND_TIMEOUT_S
    while not (found := condition()):
        if time.monotonic() > deadline:
            raise BenchError(failure)
        time.sleep(POLL_S)
    return found


@cache
def _dies_with_us() -> list[str]:
    """Covers SIGKILL, after which a stopped target would otherwise stay for ever."""
    setpriv = shutil.which("setpriv")
    prefix = [setpriv or "", "--pdeathsig", "KILL"]
    works = setpriv and subprocess.run([*prefix, "true"], capture_output=True).returncode == 0
    return prefix if works else []


@contextlib.contextmanager
def started(command: Command, log: IO[str] | None = None) -> Iterator[subprocess.Popen[str]]:
    if not shutil.which(command[0], path=SEARCH_PATH):
        raise NotRunError(f"{command[0]} is not installed")
    with subprocess.Popen(
        [*_dies_with_us(), *command],
        stdin=subprocess.PIPE,
        stdout=log or subprocess.PIPE,
        stderr=log or subprocess.PIPE,
        text=True,
        errors="replace",
        env=os.environ | {"PATH": SEARCH_PATH},
        start_new_session=True,
    ) as process:
        try:
            yield process
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
                process.wait()


def output_of(
    process: subprocess.Popen[str], name: str, timeout_s: float, text: str | None = None
) -> str:
    try:
        output, errors = process.communicate(text, timeout_s)
    except subprocess.TimeoutExpired:
        raise BenchError(f"{name} did not end within {timeout_s:g} s") from None
    if process.returncode != 0:
        raise BenchError(f"{name} ended with {process.returncode}: {last_lines(errors or output)}")
    return output


def run(command: Command, text: str | None = None) -> str:
    with started(command) as process:
        return output_of(process, Path(command[0]).name, COMMAND_TIMEOUT_S, text)


class Daemon:
    """A program that takes RPC calls, and lives until `stack` closes."""

    def __init__(
        self,
        name: str,
        command: Command,
        stack: contextlib.ExitStack,
        timeout_s: float = COMMAND_TIMEOUT_S,
    ) -> None:
        self._name = name
        folder = socket_folder(stack)
        address = self._address = folder / "rpc.sock"
        self._log = folder / "log"
        self._log_file = stack.enter_context(self._log.open("w"))
        self._command = [*command, "-r", address]
        self._stack = stack
        self._timeout_s = timeout_s
        self.process = self._start()
        self.rpc = self._connect()
        deadline = time.monotonic() + COMMAND_TIMEOUT_S
        while not address.exists() and self.process.poll() is None and time.monotonic() < deadline:
            time.sleep(0.01)

    def _start(self, *flags: str) -> subprocess.Popen[str]:
        return self._stack.enter_context(started([*self._command, *flags], self._log_file))

    def _connect(self) -> Client:
        client = Client(str(self._address), timeout_s=self._timeout_s, retries=5)
        return self._stack.enter_context(client)

    def upgrade(self) -> None:
        """Has a new process take over, which gets a new `process` and `rpc`."""
        successor = self._start("--takeover")
        deadline = time.monotonic() + COMMAND_TIMEOUT_S
        while self.process.poll() is None:
            if successor.poll() is not None or time.monotonic() > deadline:
                raise BenchError(f"{self._name} was not upgraded: {last_lines(read(self._log))}")
            time.sleep(POLL_S)
        self.process = successor
        self.rpc = self._connect()

    @contextlib.contextmanager
    def explaining(self) -> Iterator[None]:
        """Says whose call failed."""
        try:
            yield
        except RpcError as error:
            raise BenchError(f"{self._name} refused a call: {error.message}") from None
        except CommandError as error:
            raise BenchError(f"{self._name}: {error} {last_lines(read(self._log))}") from None


def temporary_folder(stack: contextlib.ExitStack, parent: Path) -> Path:
    folder = tempfile.TemporaryDirectory(prefix="keelway-bench-", dir=parent)
    return Path(stack.enter_context(folder))


def socket_folder(stack: contextlib.ExitStack) -> Path:
    """A socket's path is limited to 107 bytes, so it does not go in the user's directory."""
    return temporary_folder(stack, Path("/tmp"))


@dataclass(frozen=True)
class Machine:
    """Where a host runs."""

    host: Host
    cores: tuple[int, ...]
    build: Path
    spdk: Path | None
    namespace: tuple[str, ...] = ()  # The command that enters it.

    @property
    def name(self) -> str:
        return self.host.ssh or "this machine"

    def command(self, command: Command, ssh_options: Sequence[str] = ()) -> Command:
        if not self.host.ssh:
            return [*self.namespace, *command]
        line = f'PATH="$PATH:{SBIN}"; {shlex.join(map(str, command))}'
        return [*self.host.ssh_command, *SSH_OPTIONS, *ssh_options, "--", self.host.ssh, line]

    def run(self, command: Command, text: str | None = None) -> str:
        return run(self.command(command), text)

    def shell(self, script: str, *arguments: str | Path) -> str:
        return self.run(["sh", "-c", script, "sh", *arguments])

    def require(self, program: str | Path) -> None:
        if not self.shell('command -v "$1" || ls -d "$1" 2>/dev/null || true', program):
            raise NotRunError(f"{self.name} has no {program}")
