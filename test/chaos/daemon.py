"""A target with a state file, which can be killed and started again."""

import errno
import os
import re
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from harness import BUILD, RpcError, Target, wait_until
from harness.handover import fail_an_upgrade
from harness.target import RPC_TIMEOUT_S

# Without glibc's caches, what is freed shows as free at once.
EXACT_HEAP = "glibc.malloc.tcache_count=0:glibc.malloc.arena_max=1:glibc.pthread.stack_cache_size=0"
# An upgrade has deadlines of 2 and 5 s, which a busy machine can miss. The old process carries on.
TOO_SLOW = re.compile(r"within \d+ m?s")
UPGRADE_TRIES = 5


class Daemon(Target):
    def __init__(self, name, directory, core_count, counts):
        self.name = name
        self._counts = counts
        self._counting = threading.Lock()
        self._upgrade_s = 0.2  # How long the last one took.
        cores = sorted(os.sched_getaffinity(0))[-core_count:]
        super().__init__(
            *("--state", directory / f"{name}.json"),
            *("--plugin", BUILD / "test/plugin/chaos.so"),
            cpumask=hex(sum(1 << core for core in cores)),
            env=os.environ | {"GLIBC_TUNABLES": EXACT_HEAP},
        )
        self.sockets = self._directory

    def _launch(self, *more_args, **popen_options):
        return super()._launch("-S", self._directory, *more_args, **popen_options)

    def _exchange(self, request):
        """Reads to the connection's end, where a second answer would show."""
        with socket.socket(socket.AF_UNIX) as connection:
            connection.settimeout(RPC_TIMEOUT_S)
            connection.connect(self.socket_path)
            connection.sendall(request)
            with connection.makefile("rb") as stream:
                line = stream.readline()
                connection.shutdown(socket.SHUT_WR)
                rest = stream.read()
        assert not rest, f"{request} was answered again, with {rest}"
        with self._counting:
            self._counts["RPCs answered"] += bool(line)
        return line

    def rpc_once_free(self, method, /, **params):
        """For a bdev or a controller whose last user lets go only when its I/O has ended."""

        def is_made():
            try:
                self.rpc(method, **params)
            except RpcError as error:
                if error.code != -errno.EBUSY and "claimed" not in error.message:
                    raise
                return False
            return True

        wait_until(is_made, what=f"{method} {params} not to be refused as busy")

    def check_alive(self):
        status = self.process.poll()
        assert status is None, f"the {self.name} target exited with {status}"

    def crash_and_restart(self):
        self.check_alive()
        self._restart(self.process)

    def crash_amid_upgrade(self, share):
        """Kills both processes, once that share of an upgrade's usual time has passed."""
        self.check_alive()
        successor = self.start_successor("--scsi-guests-reconnect")
        time.sleep(share * self._upgrade_s)
        # The old one may have handed over, and the new one may have missed a deadline.
        ended = self.process.poll(), successor.poll()
        self._restart(successor, self.process)
        assert ended in ((None, None), (0, None), (None, 1)), f"the processes ended with {ended}"

    def crash_amid_call(self, delay_s, call):
        """Says whether the call was answered first."""

        def is_answered():
            try:
                call()
            except ConnectionError:
                return False
            return True

        self.check_alive()
        with ThreadPoolExecutor(1) as pool:
            answered = pool.submit(is_answered)
            time.sleep(delay_s)
            self.process.kill()
        self._restart(self.process)
        self._counts["RPCs cut short by a kill"] += not answered.result()
        return answered.result()

    def _restart(self, *processes):
        for process in processes:
            process.kill()
        for process in processes:
            process.wait()
        self.process = self._launch()
        self.pid = self.process.pid
        self.wait_ready()
        kept = self.rpc("state_get_kept_calls")
        assert not kept, f"the restart left out {kept}"

    def be_upgraded(self):
        start = time.monotonic()
        self._despite_deadlines(lambda: self.upgrade("--scsi-guests-reconnect"))
        self._upgrade_s = time.monotonic() - start

    def be_left_by_a_successor(self):
        self._despite_deadlines(lambda: fail_an_upgrade(self))

    def _despite_deadlines(self, attempt):
        for tries_left in reversed(range(UPGRADE_TRIES)):
            seen = len(self.log())
            try:
                return attempt()
            except (AssertionError, ConnectionError):
                self.check_alive()
                self.wait_ready()
                if not tries_left or not TOO_SLOW.search(self.log()[seen:]):
                    raise
                self._counts["upgrades repeated for a missed deadline"] += 1
        return None
