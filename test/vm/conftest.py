"""Fixtures for the tests that need a guest. docs/testing.md describes them."""

import contextlib
import tempfile
from pathlib import Path

import pytest
from _pytest.runner import runtestprotocol
from pytest_timeout import _get_item_settings

from harness import sanitizers
from lab import Guest, GuestTarget, LinuxHost, Machine, soft_roce, vhost
from lab.drives import Drives

LOGS = pytest.StashKey[dict]()
FAILED = pytest.StashKey[bool]()
LOG_LINES_SHOWN = 100
TEST_TIMEOUT_S = 600
# What a busy outer machine causes.
STALL_WARNINGS = ("hrtimer: interrupt took", "clocksource", "sched: .* throttling", "hogged CPU")
# The first only counts repeats of a line that is judged by itself. Linux's host writes the other
# two when its own disconnect meets a Keep Alive; a lost connection has lines of its own.
HARMLESS_WARNINGS = ("callbacks suppressed", "long keepalive RTT", "keep_alive_end_io error=4")


class Lab:
    """Keeps one guest running for as long as tests pass and ask for the same machine."""

    def __init__(self):
        self._guest = None

    def guest(self, machine):
        if not self._guest or self._guest.machine != machine:
            self.discard()
            self._guest = Guest(machine)
        return self._guest

    def discard(self):
        if self._guest:
            self._guest.close()
        self._guest = None


@pytest.fixture(scope="session")
def _lab():
    lab = Lab()
    yield lab
    lab.discard()


@pytest.fixture
def machine():
    """A module overrides this to get other hardware."""
    return Machine()


def _failed(request):
    """Then the guest is thrown away. Tidying one that may be stuck would only take time."""
    return request.node.stash.get(FAILED, False)


def _tidy_and_check(guest, log_start):
    for process in guest.processes:
        process.kill()
        process.wait()
    guest.processes.clear()
    if warnings := guest.unexpected_warnings(log_start):
        pytest.fail("\n".join(["The guest's kernel warned:", *warnings]), pytrace=False)


@pytest.fixture
def guest(request, _lab, machine):
    """Has one soft-RoCE device. A kernel warning or a sanitizer's report fails the test."""
    with contextlib.ExitStack() as on_failure:
        on_failure.callback(_lab.discard)
        guest = _lab.guest(machine)
        soft_roce.restore(guest)
        report_dir = Path(tempfile.mkdtemp(prefix="sanitizers-", dir=guest.shared))
        guest.env = sanitizers.environment(report_dir)
        guest.expected_warnings = [*STALL_WARNINGS, *HARMLESS_WARNINGS]
        log_start = guest.mark_kernel_log()
        logs = request.node.stash.setdefault(LOGS, {})
        logs["the guest's kernel"] = lambda: guest.kernel_log()[log_start:]
        yield guest
        if reports := sanitizers.reports(report_dir):
            pytest.fail("\n".join(reports), pytrace=False)
        if not _failed(request):
            _tidy_and_check(guest, log_start)
            on_failure.pop_all()


@pytest.fixture
def start_target(request, guest):
    """Starts nvmf_tgt in the guest with the given arguments, and waits until it is ready."""
    with contextlib.ExitStack() as teardown:

        def start(*args, **options):
            target = GuestTarget(guest, *args, **options)
            teardown.callback(target.close)
            request.node.stash[LOGS][f"nvmf_tgt {target.pid}"] = target.log
            target.wait_ready()
            return target

        yield start


@pytest.fixture
def target(start_target):
    return start_target()


@pytest.fixture
def start_outer_target(request, tmp_path):
    """Starts nvmf_tgt outside the guest. All of a test's have one folder for vhost's sockets."""
    with contextlib.ExitStack() as teardown:
        folder = Path(teardown.enter_context(tempfile.TemporaryDirectory(prefix="keelway-")))

        def start(*args):
            target = vhost.OuterTarget(folder, *args, env=sanitizers.environment(tmp_path))
            teardown.callback(target.close)
            request.node.stash.setdefault(LOGS, {})[f"nvmf_tgt {target.pid}"] = target.log
            target.wait_ready()
            return target

        yield start
    if reports := sanitizers.reports(tmp_path):
        pytest.fail("\n".join(reports), pytrace=False)


@pytest.fixture
def ports(request, guest, start_outer_target):
    """For vhost-user devices. They are unplugged before their targets stop."""
    ports = vhost.Ports(guest)
    yield ports
    if not _failed(request):
        ports.unplug_all()


@pytest.fixture
def linux(request, guest, start_target):
    """Linux's host. It depends on start_target so that it disconnects before the targets stop."""
    host = LinuxHost(guest)
    yield host
    if not _failed(request):
        host.disconnect_all()


@pytest.fixture
def drives(guest):
    """The machine's NVMe drives. None is left with the kernel's driver."""
    drives = Drives(guest)
    yield drives
    drives.take_from_kernel()


def pytest_itemcollected(item):
    # This comes after any mark of the test's own, and so yields to it.
    item.add_marker(pytest.mark.timeout(TEST_TIMEOUT_S))


def pytest_collection_modifyitems(items):
    """Puts the modules that use the default machine first, so that they share one boot."""
    items.sort(key=lambda item: hasattr(item.module, "machine"))


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_protocol(item, nextitem):
    """Runs a test once more if the emulator killed its guest, and for no other reason."""
    place = {"nodeid": item.nodeid, "location": item.location}
    item.ihook.pytest_runtest_logstart(**place)
    faults = Guest.emulator_faults
    reports = runtestprotocol(item, log=False, nextitem=nextitem)
    if Guest.emulator_faults > faults and any(report.failed for report in reports):
        item.warn(pytest.PytestWarning("repeated, since the emulator killed its guest"))
        item.stash[FAILED] = False
        item.stash[LOGS] = {}
        # The failure has stopped the timer.
        item.ihook.pytest_timeout_set_timer(item=item, settings=_get_item_settings(item))
        reports = runtestprotocol(item, log=False, nextitem=nextitem)
    for report in reports:
        item.ihook.pytest_runtest_logreport(report=report)
    item.ihook.pytest_runtest_logfinish(**place)
    return True


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    # A failure at teardown carries the log in its message.
    if report.failed and call.when != "teardown":
        item.stash[FAILED] = True
        for name, read in item.stash.get(LOGS, {}).items():
            tail = "\n".join(read().splitlines()[-LOG_LINES_SHOWN:])
            report.sections.append((f"Log of {name}", tail))
    return report
