"""Facts about the machines, and the processor time that they spend."""

import os
import re
import resource
from collections.abc import Sequence
from itertools import zip_longest
from pathlib import Path

from keelway.system import read

from .model import KIB
from .processes import Machine


def _field(text: str, name: str) -> str:
    match = re.search(rf"^{name}\s*[:=]\s*(.*)$", text, re.MULTILINE)
    return match[1].strip('"') if match else ""


def kib_field(text: str, name: str) -> int:
    return int(_field(text, name).removesuffix("kB") or 0)


def facts(machine: Machine) -> dict[str, str]:
    text = machine.shell("""
        cat /proc/cpuinfo /proc/meminfo /etc/os-release
        echo "cores: $(nproc)"
        echo "kernel: $(uname -sr)"
        echo "congestion: $(cat /proc/sys/net/ipv4/tcp_congestion_control)"
        echo "fio: $(fio --version)"
    """)
    huge_kib = kib_field(text, "HugePages_Total") * kib_field(text, "Hugepagesize")
    found = {
        "Processor": _field(text, "model name"),
        "Cores": _field(text, "cores"),
        "Virtual machine": "yes" if "hypervisor" in _field(text, "flags") else "",
        "Memory": f"{kib_field(text, 'MemTotal') / KIB / KIB:.1f} GiB",
        "Hugepages": f"{huge_kib // KIB} MiB" if huge_kib else "none",
        "System": _field(text, "PRETTY_NAME"),
        "Kernel": _field(text, "kernel"),
        "TCP congestion control": _field(text, "congestion"),
        "fio": _field(text, "fio"),
    }
    return {name: value for name, value in found.items() if value}


def hugepage_shortfall(machine: Machine, mib: int) -> str | None:
    """Why a program of SPDK's cannot have so many hugepages there, if it cannot."""
    text = machine.shell("""
        cat /proc/meminfo
        while read -r _ folder kind _; do
            [ "$kind" = hugetlbfs ] && [ -w "$folder" ] && echo "mounted: yes"
        done < /proc/mounts
        true
    """)
    return shortfall_in(text, mib)


def shortfall_in(meminfo: str, mib: int) -> str | None:
    pages = kib_field(meminfo, "HugePages_Free") - kib_field(meminfo, "HugePages_Rsvd")
    if pages * kib_field(meminfo, "Hugepagesize") < mib * KIB:
        return f"fewer than {mib} MiB were free"
    return None if _field(meminfo, "mounted") else "no writable hugetlbfs was mounted"


def reserves_hugepages() -> bool:
    return kib_field(read(Path("/proc/meminfo")), "HugePages_Total") > 0


def spdk_build_faults(tree: Path) -> list[str]:
    """What keeps this build from being SPDK at its best."""
    config = read(tree / "mk/config.mk").replace("?=", "=")
    faults = ["as a debug build"] if _field(config, "CONFIG_DEBUG") == "y" else []
    return faults + (["without --enable-lto"] if _field(config, "CONFIG_LTO") == "n" else [])


def physical_cores(cores: Sequence[int]) -> list[list[int]]:
    """Groups the hardware threads that share a core."""
    groups: dict[str, list[int]] = {}
    for core in cores:
        siblings = read(Path(f"/sys/devices/system/cpu/cpu{core}/topology/thread_siblings_list"))
        groups.setdefault(siblings or str(core), []).append(core)
    return list(groups.values())


def halves(groups: Sequence[Sequence[int]]) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Two halves that share no core, if there are two. In each, second threads come last."""
    if len(groups) == 1:
        groups = [[thread] for thread in groups[0]]

    def threads(half: Sequence[Sequence[int]]) -> tuple[int, ...]:
        return tuple(each for rank in zip_longest(*half) for each in rank if each is not None)

    middle = len(groups) // 2
    return threads(groups[:middle]), threads(groups[middle:])


def process_seconds(pid: int) -> float:
    fields = read(Path(f"/proc/{pid}/stat")).rpartition(")")[2].split()
    return sum(map(int, fields[11:13])) / os.sysconf("SC_CLK_TCK")


def children_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def machine_seconds() -> float:
    user, nice, system, _, _, irq, softirq = map(int, read(Path("/proc/stat")).split()[1:8])
    return (user + nice + system + irq + softirq) / os.sysconf("SC_CLK_TCK")
