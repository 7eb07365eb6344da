"""A running QEMU guest."""

import contextlib
import itertools
import json
import re
import shlex
import shutil
import signal
import socket
import subprocess
import syslog
import tempfile
from pathlib import Path

from harness import ROOT, wait_until

from . import image
from .channel import Channel
from .image import LabError
from .machine import Machine

TIMEOUT_S = 120
BOOT_TRIES = 3
# An emulated processor can run a breakpoint that the other, patching the kernel, has removed.
STALE_BREAKPOINT = "Oops: int3"
KERNEL_ARGUMENTS = (
    # The serial port gets every message with its level, and keeps them if the guest dies.
    "console=ttyS0 console_msg_format=syslog loglevel=7 printk.devkmsg=on panic=-1 oops=panic",
    # gcc 12's sanitizers cannot start where addresses are randomised widely.
    "norandmaps",
    # These save time under emulation.
    "mitigations=off init_on_alloc=0 cryptomgr.notests audit=0 apparmor=0",
    # A busy outer machine stalls the guest's processors, which is no fault of the guest.
    "no_timer_check tsc=reliable nowatchdog rcupdate.rcu_cpu_stall_suppress=1",
)


def script(command):
    """A string is a script for sh -e. A list is a program and its arguments."""
    return command if isinstance(command, str) else "exec " + shlex.join(map(str, command))


class Process:
    """A process in the guest. It has ended once it has exited and its output is closed."""

    def __init__(self, channel, call):
        self._channel = channel
        self._call = call
        if not call.started.wait(TIMEOUT_S) or call.pid is None:
            call.result(0)
        self.pid = call.pid

    @property
    def output(self):
        """Standard output and standard error, so far."""
        return self._call.output.decode(errors="replace")

    def poll(self):
        return self.wait() if self._call.finished.is_set() else None

    def wait(self, timeout=TIMEOUT_S):
        """Returns the exit status, which is negative after a signal."""
        return self._call.result(timeout)

    def check(self, timeout=TIMEOUT_S):
        """Returns the output, if the process succeeds."""
        status = self.wait(timeout)
        assert status == 0, f"{self._call.what}\nended with {status}:\n{self.output}"
        return self.output

    def send_signal(self, number):
        """Signals the process's whole group."""
        if self.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                self._channel.request("signal", self.pid, number).result(TIMEOUT_S)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)


class Guest:
    """Sees this machine's files at their own paths. Only what it writes in `shared` gets out."""

    # How many have died of a stale breakpoint after their boot. Each counts once it is closed.
    emulator_faults = 0

    def __init__(self, machine=None, terminal=False):
        self.machine = machine or Machine()
        self.env = {}
        self.processes = []
        self.expected_warnings = []
        self._marks = itertools.count()
        with contextlib.ExitStack() as undo:
            self.shared = Path(tempfile.mkdtemp(prefix="keelway-vm-")).resolve()
            undo.callback(shutil.rmtree, self.shared)
            self._boot_until_up(undo, terminal)
            undo.callback(self._count_emulator_fault)
            self.close = undo.pop_all().close

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def _count_emulator_fault(self):
        Guest.emulator_faults += STALE_BREAKPOINT in self.kernel_log()

    def _boot_until_up(self, undo, terminal):
        for tries_left in reversed(range(BOOT_TRIES)):
            try:
                with contextlib.ExitStack() as attempt:
                    self._boot(attempt, terminal)
                    undo.push(attempt.pop_all())
                    return
            except LabError:
                if not tries_left or STALE_BREAKPOINT not in self.kernel_log():
                    raise

    def _boot(self, undo, terminal):
        for index, drive in enumerate(self.machine.drives):
            for nsid in drive.nsids:
                with self.drive_image(index, nsid).open("wb") as file:
                    file.truncate(drive.mib << 20)
        (self.shared / "kernel.log").write_text("")
        agent, far_agent = map(undo.enter_context, socket.socketpair())
        monitor, far_monitor = map(undo.enter_context, socket.socketpair())
        with far_agent, far_monitor, (self.shared / "qemu.log").open("wb") as log:
            descriptors = (far_agent.fileno(), far_monitor.fileno())
            self._qemu = subprocess.Popen(
                self._qemu_command(*descriptors, terminal),
                cwd=self.shared,
                pass_fds=descriptors,
                stdin=None if terminal else subprocess.DEVNULL,
                stdout=None if terminal else log,
                stderr=log,
            )
        undo.callback(self._qemu.wait)
        undo.callback(self._qemu.terminate)
        self._channel = Channel(agent)
        try:
            self._channel.boot.result(TIMEOUT_S)
        except (AssertionError, LabError) as error:
            logs = (self.shared / "qemu.log").read_text() + self.kernel_log()[-4000:]
            raise LabError(f"{error}:\n{logs}") from None
        monitor.settimeout(TIMEOUT_S)
        self._monitor = undo.enter_context(monitor.makefile("rw"))
        self.qmp_events = []
        self._monitor.readline()
        self.qmp("qmp_capabilities")

    def _qemu_command(self, agent_fd, monitor_fd, terminal):
        if not shutil.which("qemu-system-x86_64"):
            raise LabError("QEMU is missing; run scripts/setup.sh --test")
        kernel, initramfs = image.prepare()
        for_init = [f'shared="{self.shared}"', f'agent="{Path(__file__).with_name("agent.py")}"']
        append = [*KERNEL_ARGUMENTS, *self.machine.kernel_command_line(), *for_init]
        export = "local,security_model=none,multidevs=remap"
        options = [
            ("-display", "none"),
            ("-nic", "none"),
            ("-kernel", kernel),
            ("-initrd", initramfs),
            ("-append", " ".join(append)),
            ("-serial", "file:kernel.log"),
            ("-virtfs", f"{export},mount_tag=root,path=/,readonly=on"),
            ("-virtfs", f"{export},mount_tag=shared,path=."),
            ("-chardev", f"socket,id=monitor,fd={monitor_fd}"),
            ("-mon", "monitor,mode=control"),
            ("-chardev", f"socket,id=agent,fd={agent_fd}"),
            ("-device", "virtio-serial-pci,max_ports=2"),
            ("-device", "virtserialport,chardev=agent,nr=1"),
        ]
        if terminal:
            options += [("-chardev", "stdio,id=tty,signal=off")]
            options += [("-device", "virtconsole,chardev=tty,nr=0")]
        # QEMU must not outlive a test run that was killed.
        command = ["setpriv", "--pdeathsig=TERM", "qemu-system-x86_64", "-nodefaults", "-no-reboot"]
        return [*command, *self.machine.qemu_command_line(), *itertools.chain(*options)]

    def start(self, command, env=None, cwd=ROOT, on_output=None):
        """Returns a Process at once. See script() for `command`."""
        text = f"cd {shlex.quote(str(cwd))}; {script(command)}"
        variables = {name: str(value) for name, value in (self.env | (env or {})).items()}
        call = self._channel.request("spawn", text, variables, on_output=on_output)
        process = Process(self._channel, call)
        self.processes.append(process)
        return process

    def run(self, command, timeout=TIMEOUT_S, **options):
        """Returns the output of a command, which must succeed."""
        return self.start(command, **options).check(timeout)

    def _ask(self, operation, path, *data):
        texts = (each.decode("latin-1") for each in data)
        return self._channel.request(operation, str(path), *texts).result(TIMEOUT_S)

    def read_bytes(self, path):
        """This and the next four start no process, so they are quick enough to poll with."""
        return self._ask("read", path).encode("latin-1")

    def read(self, path):
        return self.read_bytes(path).decode().strip()

    def write(self, path, data):
        self._ask("write", path, data if isinstance(data, bytes) else str(data).encode())

    def listdir(self, path):
        return self._ask("listdir", path)

    def exchange(self, socket_path, request):
        """Sends bytes to a Unix socket in the guest, and returns the line that answers them."""
        return self._ask("exchange", socket_path, request).encode("latin-1")

    def drive_image(self, index, nsid=1):
        return self.shared / self.machine.drive_image(index, nsid)

    def qmp(self, command, /, **arguments):
        """Returns QEMU's answer. Events that came before it are added to `qmp_events`."""
        print(json.dumps({"execute": command, "arguments": arguments}), file=self._monitor)
        self._monitor.flush()
        while "event" in (reply := json.loads(self._monitor.readline())):
            self.qmp_events.append(reply)
        if "error" in reply:
            raise LabError(f"{command}: {reply['error']['desc']}")
        return reply["return"]

    def monitor(self, line):
        """Runs a command of QEMU's human monitor, which must have nothing to say."""
        complaint = self.qmp("human-monitor-command", **{"command-line": line})
        assert not complaint, complaint

    def reboot(self):
        """As by its reset button. No process may be printing."""
        boot = self._channel.expect_boot()
        self.processes.clear()
        self.qmp("set-action", reboot="reset")
        self.qmp("system_reset")
        boot.result(TIMEOUT_S)
        self.qmp("set-action", reboot="shutdown")

    def kill(self):
        self._qemu.kill()
        self._qemu.wait()

    def kernel_log(self):
        """What has reached the serial port. Each line starts with its level, as in <4>."""
        return (self.shared / "kernel.log").read_text(errors="replace")

    def mark_kernel_log(self):
        """Waits for all that the kernel has logged, and returns an offset in kernel_log()."""
        mark = f"lab: mark {next(self._marks)}\n"
        self.write("/dev/kmsg", f"<6>{mark}")
        return wait_until(lambda: self.kernel_log().find(mark) + 1, what=mark) - 1 + len(mark)

    def expect_warnings(self, *patterns):
        """Lets kernel warnings that match these regular expressions pass, for this test."""
        self.expected_warnings += patterns

    def unexpected_warnings(self, since):
        """The kernel's warnings, and worse, from an offset that mark_kernel_log() gave."""
        end = self.mark_kernel_log()
        lines = re.finditer(r"^<(\d+)>.*", self.kernel_log()[since:end], re.MULTILINE)
        warnings = [line[0] for line in lines if int(line[1]) % 8 <= syslog.LOG_WARNING]
        expected = self.expected_warnings
        return [line for line in warnings if not any(re.search(each, line) for each in expected)]
