"""What the daemon tells a service manager, and --background, which a reload runs."""

import contextlib
import os
import select
import signal
import socket
import struct
import subprocess
from pathlib import Path

import pytest

from harness import BUILD, sanitizers, wait_until
from harness.fio import write_config

pytestmark = pytest.mark.sanitize

CREDENTIALS = struct.Struct("iII")
TIMEOUT_S = 60


class Manager:
    """Stands at NOTIFY_SOCKET."""

    def __init__(self, receiver, name):
        self._socket = receiver
        receiver.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)
        receiver.bind(name.replace("@", "\0"))
        receiver.settimeout(TIMEOUT_S)
        self.env = os.environ | {"NOTIFY_SOCKET": name}

    def receive(self):
        """The sender's process ID, and its first assignment."""
        text, ((_, _, sender),), _, _ = self._socket.recvmsg(4096, socket.CMSG_SPACE(12))
        return CREDENTIALS.unpack(sender)[0], text.decode().splitlines()[0]

    def is_quiet(self):
        return not select.select([self._socket], [], [], 0)[0]


@pytest.fixture
def manager():
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as receiver:
        yield Manager(receiver, f"@keelway-{os.getpid()}")


def reload(target, manager, *args):
    return target.start_successor("--background", *args, env=manager.env).wait(TIMEOUT_S)


@contextlib.contextmanager
def stopping(pid):
    """Ends a process that is not our child."""
    process = os.pidfd_open(pid)
    try:
        yield
    finally:
        signal.pidfd_send_signal(process, signal.SIGTERM)
        assert select.select([process], [], [], TIMEOUT_S)[0]
        os.close(process)


def test_readiness_follows_the_configuration(manager, tmp_path):
    config = tmp_path / "config"
    os.mkfifo(config)
    command = [BUILD / "app/nvmf_tgt", "--no-rpc-server", "-c", config]
    with subprocess.Popen(command, env=manager.env) as daemon:
        try:
            with config.open("w") as pipe:
                assert manager.is_quiet()
                pipe.write('{"subsystems": []}')
            assert manager.receive() == (daemon.pid, "READY=1")
        finally:
            daemon.terminate()
    assert manager.receive() == (daemon.pid, "STOPPING=1")
    assert daemon.returncode == 0


@pytest.mark.parametrize("flags", [[], ["--background"]])
def test_a_failed_start_is_never_ready(manager, tmp_path, flags):
    missing = ("bdev_aio_create", {"name": "Disk", "filename": str(tmp_path / "missing")})
    config = write_config(tmp_path / "config", missing)
    command = [BUILD / "app/nvmf_tgt", "--no-rpc-server", "-c", config, *flags]
    result = subprocess.run(command, env=manager.env, capture_output=True, text=True)
    assert (result.returncode, "No such file" in result.stderr) == (1, True)
    assert manager.is_quiet()


def test_a_reload_names_the_successor_before_the_old_process_exits(start_target, manager):
    target = start_target(env=manager.env)
    assert manager.receive() == (target.pid, "READY=1")
    assert reload(target, manager) == 0
    sender, assignment = manager.receive()
    successor = int(assignment.removeprefix("MAINPID="))
    with stopping(successor):
        assert (sender, target.wait()) == (target.pid, 0)
        assert manager.receive() == (successor, "READY=1")
        assert target.rpc("framework_wait_init")
    assert manager.receive() == (successor, "STOPPING=1")
    assert not Path(target.socket_path).exists()
    assert not sanitizers.has_report(target.log())


@pytest.mark.parametrize(
    ("args", "status", "cause"),
    [(["--plugin", "/no/such.so"], 1, "/no/such.so"), (["--no-such"], 2, "--no-such")],
)
def test_a_failed_reload_tells_the_manager_nothing(start_target, manager, args, status, cause):
    target = start_target(env=manager.env)
    manager.receive()
    assert reload(target, manager, *args) == status
    assert cause in target.log()
    assert manager.is_quiet()
    assert target.rpc("framework_wait_init")


def test_a_successor_is_the_oom_killers_choice_until_it_serves(target):
    def score(pid):
        return int(Path(f"/proc/{pid}/oom_score_adj").read_text())

    usual = score(target.pid)
    os.kill(target.pid, signal.SIGSTOP)
    with target.start_successor() as successor, stopping(successor.pid):
        try:
            wait_until(lambda: score(successor.pid) == 1000, TIMEOUT_S, "the score to rise")
        finally:
            os.kill(target.pid, signal.SIGCONT)
        assert target.wait() == 0
        assert score(successor.pid) == usual


def test_a_missing_manager_is_only_a_warning(start_target):
    target = start_target(env=os.environ | {"NOTIFY_SOCKET": "/no/such/socket"})
    assert target.stop() == 0
    assert "Cannot reach the service manager" in target.log()
