"""Starts programs here or over ssh, and makes sure that none outlives the benchmark."""

import contextlib
import os
import shlex
import shutil
import signal
import socket
import subprocess
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import IO

from keelway.system import SBIN, printable

from .model import BenchError, NotRunError
from .settings import Host

Command = Sequence[str | Path]
COMMAND_TIMEOUT_S = 120
ERROR_LINES = 4
SSH_OPTIONS = ("-oBatchMode=yes", "-oConnectTimeout=10")
SEARCH_PATH = f"{os.environ.get('PATH', os.defpath)}:{SBIN}"


def last_lines(text: str) -> str:
    return printable(" / ".join(text.strip().splitlines()[-ERROR_LINES:]))


def core_list(cores: Sequence[int]) -> str:
    return ",".join(map(str, cores))


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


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
