"""nvmf_tgt in a guest, driven from outside."""

import itertools

from harness import BUILD, Export, Target, sanitizers
from harness.target import DEFAULT_NQN

from . import soft_roce

_numbers = itertools.count()


class GuestTarget(Target):
    """Pinned to the second processor by default, which leaves the first to the kernel and hosts."""

    def __init__(self, guest, *args, cpumask="0x2", env=None, launcher=()):
        self.guest = guest
        self.socket_path = f"/run/keelway-{next(_numbers)}.sock"
        self._waits_for_rpc = "--wait-for-rpc" in args
        self._end_was_seen = False
        cores = ["-m", cpumask] if cpumask else []
        self._command = [*launcher, BUILD / "app/nvmf_tgt", "-r", self.socket_path, *cores, *args]
        self._env = env
        self._processes = []
        self.process = self._launch()
        self.pid = self.process.pid

    def _launch(self, *more_args):
        self._processes.append(self.guest.start([*self._command, *more_args], env=self._env))
        return self._processes[-1]

    def _exchange(self, request):
        return self.guest.exchange(self.socket_path, request)

    def _read_proc(self, name):
        return self.guest.read_bytes(f"/proc/{self.pid}/{name}")

    def _list_proc(self, name):
        return self.guest.listdir(f"/proc/{self.pid}/{name}")

    def export(
        self, *bdev_names, trtype="TCP", nqn=DEFAULT_NQN, address=None, port=4420, **options
    ):
        """Serves the bdevs, as namespaces 1 and up of a new subsystem, to any host."""
        existing = [each["trtype"] for each in self.rpc("nvmf_get_transports")]
        if options or trtype.upper() not in existing:
            self.rpc("nvmf_create_transport", trtype=trtype, **options)
        export = Export(nqn, address or soft_roce.address(), port, trtype.upper())
        return self._serve(export, bdev_names)

    def log(self):
        return "".join(process.output for process in self._processes)

    def close(self):
        """Fails unless the target ends cleanly. A crash that the test missed is caught here."""
        status = 0 if self._end_was_seen else self.stop()
        assert not sanitizers.has_report(self.log()), f"nvmf_tgt has a report:\n{self.log()}"
        assert status == 0, f"nvmf_tgt exited with {status}:\n{self.log()}"
