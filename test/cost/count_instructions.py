#!/usr/bin/env python3
"""Counts user-space instructions per 4 KiB I/O with callgrind; docs/io_cost.md has the method.

It needs valgrind, and in $KEELWAY_BUILD (or build/) a build without link-time optimisation.
"""

import argparse
import contextlib
import re
import resource
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[1] / "functional"))

from harness import BUILD, Export, Target, free_port, nvme, wait_until
from harness.nvme_tcp import Controller
from harness.nvmf import add_disk, add_namespace, listen

IO_SIZE = 4096
BATCHES = (20, 120)
DEPTHS = (32, 1)
OPERATIONS = {"read": nvme.read(0, IO_SIZE), "write": nvme.write(0, bytes(IO_SIZE))}
CONNECTIONS_PER_HOST = 10
COPY = re.compile(r"_*mem(cpy|move|set)")
# A pass that takes a command, or sends an answer, is not idle.
WORK = re.compile(r"^fn=(kw_req_|_*(libc_)?send|kw_rdma_(on_sent|flush))", re.MULTILINE)
EACH_PASS = ("--dump-before=kw_reactor_poll", "--combine-dumps=yes", "--separate-threads=yes")


def callgrind(output, *options):
    plain_output = ["--compress-strings=no", "--compress-pos=no", f"--callgrind-out-file={output}"]
    return ["valgrind", "--quiet", "--tool=callgrind", *plain_output, *options]


def instructions(profile, without_object=None):
    """Adds up what each function executed itself, apart from the copying functions."""
    total, is_counted, is_call, in_object = 0, False, False, None
    for line in profile.splitlines():
        if line.startswith("ob="):
            in_object = line[3:]
        elif line.startswith("fn="):
            is_counted = in_object != without_object and not COPY.match(line[3:])
        elif line[:1].isdigit() and is_counted and not is_call:
            total += int(line.split()[-1])
        # The line after this one repeats the cost of the function that was called.
        is_call = line.startswith("calls=")
    return total


def per_io(count, operation, depth):
    """`count` runs so many batches. What a run costs whatever its length drops out."""
    short, long = (count(operation, depth, batches) for batches in BATCHES)
    if long <= short:
        sys.exit("callgrind saw no I/O: use a build with symbols and no link-time optimisation")
    return round((long - short) / ((BATCHES[1] - BATCHES[0]) * depth))


def report(label, count):
    cells = [per_io(count, operation, depth) for depth in DEPTHS for operation in OPERATIONS]
    print(f"| {label} |", " | ".join(f"{cell:,}" for cell in cells), "|", flush=True)


def count_pcie(output):
    program = BUILD / "test/cost/pcie_load"

    def count(operation, depth, batches):
        load = [program, operation, str(depth), str(batches), "lockstep"]
        command = [*callgrind(output, "--toggle-collect=counted_*"), *load]
        subprocess.run(command, check=True, capture_output=True)
        return instructions(output.read_text(), without_object=str(program))

    report("PCIe driver", count)


def add_subsystems(target, port, numbers):
    for number in numbers:
        disk = add_disk(target, "null", None, f"Null{number}")
        export = target.export(disk, nqn=f"nqn.2016-06.io.spdk:cnode{number}", port=port)
    return export


def add_idle_connections(export, count, connections):
    for _ in range(count // CONNECTIONS_PER_HOST):
        controller = connections.enter_context(Controller(export, kato_ms=0))
        for _ in range(CONNECTIONS_PER_HOST - 1):
            controller.io_queue()


def start_counted_target(output, undo, cpumask="0x1"):
    target = Target(launcher=callgrind(output, *EACH_PASS), cpumask=cpumask)
    undo.callback(target.close)
    target.wait_ready(timeout=300)
    return target


def instructions_of_io(output, start):
    with output.open() as profile:
        profile.seek(start)
        passes = profile.read().split("\npart:")
    return sum(instructions(each) for each in passes if is_io(each))


def count_rdma(output, undo, address):
    target = start_counted_target(output, undo, cpumask="0x2")
    export = Export("nqn.2016-06.io.spdk:cnode0", address, 4420, "RDMA")
    target.rpc("nvmf_create_transport", trtype="RDMA")
    target.rpc("nvmf_create_subsystem", nqn=export.nqn, allow_any_host=True)
    add_namespace(target, export, add_disk(target, "null", None))
    listen(target, export)
    where = f"trtype:RDMA adrfam:IPv4 traddr:{address} trsvcid:4420 subnqn:{export.nqn}"

    def count(operation, depth, batches):
        start = output.stat().st_size
        load = f"-q {depth} -o {IO_SIZE} -w {operation} -d {batches * depth} -k 600000".split()
        command = [BUILD / "app/nvme_perf", "-r", where, *load]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        nqn = export.nqn
        wait_until(lambda: not target.rpc("nvmf_subsystem_get_qpairs", nqn=nqn), timeout=300)
        return instructions_of_io(output, start)

    # The first run pays for what is set up once.
    count("read", max(DEPTHS), BATCHES[0])
    report("Target, RDMA", count)


def count_target(output, undo):
    target = start_counted_target(output, undo)
    port = free_port()

    def measure(label, export):
        def count(operation, depth, batches):
            start = output.stat().st_size
            for _ in range(batches):
                queue.run_all([OPERATIONS[operation]] * depth)
            # Its answer shows that the pass of the last batch is over, and so in the file.
            queue.run(nvme.flush())
            return instructions_of_io(output, start)

        with Controller(export, kato_ms=0) as controller:
            queue = controller.io_queue()
            queue.run_all([*OPERATIONS.values()] * max(DEPTHS))
            queue.run(nvme.flush())
            report(label, count)

    export = add_subsystems(target, port, range(1))
    measure("Target, TCP", export)
    with contextlib.ExitStack() as connections:
        add_idle_connections(export, 10, connections)
        measure("with 10 idle connections", export)
        add_idle_connections(export, 990, connections)
        measure("with 1,000 idle connections", export)
    measure("with 1,000 subsystems", add_subsystems(target, port, range(1, 1000)))


def is_io(profile):
    """Whether this pass worked on the batches, and not on the Flush that marks their end."""
    return WORK.search(profile) and "fn=execute_flush" not in profile


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rdma", metavar="ADDRESS", help="count the RDMA target there instead")
    address = parser.parse_args().rdma
    if not shutil.which("valgrind"):
        sys.exit("valgrind is not installed")
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    columns = [f"{name.title()}, depth {depth}" for depth in DEPTHS for name in OPERATIONS]
    print("| Path |", " | ".join(columns), "|\n" + "|---" * (len(columns) + 1) + "|")
    with contextlib.ExitStack() as undo:
        folder = Path(undo.enter_context(tempfile.TemporaryDirectory(prefix="keelway-")))
        if address:
            count_rdma(folder / "target", undo, address)
        else:
            count_pcie(folder / "pcie")
            count_target(folder / "target", undo)


if __name__ == "__main__":
    main()
