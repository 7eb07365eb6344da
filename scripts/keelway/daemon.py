"""The running target as the `keelway` command sees it: its socket, and its process."""

import argparse
import errno
import os
import pwd
import shlex
import shutil
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .client import RETRY_PAUSE_S, Client, ClosedError, Json, RpcError
from .system import System, read

UPGRADE_PATIENCE_S = 60
CAP_IPC_LOCK = 14
METHOD_NOT_FOUND = -32601


class Daemon(Client):
    """Waits for a live upgrade, during which calls are turned away and connections closed."""

    patience_s: float = UPGRADE_PATIENCE_S

    def change(self, method: str, /, **params: Any) -> Any:
        """Is repeated only if it is known not to have run."""
        # If an upgrade had closed the connection since the last call, we could not know that.
        self.close()
        return self._persist(method, params, repeatable=False)

    def ask(self, method: str, /, **params: Any) -> Any:
        return self._persist(method, params, repeatable=True)

    def _persist(self, method: str, params: Json, repeatable: bool) -> Any:
        deadline = time.monotonic() + self.patience_s
        while True:
            try:
                return self.call(method, params)
            except (RpcError, ClosedError) as error:
                again = error.code == -errno.EAGAIN if isinstance(error, RpcError) else repeatable
                if not again or time.monotonic() > deadline:
                    raise
            self.close()
            time.sleep(RETRY_PAUSE_S)


def reason(error: Exception) -> str:
    """Without the dump of the request that rpc.py prints."""
    return error.message if isinstance(error, RpcError) else str(error)


def rpc_command(options: argparse.Namespace, *words: object) -> str:
    """A line for the user to run, on the same target."""
    script = Path(__file__).parents[1] / "rpc.py"
    program = "keelway-rpc" if shutil.which("keelway-rpc") or not script.exists() else str(script)
    socket = ["-s", options.socket] if options.socket else []
    return shlex.join([program, *socket, *map(str, words)])


@dataclass(frozen=True)
class Process:
    path: Path

    @staticmethod
    def of(system: System, reactors: Json) -> "Process | None":
        """From the reply of framework_get_reactors. None if it is hidden, as in a container."""
        path = system.proc / str(reactors["pid"])
        try:
            threads = [path / f"task/{each['tid']}" for each in reactors["reactors"]]
            return Process(path) if all(each.exists() for each in threads) else None
        except PermissionError:
            return None

    def _status(self, name: str) -> str:
        lines = (line.split() for line in read(self.path / "status").splitlines())
        return next((words[1] for words in lines if words[0] == f"{name}:"), "0")

    def user(self) -> str:
        uid = int(self._status("Uid"))
        try:
            return pwd.getpwuid(uid).pw_name
        except KeyError:
            return str(uid)

    def service(self) -> str | None:
        name = read(self.path / "cgroup").rpartition("/")[2]
        return name if name.endswith(".service") else None

    def hugepage_bytes(self) -> int:
        return int(self._status("HugetlbPages")) << 10

    def may_lock_anything(self) -> bool:
        # The capability does not count in a user namespace.
        is_outermost = read(self.path / "uid_map").split() in ([], ["0", "0", "4294967295"])
        return is_outermost and bool(int(self._status("CapEff"), 16) >> CAP_IPC_LOCK & 1)

    def memlock_bytes(self) -> int | None:
        """None for no limit."""
        for line in read(self.path / "limits").splitlines():
            if line.startswith("Max locked memory") and (soft := line.split()[3]).isdecimal():
                return int(soft)
        return None

    def has_state_file(self) -> bool:
        return any(word.startswith("--state") for word in read(self.path / "cmdline").split("\0"))

    def open_files(self) -> list[Path] | None:
        """Links that lead to them, whatever has become of their names. None if we may not look."""
        try:
            links = list((self.path / "fd").iterdir())
            # Being allowed to list them is not being allowed to follow them.
            os.readlink(self.path / "root")
        except OSError:
            return None
        return links

    def view(self, path: str) -> Path:
        """The path as its sandbox has it."""
        return self.path / "root" / path.lstrip("/")
