"""fio's job files and results, and its server on a host that is reached over ssh."""

import contextlib
import json
from collections.abc import Iterator, Sequence

from .model import KIB, PERCENTILES, BenchError, Load, Metrics
from .processes import Command, Machine, core_list, free_port, last_lines, started

# The server runs anyone's commands, so it listens on loopback alone, behind ssh's tunnel.
# It ends when ssh's input does.
SERVER = """
    port=$1; shift
    "$@" --server="ip:127.0.0.1,$port" >&2 &
    until grep -q ":$(printf %04X "$port") 00000000:0000 0A" /proc/net/tcp; do
        kill -0 $! || exit 1
        sleep 0.05
    done
    echo ready
    read _
    kill $!
"""


def job_text(
    engine: dict[str, object], load: Load, cores: Sequence[int], seconds: float, warmup: int
) -> str:
    options = engine | {
        "thread": 1,
        "direct": 1,
        "allow_file_create": 0,
        "group_reporting": 1,
        "norandommap": 1,
        "randrepeat": 0,
        "time_based": 1,
        "runtime": f"{max(1, round(seconds * 1000))}ms",
        "ramp_time": warmup,
        "rw": load.pattern,
        "bs": load.size,
        "iodepth": load.depth,
        "numjobs": load.connections,
        "cpus_allowed": core_list(cores),
        "cpus_allowed_policy": "split",
        "lat_percentiles": 1,
        "clat_percentiles": 0,
        "percentile_list": ":".join(PERCENTILES),
        "unified_rw_reporting": 1,
    }
    if load.pattern.endswith("rw"):
        options["rwmixread"] = load.read_percent
    if load.sizes:
        options["bssplit"] = ":".join(f"{size}/{percent}" for size, percent in load.sizes)
        options["percentage_random"] = load.random_percent
        options["blockalign"] = min(size for size, _ in load.sizes)
        del options["bs"]
    return "[bench]\n" + "".join(f"{name}={value}\n" for name, value in options.items())


def parse(output: str) -> Metrics:
    try:
        report, _ = json.JSONDecoder().raw_decode(output, output.index("{\n"))
        job = (report.get("jobs") or report["client_stats"])[0]
        if job["error"]:
            raise BenchError(f"fio's job ended with error {job['error']}")
        figures = job["mixed"]
        latency = figures["lat_ns"]
        return {
            "iops": figures["iops"],
            "mib_per_s": figures["bw"] / KIB,
            "mean_us": latency["mean"] / 1000,
            "host_cores": (job["usr_cpu"] + job["sys_cpu"])
            / 100
            * (job["job_runtime"] / figures["runtime"]),
        } | {f"p{p}_us": latency["percentile"][f"{float(p):f}"] / 1000 for p in PERCENTILES}
    except (ValueError, LookupError, ZeroDivisionError):
        raise BenchError(f"fio reported no I/O: {last_lines(output)}") from None


@contextlib.contextmanager
def client_for(machine: Machine, fio: Command) -> Iterator[Command]:
    """The local command that runs, on the machine, the job file that is appended to it."""
    if not machine.host.ssh:
        yield machine.command([*fio, "--output-format=json"])
        return
    # Two ports, or a tunnel to this same machine would lead into itself.
    port = near_port = free_port()
    while near_port == port:
        near_port = free_port()
    tunnel = ["-oExitOnForwardFailure=yes", f"-L127.0.0.1:{near_port}:127.0.0.1:{port}"]
    with started(machine.command(["sh", "-c", SERVER, "sh", str(port), *fio], tunnel)) as server:
        assert server.stdout
        if not server.stdout.readline():
            reason = last_lines(server.communicate()[1])
            raise BenchError(f"fio's server did not start on {machine.name}: {reason}")
        yield ["fio", "--output-format=json", f"--client=ip:127.0.0.1,{near_port}"]
