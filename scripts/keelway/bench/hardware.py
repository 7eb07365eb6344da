"""Facts about the machines, and the processor time that they spend."""

import os
import re
import resource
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


def has_hugepages(machine: Machine, mib: int) -> bool:
    text = machine.run(["cat", "/proc/meminfo", "/proc/mounts"])
    free_kib = kib_field(text, "HugePages_Free") * kib_field(text, "Hugepagesize")
    return " hugetlbfs " in text and free_kib >= mib * KIB


def process_seconds(pid: int) -> float:
    fields = read(Path(f"/proc/{pid}/stat")).rpartition(")")[2].split()
    return sum(map(int, fields[11:13])) / os.sysconf("SC_CLK_TCK")


def children_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def machine_seconds() -> float:
    user, nice, system, _, _, irq, softirq = map(int, read(Path("/proc/stat")).split()[1:8])
    return (user + nice + system + irq + softirq) / os.sysconf("SC_CLK_TCK")
