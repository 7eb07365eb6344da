"""Fixtures for every functional test. docs/testing.md describes them."""

import contextlib
import tempfile

import pytest

from harness import Target, ports, sanitizers
from harness.vhost_daemon import VhostDaemon

TARGETS = pytest.StashKey[list]()
LOG_LINES_SHOWN = 200


@pytest.fixture(autouse=True)
def _check_sanitizers(monkeypatch, tmp_path_factory):
    """Set up first and so torn down last, when the test's processes have ended."""
    report_dir = tmp_path_factory.mktemp("sanitizers")
    for name, value in sanitizers.environment(report_dir).items():
        monkeypatch.setenv(name, value)
    yield
    if reports := sanitizers.reports(report_dir):
        pytest.fail("\n".join(reports), pytrace=False)


@pytest.fixture(autouse=True)
def _release_ports():
    yield
    ports.release_ports()


@pytest.fixture
def start_target(request):
    """Starts nvmf_tgt with the given arguments and Popen options, and waits until it is ready."""
    targets = request.node.stash.setdefault(TARGETS, [])
    with contextlib.ExitStack() as teardown:

        def start(*args, **options):
            target = Target(*args, **options)
            teardown.callback(target.close)
            targets.append(target)
            target.wait_ready()
            return target

        yield start


@pytest.fixture
def target(start_target):
    return start_target()


@pytest.fixture
def vhost(start_target):
    # Not under tmp_path, which can be longer than a socket's path may be.
    with tempfile.TemporaryDirectory(prefix="keelway-") as path, contextlib.ExitStack() as guests:
        yield VhostDaemon(start_target, path, guests)


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: not item.get_closest_marker("early"))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    # A failure at teardown carries the log in its message.
    if report.failed and call.when != "teardown":
        for target in item.stash.get(TARGETS, []):
            tail = "\n".join(target.log().splitlines()[-LOG_LINES_SHOWN:])
            report.sections.append((f"Log of nvmf_tgt {target.pid}", tail))
    return report
