"""One result of `keelway doctor`."""

import argparse
from dataclasses import dataclass
from typing import Literal

from .client import Json
from .daemon import rpc_command
from .text import kept_call

# A note needs no action. A warning costs speed, or may cause trouble. A problem stops something.
Status = Literal["ok", "note", "warning", "problem"]


@dataclass(frozen=True)
class Finding:
    check: str
    status: Status
    message: str
    remedy: str | None = None
    command: str | None = None


def of_missing(call: Json, status: Status, options: argparse.Namespace) -> Finding:
    return Finding(
        "missing",
        status,
        kept_call(call),
        f"`state_forget_kept_call {call['id']}` gives it up. Or mend the cause, and then:",
        rpc_command(options, "state_retry_kept_calls"),
    )
