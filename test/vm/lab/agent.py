"""Runs in the guest, and does what guest.py asks through a virtio serial port.

Each message is a line of JSON, and bytes travel as Latin-1. A request gets any number of messages
with its id; the last has "result" or "errno". Imports are few because each is slow here.
"""

import _socket
import _thread
import json
import os
import time

sending = _thread.allocate_lock()


def send(**message):
    data = json.dumps(message).encode() + b"\n"
    with sending:
        while data:
            data = data[os.write(port, data) :]


def spawn(id, script, env):
    reader, writer = os.pipe()
    streams = [
        (os.POSIX_SPAWN_OPEN, 0, "/dev/null", os.O_RDONLY, 0),
        (os.POSIX_SPAWN_DUP2, writer, 1),
        (os.POSIX_SPAWN_DUP2, writer, 2),
    ]
    with open(reader, "rb", buffering=0) as output:
        try:
            pid = os.posix_spawn(
                "/bin/sh",
                ["sh", "-ec", script],
                os.environ | env,
                file_actions=streams,
                setsid=True,
                setsigdef=[13, 25],  # Python ignores SIGPIPE and SIGXFSZ.
            )
        finally:
            os.close(writer)
        send(id=id, pid=pid)
        while data := output.read(1 << 16):
            send(id=id, output=data.decode("latin-1"))
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def signal(_, pid, number):
    os.killpg(pid, number)


def read(_, path):
    with open(path, "rb") as file:
        return file.read().decode("latin-1")


def write(_, path, data):
    with open(path, "wb") as file:
        file.write(data.encode("latin-1"))


def listdir(_, path):
    return sorted(os.listdir(path))


def exchange(_, path, data):
    connection = _socket.socket(_socket.AF_UNIX)
    try:
        connection.connect(path)
        connection.sendall(data.encode("latin-1"))
        line = b""
        while not line.endswith(b"\n") and (more := connection.recv(1 << 16)):
            line += more
        return line.decode("latin-1")
    finally:
        connection.close()


OPERATIONS = {each.__name__: each for each in (spawn, signal, read, write, listdir, exchange)}


def serve(id, operation, arguments):
    try:
        send(id=id, result=OPERATIONS[operation](id, *arguments))
    except OSError as error:
        send(id=id, errno=error.errno)


def open_port():
    # The kernel learns of its ports a moment after the driver has loaded.
    while True:
        for name in os.listdir("/dev"):
            if name.startswith("vport") and name.endswith("p1"):
                return os.open(f"/dev/{name}", os.O_RDWR)
        time.sleep(0.01)


port = open_port()
send(id=0, result=None)
with open(port, "rb", closefd=False) as requests:
    for request in requests:
        _thread.start_new_thread(serve, tuple(json.loads(request)))
