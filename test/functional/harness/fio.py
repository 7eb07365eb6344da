"""A real fio process that runs our engine."""

import json
import os
import secrets
import signal
import subprocess
import tempfile
from pathlib import Path

from . import sanitizers
from .paths import BUILD

ENGINE = BUILD / "fio_plugin/keelway_bdev.so"
TIMEOUT_S = 90


def write_config(path, *calls):
    """Writes (method, params) pairs as an SPDK JSON file, and returns its path."""
    config = [{"method": method, "params": params} for method, params in calls]
    document = {"subsystems": [{"subsystem": "bdev", "config": config}]}
    path.write_text(json.dumps(document, default=str))
    return path


def attach(export, name="Nvme0", **params):
    """The call that makes bdevs `name`n1 and up from an Export."""
    params = {"name": name, "subnqn": export.nqn, **export.listen_address, **params}
    return "bdev_nvme_attach_controller", params


def malloc(name, mib=4, block_size=512):
    """The call that makes a RAM disk."""
    blocks = mib * 2**20 // block_size
    return "bdev_malloc_create", {"name": name, "num_blocks": blocks, "block_size": block_size}


class Pattern:
    """Data that no earlier run can have left behind: a random tag, then the I/O's own offset."""

    def __init__(self):
        self.tag = secrets.token_bytes(8)
        self.options = {
            "verify": "pattern",
            "verify_pattern": f"0x{self.tag.hex()}%o",
            "verify_fatal": 1,
            "verify_state_save": 0,
        }

    def written(self, offset, size, bs):
        """What a job with I/Os of `bs` bytes leaves in this range."""
        starts = range(offset, offset + size, bs)
        return b"".join((self.tag + at.to_bytes(8, "little")) * (bs // 16) for at in starts)


def environment(preload_engine=False):
    """For a process that loads the engine. fio itself is not instrumented, and leaks."""
    env = dict(os.environ)
    preload = [*sanitizers.runtimes(), *([str(ENGINE)] if preload_engine else [])]
    if preload:
        env["LD_PRELOAD"] = " ".join(preload)
    extra = {
        "ASAN_OPTIONS": "detect_leaks=0",
        # fio prints from its signal handlers.
        "TSAN_OPTIONS": "report_signal_unsafe=0",
    }
    for name, options in extra.items():
        env[name] = f"{env.get(name, '')}:{options}"
    return env


def job_file(config, jobs, **shared):
    """The text of a job file. `jobs` maps names to options. An option that is None is left out."""
    shared = {"ioengine": ENGINE, "spdk_json_conf": config, "thread": 1, **shared}
    lines = []
    for name, options in {"global": shared, **jobs}.items():
        lines.append(f"[{name}]")
        lines += [f"{key}={value}" for key, value in options.items() if value is not None]
    return "\n".join(lines) + "\n"


class Fio:
    """Runs in `directory`, and leaves nothing there. As a context manager it ends the process."""

    def __init__(self, directory, *args, job_text=None, preload=False, program="fio"):
        self._files = tempfile.TemporaryDirectory(prefix="keelway-fio-")
        self._log_path = Path(self._files.name, "output")
        self.status = self.output = None
        command = [program, *map(str, args)]
        if job_text:
            job_path = Path(self._files.name, "job.fio")
            job_path.write_text(job_text)
            command = [program, "--output-format=json", "--eta=never", *command[1:], job_path]
        with self._log_path.open("ab") as log:
            self.process = subprocess.Popen(
                command,
                cwd=directory,
                env=environment(preload),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if self.status is None:
            self.process.kill()
            self.process.wait()
            print(self._log_path.read_text(errors="replace"))
        self._files.cleanup()

    def wait(self):
        """Sets `status` and `output`. A crash or a sanitizer's report fails the test."""
        self.status = self.process.wait(TIMEOUT_S)
        self.output = self._log_path.read_text(errors="replace")
        assert not sanitizers.has_report(self.output), self.output
        assert self.status >= 0, f"fio died of signal {-self.status}:\n{self.output}"
        return self

    def interrupt(self):
        self.process.send_signal(signal.SIGINT)
        return self.wait()

    def is_running(self):
        """For waits: fails the test at once if fio has ended."""
        assert self.process.poll() is None, f"fio ended early:\n{self.wait().output}"
        return True

    @property
    def jobs(self):
        """fio's JSON results, one for each job or reporting group."""
        assert "{\n" in self.output, self.output
        report, _ = json.JSONDecoder().raw_decode(self.output, self.output.index("{\n"))
        return report.get("jobs") or report["client_stats"]

    def check(self):
        """Returns `jobs`, if fio and every job succeeded."""
        assert self.status == 0, self.output
        assert not any(job["error"] for job in self.jobs), self.output
        return self.jobs


def start_fio(config, jobs, preload=False, **shared):
    """Starts the jobs in the directory of `config`. `shared` goes in the global section."""
    return Fio(config.parent, job_text=job_file(config, jobs, **shared), preload=preload)


def run_fio(config, jobs, **options):
    """Returns the finished Fio, whether or not it succeeded."""
    with start_fio(config, jobs, **options) as fio:
        return fio.wait()
