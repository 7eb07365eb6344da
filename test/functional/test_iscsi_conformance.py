"""libiscsi's conformance suite, with its destructive and multipath tests, on RAM disks."""

import os
import re
import subprocess
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from fnmatch import fnmatch

from harness.iscsi import export

MIB = 1 << 20
LANES = 4
SUITE_TIMEOUT_S = 100

# docs/scsi.md says what is wrong with each. They are not run: the last can crash the suite.
WRONG = {"GetLBAStatus.UnmapSingle", "WriteSame10.UnmapUntilEnd", "iSCSITMF.LUNResetSimpleAsync"}
# What needs another kind of disk, or a command that ours lacks. Everything else must pass.
MAY_SKIP = [
    "ExtendedCopy.*",
    "NoMedia.*",
    "PreventAllow.*",
    "ReadOnly.*",
    "ReceiveCopyResults.*",
    "Sanitize.*",
    "StartStopUnit.*",
    "WriteAtomic16.*",
]
# These wait for seconds, so each has a process and a small disk to itself.
SLEEPERS = [
    "Reserve6.ITNexusLoss",
    "Reserve6.LUNReset",
    "Reserve6.Target*",
    "iSCSIcmdsn.*",
    "iSCSIdatasn.*",
]


def matches(name, patterns):
    return any(fnmatch(name, pattern) for pattern in patterns)


def list_tests():
    listing = subprocess.run(["iscsi-test-cu", "--list"], capture_output=True, text=True).stdout
    return re.findall(r"^ALL\.(\w+\.\S+)$", listing, re.MULTILINE)


def run_tests(node, names):
    """The log of each test, for which the suite logs in anew. The disk is given as two paths."""
    url = f"iscsi://{node.portal}/{node.name}/0"
    selection = ",".join(f"ALL.{name}" for name in names)
    output = subprocess.run(
        ["iscsi-test-cu", "--dataloss", "--Verbose-scsi", "--test", selection, url, url],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
        timeout=SUITE_TIMEOUT_S,
    ).stdout
    assert "\nRun Summary:" in output, output[-2000:]
    logs = {}
    for suite in output.partition("\nRun Summary:")[0].split("\nSuite: ")[1:]:
        heading, *tests = suite.split("\n  Test: ")
        logs |= {f"{heading.split()[0]}.{log.split()[0]}": log for log in tests}
    return logs


def judge(log):
    """The suite says "passed" of a test that it has skipped, in whole or in part."""
    if not re.search(r"(^|\.\.\.)passed", log, re.MULTILINE):
        return "failed"
    return "skipped" if re.search(r"\[SKIPP|not implemented", log) else "passed"


def test_libiscsi_finds_no_fault(start_target, record_property):
    target = start_target(cpumask=hex(sum(1 << cpu for cpu in sorted(os.sched_getaffinity(0))[:2])))
    names = [name for name in list_tests() if name not in WRONG]
    batches = [([name], 8 * MIB) for name in names if matches(name, SLEEPERS)]
    rest = [name for name in names if not matches(name, SLEEPERS)]
    batches += [(rest[lane::LANES], 40 * MIB) for lane in range(LANES)]

    nodes = []
    for number, (_, size) in enumerate(batches):
        disk = target.rpc(
            "bdev_malloc_create", num_blocks=size // 512, block_size=512, physical_block_size=4096
        )
        nodes.append(export(target, disk, name=f"disk{number}"))
    logs = {}
    with ThreadPoolExecutor(len(batches)) as pool:
        for batch_logs in pool.map(run_tests, nodes, (batch for batch, _ in batches)):
            logs |= batch_logs

    assert sorted(logs) == sorted(names)
    verdicts = {name: judge(log) for name, log in logs.items()}
    counts = Counter(verdicts.values()) + Counter(wrong=len(WRONG))
    for verdict in ("passed", "failed", "skipped", "wrong"):
        record_property(f"libiscsi_{verdict}", counts[verdict])
        print(f"{verdict}: {counts[verdict]}")
    faults = [
        f"{name} {verdict}:\n{logs[name][-1500:]}"
        for name, verdict in verdicts.items()
        if verdict == "failed" or (verdict == "skipped" and not matches(name, MAY_SKIP))
    ]
    assert not faults, "\n\n".join(faults)
    assert counts["passed"] >= 180
