"""What the functional tests share: real processes, private sockets and waits on conditions."""

from .paths import BUILD, ROOT
from .ports import free_port
from .target import Export, RpcError, Target
from .waiting import shortest, wait_until

__all__ = ["BUILD", "ROOT", "Export", "RpcError", "Target", "free_port", "shortest", "wait_until"]
