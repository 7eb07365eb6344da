"""Where faults happen: their choices, their nesting, and the roll call that follows them."""

import collections
import contextlib
import random
import time

from harness import wait_until

from .faults import KINDS

PATIENCE_S = 90
STEPS_KEPT = 30


class NotNowError(Exception):
    """An outer fault has taken all that this one could use."""


class Stage:
    """Its choices depend on the seed alone, and never on timing."""

    def __init__(self, seed, layout, hosts, excused):
        self.random = random.Random(seed)
        self.layout = layout
        self.hosts = hosts
        self.counts = collections.Counter()
        self.recent = collections.deque(maxlen=STEPS_KEPT)
        self._excused = excused
        self._taken = []  # For each fault under way, its kind and what it has taken.
        self._start = time.monotonic()

    def note(self, text):
        indent = "  " * max(len(self._taken) - 1, 0)
        self.recent.append(f"{time.monotonic() - self._start:9.3f} s  {indent}{text}")

    def play(self, kinds):
        """Each fault comes inside the one before it, if it can. Then everything must work again."""
        self._nest(*kinds)
        self.call_roll("sample")
        self._excused.clear()

    def _nest(self, kind, *inner_kinds):
        self._taken.append((kind, []))
        with contextlib.suppress(NotNowError), KINDS[kind](self):
            self.dwell()
            if inner_kinds:
                self._nest(*inner_kinds)
            self.note(f"end of {kind}")
        self._taken.pop()

    def call_roll(self, how):
        for host in self.hosts:
            host.roll_call = how
        for host in self.hosts:
            self.wait(lambda host=host: not host.roll_call, f"{host.name} to read all its disks")

    def wait(self, condition, what):
        def is_met():
            self.check_hosts()
            self.layout.near.check_alive()
            self.layout.far.check_alive()
            return condition()

        wait_until(is_met, PATIENCE_S, what)

    def check_hosts(self):
        for host in self.hosts:
            if host.failure:
                host.failure.add_note(f"The host was {host.name}.")
                raise host.failure

    # For the faults

    def pick(self, candidates, needs=lambda candidate: [candidate]):
        taken = [thing for _, things in self._taken for thing in things]
        free = [each for each in candidates if not any(thing in taken for thing in needs(each))]
        if not free:
            raise NotNowError
        return self.random.choice(free)

    def pick_host(self):
        """Each protocol is as likely as another, however many hosts it has."""
        protocol = self.random.choice(list(dict.fromkeys(map(type, self.hosts))))
        return self.pick([host for host in self.hosts if type(host) is protocol])

    def take(self, *things):
        self._taken[-1][1].extend(things)

    def begin(self, subject, excused=()):
        kind = self._taken[-1][0]
        self.counts[kind] += 1
        self.note(f"{kind}: {subject}")
        self._excused.update(excused)

    def confirm(self, condition, what):
        """Waits for a fault to bite, unless an outer one might keep it from doing so."""
        if len(self._taken) == 1:
            self.wait(condition, what)

    def dwell(self):
        time.sleep(self.random.choice([0, 0.01, 0.03, 0.06]))

    def hosts_of(self, *doors):
        return [host for host in self.hosts if host.door in doors]

    def count(self, name):
        return sum(host.counts[name] for host in self.hosts)

    @contextlib.contextmanager
    def sent_away(self, hosts):
        for host in hosts:
            host.should_stay_away = True
        self.wait(lambda: all(host.is_away for host in hosts), "the hosts to leave")
        yield
        for host in hosts:
            host.should_stay_away = False
        self.wait(lambda: not any(host.is_away for host in hosts), "the hosts to return")

    def wait_for_far_paths(self):
        def are_up():
            listed = self.layout.near.rpc("bdev_nvme_get_controllers")
            return all(path["state"] == "enabled" for each in listed for path in each["ctrlrs"])

        self.wait(are_up, "our own host to reconnect")
