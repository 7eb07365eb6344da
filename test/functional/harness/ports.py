"""TCP ports that no other test, in this run or another, is given."""

import secrets
import socket

# Below the kernel's ephemeral range, so no outgoing connection takes a port before its test does.
PORTS = range(20000, 32768)

_claims = []


def claim_port():
    """Returns a port that is unused on every address, and a socket that keeps it ours."""
    for _ in PORTS:
        port = secrets.choice(PORTS)
        # An abstract socket name is a lock with the scope of a port, and it dies with its holder.
        claim = socket.socket(socket.AF_UNIX)
        try:
            claim.bind(f"\0keelway-test-port-{port}")
            socket.create_server(
                ("", port),
                family=socket.AF_INET6 if socket.has_dualstack_ipv6() else socket.AF_INET,
                dualstack_ipv6=socket.has_dualstack_ipv6(),
            ).close()
        except OSError:
            claim.close()
            continue
        return port, claim
    raise RuntimeError(f"no TCP port is free from {PORTS.start} to {PORTS.stop - 1}")


def free_port():
    """Returns a port that is this process's until the test ends."""
    port, claim = claim_port()
    _claims.append(claim)
    return port


def release_ports():
    while _claims:
        _claims.pop().close()
