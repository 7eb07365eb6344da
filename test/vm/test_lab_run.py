"""The lab as one command."""

import subprocess

from harness import ROOT


def test_run_returns_output_status_and_kernel_log(tmp_path):
    log = tmp_path / "kernel.log"
    script = "ls /sys/class/net; echo '<6>last words' >/dev/kmsg; exit 7"
    command = [ROOT / "test/vm/run", "--roce=0", "--kernel-log", log, "sh", "-c", script]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (7, "lo\n"), done.stderr
    assert "Linux version 6.12" in log.read_text()
    assert "last words" in log.read_text()
