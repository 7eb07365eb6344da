"""A run: the targets, the hosts, and rounds of faults with an audit in each."""

import collections
import contextlib

from harness import BUILD, ROOT

from . import holdings
from .daemon import Daemon
from .faults import AFTER_FIRST_ROUND, LASTING, REPLACING
from .guests import BlkGuest, ScsiGuest
from .layout import Layout
from .stage import Stage
from .tcp_hosts import IscsiHost, NvmeHost

LOG_LINES_SHOWN = 30
CYCLE_ROUNDS = 10
LONG_LIFE_ROUNDS = 3  # At the end of a cycle no process is replaced, so that small leaks add up.


class ChaosError(AssertionError):
    """Its cause is the complaint itself."""


class Run:
    """Its files go into `directory`, which must be empty.

    With `sabotage`, that fault of the test plugin's takes the place of all others.
    """

    def __init__(self, seed, directory, sabotage=None):
        self.seed = seed
        self.steps = 0
        self.audits = 0
        self.rpc_counts = collections.Counter()
        self.stage = None
        self._directory = directory
        self._sabotage = sabotage
        self._daemons = []
        self._hosts = []
        self._baselines = {}

    def play(self, should_go_on):
        """Plays whole rounds for as long as `should_go_on(self)` says."""
        with contextlib.ExitStack() as teardown:
            try:
                self._set_up(teardown)
                while should_go_on(self):
                    self._play_round()
                self._stop_hosts()
                self.stage.check_hosts()
                while self._daemons:
                    self._daemons.pop().close()
            except Exception as error:
                raise ChaosError(self._explain(error)) from error

    def _set_up(self, teardown):
        teardown.callback(self._stop_hosts)
        teardown.callback(self._kill_daemons)
        for name, cores in (("far", 1), ("near", 2)):
            self._daemons.append(Daemon(name, self._directory, cores, self.rpc_counts))
            self._daemons[-1].wait_ready()
        far, near = self._daemons
        layout = Layout(near, far, self._directory, self._sabotage)
        excused = set()
        for kind, door in ((NvmeHost, layout.nvme), (IscsiHost, layout.iscsi)):
            for index, listener in enumerate(door.listeners):
                self._hosts.append(kind(f"{door.name}{index}", door, listener, self.seed, excused))
        self._hosts += [ScsiGuest(f"scsi{i}", layout.scsi, self.seed, excused) for i in range(2)]
        self._hosts += [BlkGuest(door.name, door, self.seed, excused) for door in layout.doors[3:]]
        self.stage = Stage(self.seed, layout, self._hosts, excused)
        for host in self._hosts:
            host.start()
        with self._at_rest():
            self.stage.wait(lambda: holdings.is_deserted(near), "the hosts' connections to end")
            self._baselines = {daemon: holdings.measure(daemon) for daemon in self._daemons}

    def _stop_hosts(self):
        for host in self._hosts:
            host.should_stop = True
        for host in self._hosts:
            if host.is_alive():
                host.join()

    def _kill_daemons(self):
        for host in self._hosts:
            host.should_stop = True
        for daemon in self._daemons:
            daemon.kill()
            with contextlib.suppress(AssertionError):  # The failure has been reported.
                daemon.close()

    def _play_round(self):
        if not self._sabotage:
            self._play_faults()
        with self._at_rest():
            for daemon in reversed(self._daemons):
                holdings.audit(daemon, self._baselines[daemon])
        self.audits += 1

    def _play_faults(self):
        """Replaces the processes first, so that those which are audited have lived through much."""
        stage = self.stage
        if self.audits % CYCLE_ROUNDS < CYCLE_ROUNDS - LONG_LIFE_ROUNDS:
            kinds = REPLACING + (AFTER_FIRST_ROUND if self.audits else ())
            for kind in stage.random.sample(kinds, len(kinds)):
                before = stage.counts[kind]
                self._step(*self._others(), kind)
                if stage.counts[kind] == before:
                    self._step(kind)
        for kind in stage.random.sample(LASTING, len(LASTING)):
            self._step(kind, *self._others())

    def _others(self):
        return self.stage.random.choices(LASTING, k=self.stage.random.randint(0, 2))

    def _step(self, *kinds):
        self.steps += 1
        self.stage.play(kinds)

    @contextlib.contextmanager
    def _at_rest(self):
        self.stage.dwell()
        self.stage.note("every host reads every block, and leaves")
        self.stage.call_roll("sweep")
        with self.stage.sent_away(self._hosts):
            yield
        self.stage.call_roll("sample")

    def _explain(self, error):
        if self.stage:
            # A host's complaint may be why a fault could not go on.
            others = [host for host in self._hosts if host.failure not in (None, error)]
            steps = self.stage.recent
        else:
            others = steps = []
        lines = [f"Seed {self.seed} failed in step {self.steps}: {error}"]
        lines += getattr(error, "__notes__", [])
        lines += [f"Also {host.name}: {host.failure!r}" for host in others]
        lines += ["", "The last steps:", *steps]
        for daemon in self._daemons:
            lines += ["", f"The end of the {daemon.name} target's log:"]
            lines += daemon.log().splitlines()[-LOG_LINES_SHOWN:]
        command = f"KEELWAY_BUILD={BUILD} {ROOT}/test/chaos/run --seed {self.seed}"
        command += f" --rounds {self.audits + 1}"
        command += f" --sabotage {self._sabotage}" if self._sabotage else ""
        return "\n".join([*lines, "", f"For the same faults again: {command}"])

    def io_counts(self):
        """For each protocol, what its hosts counted."""
        totals = collections.defaultdict(collections.Counter)
        for host in self._hosts:
            totals[host.PROTOCOL].update(host.counts)
        return totals
