"""Prints "PASSED FAILED SKIPPED" for the meson.json and pytest.xml in a folder."""

import json
import re
import sys
from collections import Counter
from pathlib import Path
from xml.etree import ElementTree

SKIP_STATUS = 77


def count_program(output, status):
    """Counts the cases of one cmocka program, from its TAP output and its exit status."""
    if status == SKIP_STATUS:
        return Counter(skipped=1)
    planned = sum(map(int, re.findall(r"^1\.\.(\d+)$", output, re.MULTILINE)))
    passed = len(re.findall(r"^ok \d+ - ", output, re.MULTILINE))
    skipped = len(re.findall(r"^(?:not )?ok \d+ # SKIP", output, re.MULTILINE))
    # Cases that a crash kept from running have failed too.
    failed = max(planned - passed - skipped, 0)
    # So has a program that leaks after its last case, or that has no case at all.
    if failed == 0 and (status != 0 or planned == 0):
        failed = 1
    return Counter(passed=passed, failed=failed, skipped=skipped)


def count_meson(path):
    programs = map(json.loads, path.read_text().splitlines())
    return sum((count_program(each["stdout"], each["returncode"]) for each in programs), Counter())


def count_pytest(path):
    # A test that fails and then fails its teardown is listed twice.
    outcomes = {}
    for case in ElementTree.parse(path).iter("testcase"):
        tags = outcomes.setdefault((case.get("classname"), case.get("name")), set())
        tags.update(child.tag for child in case)
    return Counter(
        "failed" if tags & {"failure", "error"} else "skipped" if "skipped" in tags else "passed"
        for tags in outcomes.values()
    )


def main(folder):
    total = Counter()
    for name, count in (("meson.json", count_meson), ("pytest.xml", count_pytest)):
        if (folder / name).exists():
            total += count(folder / name)
    print(total["passed"], total["failed"], total["skipped"])


if __name__ == "__main__":
    main(Path(sys.argv[1]))
