"""fio in a guest."""

import json
import tempfile
from pathlib import Path

from harness import sanitizers
from harness.fio import ENGINE, job_file, write_config

from .guest import TIMEOUT_S


class KernelFio:
    """Starts jobs on the kernel's block devices. `shared` goes in the global section."""

    def __init__(self, guest, jobs, env=None, **shared):
        folder = Path(tempfile.mkdtemp(prefix="fio-", dir=guest.shared))
        defaults = {"ioengine": "libaio", "direct": 1, "allow_file_create": 0}
        # Calibrating the processor's clock and searching sysfs are slow under emulation.
        defaults |= {"clocksource": "clock_gettime", "disk_util": 0}
        (folder / "jobs").write_text(job_file(None, jobs, **defaults | shared))
        self._report = folder / "report"
        command = ["fio", "--output-format=json", "--output=report", "--eta=never", "jobs"]
        self.process = guest.start(command, cwd=folder, env=env)

    def is_running(self):
        """For waits: fails the test at once if fio has ended."""
        assert self.process.poll() is None, f"fio ended early:\n{self.process.output}"
        return True

    def check(self):
        """Waits, and returns each job's results if all succeeded."""
        self.process.check(TIMEOUT_S)
        return self._results()

    def interrupt(self):
        """Ends the jobs, and returns their results if none had failed."""
        self.is_running()
        self.process.terminate()
        self.process.wait()
        return self._results()

    def _results(self):
        text = self._report.read_text()
        jobs = json.loads(text[text.index("{\n") :])["jobs"]
        assert not any(job["error"] for job in jobs), self.process.output
        return jobs


class EngineFio(KernelFio):
    """Starts jobs on our engine, whose bdevs the (method, params) pairs in `calls` make."""

    def __init__(self, guest, calls, jobs, **shared):
        folder = Path(tempfile.mkdtemp(prefix="bdevs-", dir=guest.shared))
        config = write_config(folder / "bdev.json", *calls)
        engine = {"ioengine": ENGINE, "spdk_json_conf": config}
        super().__init__(guest, jobs, env=engine_environment(guest), **engine | shared)


def engine_environment(guest):
    """fio itself is not instrumented, and leaks."""
    return {
        "LD_PRELOAD": " ".join(sanitizers.runtimes()),
        "ASAN_OPTIONS": guest.env.get("ASAN_OPTIONS", "") + ":detect_leaks=0",
    }
