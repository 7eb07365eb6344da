"""This side of the conversation with agent.py."""

import contextlib
import itertools
import json
import os
import threading

from .image import LabError


class Call:
    """A request, and what has come back so far."""

    def __init__(self, what, on_output=None):
        self.what = what
        self.output = bytearray()
        self.pid = None
        self.started = threading.Event()
        self.finished = threading.Event()
        self._on_output = on_output or self.output.extend
        self._last = {}

    def receive(self, message):
        if "output" in message:
            self._on_output(message["output"].encode("latin-1"))
            return
        if "pid" in message:
            self.pid = message["pid"]
        else:
            self._last = message
            self.finished.set()
        self.started.set()

    def result(self, timeout):
        if not self.finished.wait(timeout):
            output = self.output.decode(errors="replace")
            raise AssertionError(f"waited {timeout} s in vain for {self.what}\n{output}")
        if "errno" in self._last:
            raise OSError(self._last["errno"], os.strerror(self._last["errno"]), self.what)
        if "result" not in self._last:
            raise LabError(f"the guest stopped during {self.what}")
        return self._last["result"]


class Channel:
    """Threads may share it."""

    def __init__(self, connection):
        self._connection = connection
        self._calls = {}
        self.boot = self.expect_boot()
        self._ids = itertools.count(1)
        self._sending = threading.Lock()
        self._ended = False
        threading.Thread(target=self._receive, daemon=True).start()

    def expect_boot(self):
        self._calls[0] = Call("the boot")
        return self._calls[0]

    def request(self, operation, *arguments, on_output=None):
        call = Call(f"{operation} {arguments[0]}", on_output)
        with self._sending:
            if self._ended:
                raise LabError(f"the guest stopped before {call.what}")
            number = next(self._ids)
            self._calls[number] = call
            self._connection.sendall(json.dumps([number, operation, arguments]).encode() + b"\n")
        return call

    def _receive(self):
        with contextlib.suppress(OSError, ValueError), self._connection.makefile("rb") as lines:
            for message in map(json.loads, lines):
                call = self._calls[message["id"]]
                call.receive(message)
                if call.finished.is_set():
                    del self._calls[message["id"]]
        with self._sending:
            self._ended = True
        for call in self._calls.values():
            call.receive({})
