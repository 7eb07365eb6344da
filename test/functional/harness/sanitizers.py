"""Sanitizer options and reports, for every process that a test starts."""

import functools
import re
import subprocess
from pathlib import Path

from .paths import BUILD

# No program of ours exits with this, so a report cannot pass for a failure that a test expects.
EXIT_STATUS = 86
SUPPRESSIONS = Path(__file__).with_name("tsan.supp")

_REPORT = re.compile(r"(?:ERROR|WARNING|FATAL): \w+Sanitizer|: runtime error: ")


@functools.cache
def runtimes():
    """The build's sanitizer libraries, in the order to preload them into a program like fio."""
    libraries = subprocess.run(
        ["ldd", BUILD / "lib/libkeelway.so.1"], capture_output=True, text=True, check=True
    ).stdout
    return tuple(re.findall(r"=> (\S+/lib(?:a|t|ub)san\.so\S*)", libraries))


def environment(report_dir):
    """Variables that make any finding fatal, and leave its report in `report_dir`."""
    common = f"halt_on_error=1:exitcode={EXIT_STATUS}:log_path={report_dir}/report"
    return {
        # Tests ask for more memory than there is, and expect our error rather than the runtime's.
        "ASAN_OPTIONS": f"{common}:allocator_may_return_null=1:detect_stack_use_after_return=1",
        # A daemon that gives up on its shutdown, or has handed over, exits without joining threads.
        "TSAN_OPTIONS": (
            f"{common}:allocator_may_return_null=1:atexit_sleep_ms=0:report_thread_leaks=0"
            f":suppressions='{SUPPRESSIONS}'"
        ),
        "UBSAN_OPTIONS": f"{common}:print_stacktrace=1",
    }


def has_report(text):
    """Beside ASan, gcc's UBSan ignores log_path, so standard error has to be searched too."""
    return _REPORT.search(text) is not None


def reports(report_dir):
    texts = (path.read_text(errors="replace") for path in sorted(report_dir.glob("report.*")))
    return [text for text in texts if has_report(text)]
