"""What a power cut could leave of one directory, worked out from a target's system calls.

A file's contents last once the file has been synced, and its name once the directory has. Until
then, each change to the directory may or may not have reached the medium, whatever its order.
"""

import itertools
import re
import subprocess
from dataclasses import dataclass
from pathlib import Path

import pytest

from harness import wait_until

CALLS = "openat,write,pwrite64,fallocate,fsync,fdatasync,rename,unlink,sendto,sendmsg"
TEXT = re.compile(r'[<"]((?:\\x[0-9a-f]{2})+)')


@dataclass
class File:
    cached: bytes = b""
    synced: bytes = b""


class Directory:
    def __init__(self, path):
        self.path = path
        self._trace = path.with_name(path.name + ".trace")
        self._names = {}
        self._synced_names = {}
        self._unsynced_changes = []

    def launcher(self):
        """For start_target. With -D the target stays our own child."""
        command = ["strace", "-D", "-f", "-y", "-xx", "-s1000000", f"-e{CALLS}", "-o", self._trace]
        if subprocess.run([*command, "true"], check=False).returncode != 0:
            pytest.skip("this machine does not let strace trace")
        return command

    def add_unsynced(self, name, content):
        """As a process leaves a file if it is killed right after renaming it."""
        (self.path / name).write_bytes(content)
        self._change({name: File(content, content)})

    def _change(self, change):
        self._names |= change
        self._unsynced_changes.append(change)

    def _calls(self, pid):
        """A send counts from its beginning, and any other call from its end."""
        end = re.compile(rf"^{pid} +\+\+\+", re.MULTILINE)
        wait_until(lambda: end.search(self._trace.read_text()), what="the end of the trace")
        begun = {}
        for line in self._trace.read_text().splitlines():
            thread, call = line.split(maxsplit=1)
            if call.startswith("send"):
                yield "send"
            elif call.endswith("<unfinished ...>"):
                begun[thread] = call.removesuffix(" <unfinished ...>")
            elif re.search(r"\) += \d", call) and not call.startswith("<... send"):
                yield begun.pop(thread, "") + call.rpartition("resumed>")[2]

    def _apply(self, call):
        kind = call.partition("(")[0]
        texts = [bytes.fromhex(text.replace("\\x", "")) for text in TEXT.findall(call)]
        path = Path(texts[-1 if kind == "openat" else 0].decode()) if texts else Path()
        file = self._names.get(path.name)
        if path == self.path and kind == "fsync":
            self._synced_names, self._unsynced_changes = dict(self._names), []
        elif path.parent != self.path:
            return
        elif kind == "openat" and "O_EXCL" in call:
            self._change({path.name: File()})
        elif kind == "unlink":
            self._change({path.name: None})
        elif kind == "rename":
            self._change({path.name: None, Path(texts[1].decode()).name: file})
        elif kind == "write":
            file.cached += texts[1]
        elif kind == "pwrite64":
            at = int(re.findall(r"(\d+)\)", call)[0])
            file.cached = file.cached[:at] + texts[1] + file.cached[at + len(texts[1]) :]
        elif kind == "fallocate":
            offset, length = re.findall(r"(\d+), (\d+)\)", call)[0]
            file.cached = file.cached.ljust(int(offset) + int(length), b"\0")
        elif kind in ("fsync", "fdatasync"):
            file.synced = file.cached

    def _remains(self, unread):
        for chosen in itertools.product([False, True], repeat=len(self._unsynced_changes)):
            names = dict(self._synced_names)
            for change in itertools.compress(self._unsynced_changes, chosen):
                names |= change
            files = [(name, file) for name, file in sorted(names.items()) if file]
            files = [(name, file) for name, file in files if name not in unread]
            yield tuple((name, file.synced) for name, file in files)
            yield tuple((name, file.cached) for name, file in files)

    def cuts(self, target, answers, unread=()):
        """Each distinct outcome: its files, and the most answers that can have been sent before it.

        The target must have ended, and `answers` counts the last messages that it sent. The files
        in `unread` are left out, which makes for fewer outcomes.
        """
        calls = list(self._calls(target.pid))
        answered = answers - calls.count("send")
        outcomes = {}
        for call in calls:
            if call == "send":
                answered += 1
            else:
                self._apply(call)
            outcomes |= dict.fromkeys(self._remains(unread), max(answered, 0))
        return [(dict(files), count) for files, count in outcomes.items()]
