"""Stands between the two processes of a live upgrade, and changes the state that is handed over."""

import contextlib
import json
import os
import socket

from .handover import BATCH, HEADER, TIMEOUT_S, Kind
from .stream import receive


def _pass_on(source, destination, change=None):
    """One message. Returns its kind and its bytes."""
    *start, count, text_length, data_length = HEADER.unpack(receive(source, HEADER.size))
    batches = [socket.recv_fds(source, 1, BATCH)[1] for _ in range(0, count, BATCH)]
    text, data = receive(source, text_length), receive(source, data_length)
    if change:
        content = json.loads(text)
        change(content["parts"])
        text = json.dumps(content).encode()
    destination.sendall(HEADER.pack(*start, count, len(text), len(data)))
    for batch in batches:
        socket.send_fds(destination, [b"\0"], batch)
        for descriptor in batch:
            os.close(descriptor)
    if text or data:
        destination.sendall(text + data)
    return Kind(start[2]), data


def upgrade_with(target, change):
    """`change` gets the parts. Returns the successor's complaint, or None if it has taken over."""
    with contextlib.ExitStack() as stack:
        old, listener = (stack.enter_context(socket.socket(socket.AF_UNIX)) for _ in range(2))
        old.connect(target.socket_path)
        aside = f"{target.socket_path}.real"
        os.rename(target.socket_path, aside)
        listener.bind(target.socket_path)
        listener.listen()
        listener.settimeout(TIMEOUT_S)
        successor = target.start_successor()
        on_failure = stack.enter_context(contextlib.ExitStack())
        on_failure.callback(successor.wait)
        on_failure.callback(successor.kill)
        new = stack.enter_context(listener.accept()[0])
        os.rename(aside, target.socket_path)
        for end in (old, new):
            end.settimeout(TIMEOUT_S)
        old.sendall(new.recv(4096))
        _pass_on(old, new)
        _pass_on(new, old)
        _pass_on(old, new, change)
        kind, complaint = _pass_on(new, old)
        if kind == Kind.COMMIT:
            assert target.process.wait(TIMEOUT_S) == 0
            target.process, target.pid = successor, successor.pid
            on_failure.pop_all()
        else:
            assert successor.wait(TIMEOUT_S) == 1
    target.wait_ready()
    return None if kind == Kind.COMMIT else complaint.decode()
