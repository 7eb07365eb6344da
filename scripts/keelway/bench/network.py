"""A veth pair between two private network namespaces, which end with their holders."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

from .model import BenchError, NotRunError
from .processes import last_lines, run, started

TARGET_ADDRESS = "10.0.0.1"
HOST_ADDRESS = "10.0.0.2"


@dataclass(frozen=True)
class Link:
    """The target's address, and the commands that enter each end's namespace."""

    address: str
    target: tuple[str, ...] = ()
    host: tuple[str, ...] = ()


@contextlib.contextmanager
def _namespace() -> Iterator[str]:
    with started(["unshare", "--net", "sh", "-c", "echo; read _"]) as holder:
        assert holder.stdout
        if not holder.stdout.readline():
            reason = last_lines(holder.communicate()[1])
            raise NotRunError(f"a network namespace needs root: {reason}")
        yield str(holder.pid)


@contextlib.contextmanager
def veth_pair(mtu: int) -> Iterator[Link]:
    with _namespace() as target, _namespace() as host:
        link = Link(TARGET_ADDRESS, ("nsenter", "-n", "-t", target), ("nsenter", "-n", "-t", host))
        try:
            run([*link.target, *f"ip link add kw0 type veth peer name kw0 netns {host}".split()])
        except BenchError as error:
            raise NotRunError(f"cannot make a veth pair: {error}") from None
        for enter, address in ((link.target, TARGET_ADDRESS), (link.host, HOST_ADDRESS)):
            # With segmentation offload, veth passes 64 KiB packets whatever its MTU.
            script = f"addr add {address}/24 dev kw0\nlink set kw0 mtu {mtu} gso_max_segs 1 up\n"
            run([*enter, "ip", "-batch", "-"], script)
        yield link
