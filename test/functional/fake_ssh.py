"""Stands in for ssh: logs the command, runs it here, and serves the tunnel that -L asks for."""

import contextlib
import socket
import subprocess
import sys
import threading
from pathlib import Path


def in_background(function, *arguments):
    threading.Thread(target=function, args=arguments, daemon=True).start()


def relay(source, sink):
    with contextlib.suppress(OSError):
        while data := source.recv(65536):
            sink.sendall(data)
        sink.shutdown(socket.SHUT_WR)


def forward(listener, far_address):
    while True:
        near, _ = listener.accept()
        far = socket.create_connection(far_address)
        in_background(relay, near, far)
        in_background(relay, far, near)


*options, line = sys.argv[1:]
for option in options:
    if option.startswith("-L"):
        near_host, near_port, far_host, far_port = option[2:].split(":")
        server = socket.create_server((near_host, int(near_port)))
        in_background(forward, server, (far_host, int(far_port)))
with Path("ssh.log").open("a") as log:
    print(line, file=log)
sys.exit(subprocess.call(["sh", "-c", line]))
