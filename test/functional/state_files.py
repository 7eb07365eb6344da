"""A target with a state file, started again and again: `pytest_plugins = ["state_files"]`.

Tests import it before pytest loads it, hence PYTEST_DONT_REWRITE.
"""

import json
import subprocess
import tempfile
from pathlib import Path

import pytest

from harness import BUILD, RpcError


class Stateful:
    def __init__(self, start_target, directory):
        self._start_target = start_target
        self.directory = Path(directory)
        self.path = self.directory / "state.json"
        self.journal = self.directory / "state.json.journal"
        self.target = None

    def start(self, *args, **options):
        self.target = self._start_target(
            "--state", self.path, "-S", self.directory, *args, **options
        )
        return self.target

    def rpc(self, method, /, **params):
        return self.target.rpc(method, **params)

    def crash(self, *args):
        self.target.kill()
        return self.start(*args)

    def restart(self, *args):
        assert self.target.stop() == 0
        return self.start(*args)

    def files(self):
        return {path: path.read_bytes() for path in (self.path, self.journal) if path.exists()}

    def calls_on_disk(self):
        """Reads the pair as docs/state.md describes it."""
        calls = calls_of(json.loads(self.path.read_bytes()))
        for line in self.journal.read_bytes().rstrip(b"\0").splitlines()[1:]:
            for edit in json.loads(line[9:]):
                if "insert" in edit:
                    del edit["insert"]["subsystem"]
                    calls.insert(edit["at"], edit["insert"])
                else:
                    del calls[edit["at"]]
        return calls

    def refusal(self, path=None):
        """What a target says when it does not start. It must leave the files as they were."""
        before = self.files()
        command = [BUILD / "app/nvmf_tgt", "--no-rpc-server", "--state", path or self.path]
        result = subprocess.run(
            command, capture_output=True, errors="replace", timeout=60, check=False
        )
        assert result.returncode == 1, result.stderr
        assert self.files() == before
        return result.stderr

    def error(self, method, /, **params):
        with pytest.raises(RpcError) as caught:
            self.rpc(method, **params)
        return caught.value

    def kept(self):
        return [call["method"] for call in self.rpc("state_get_kept_calls")]

    def add_null(self, name):
        return self.rpc("bdev_null_create", name=name, num_blocks=64, block_size=512)


def calls_of(document):
    calls = [call for part in document["subsystems"] for call in part["config"]]
    return [call for call in calls if call["method"] != "bdev_wait_for_examine"]


def call_set(document):
    """The calls of a saved configuration, whatever their order."""
    return sorted(json.dumps(call, sort_keys=True) for call in calls_of(document))


@pytest.fixture
def state(start_target):
    # Not under tmp_path, which can be longer than a vhost socket's path may be.
    with tempfile.TemporaryDirectory(prefix="keelway-") as directory:
        stateful = Stateful(start_target, directory)
        yield stateful
        if stateful.target:
            stateful.target.process.terminate()
            stateful.target.process.wait()
