"""Debian's kernel, and an initramfs for it, made once and kept in a cache."""

import fcntl
import hashlib
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from harness import ROOT

CACHE = Path(os.environ.get("KEELWAY_VM_CACHE") or ROOT / ".deps/vm").resolve()
KERNEL_PACKAGE = "linux-image-6.12-amd64"
INIT = Path(__file__).with_name("init.sh")
BOOT_MODULES = ("virtio_pci", "virtio_console", "9pnet_virtio", "9p", "overlay", "configfs")
# The modules that a guest can load. They are stored unpacked, since xz is slow under emulation.
MODULES = re.compile(
    r"(arch|block|crypto|lib|virt)/"
    r"|fs/(9p|configfs|ext4|jbd2|mbcache|netfs|overlayfs|xfs)"
    r"|net/(9p|core|ipv4/udp_tunnel|ipv6/ip6_udp_tunnel|sched/sch_netem|tls)"
    r"|drivers/(block|char/virtio|iommu|md|net/veth|nvme|pci|vfio|virtio|infiniband/(core|sw/rxe))"
    r"|drivers/scsi/(device_handler|iscsi_tcp|libiscsi|scsi_|sd_mod|sg\.|virtio_scsi)"
)


class LabError(Exception):
    """The lab itself failed, as opposed to what ran in it."""


def _run(*command, **options):
    env = os.environ | {"PATH": os.environ["PATH"] + ":/usr/sbin:/sbin", "LC_ALL": "C"}
    try:
        done = subprocess.run(command, capture_output=True, env=env, **options)
    except FileNotFoundError:
        raise LabError(f"{command[0]} is missing; run scripts/setup.sh --test") from None
    if done.returncode:
        raise LabError(f"{command[0]} failed: {done.stderr.decode(errors='replace')}")
    return done.stdout


def _download(folder):
    try:
        relations = _run("apt-cache", "depends", KERNEL_PACKAGE).decode()
    except LabError:
        relations = ""
    package = re.search(r"Depends: (linux-image-\S+)", relations)
    if not package:
        raise LabError(
            f"apt knows no {KERNEL_PACKAGE}; put bookworm-security among its sources, "
            "and run apt-get update"
        )
    print(f"Fetching {package[1]} into {CACHE}", file=sys.stderr)
    _run("apt-get", "download", package[1], cwd=folder)
    return next(folder.glob("*.deb"))


def _make_kernel(result):
    with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
        tree = Path(scratch)
        _run("dpkg-deb", "--extract", _download(tree), tree)
        (modules,) = tree.glob("**/lib/modules/*")
        wanted = []
        for path in modules.glob("kernel/**/*.ko.xz"):
            if MODULES.match(str(path.relative_to(modules / "kernel"))):
                wanted.append(path)
            else:
                path.unlink()
        _run("xz", "--decompress", *wanted)
        (result / "lib/modules").mkdir(parents=True)
        modules.rename(result / "lib/modules" / modules.name)
        for name in ("vmlinuz", "config"):
            (tree / f"boot/{name}-{modules.name}").rename(result / name)
        _run("depmod", "--basedir", result, modules.name)


def _make_initramfs(result, kernel):
    (modules,) = kernel.glob("lib/modules/*")
    tree = result / "tree"
    for name in ("bin", "modules"):
        (tree / name).mkdir(parents=True)
    shutil.copy("/bin/busybox", tree / "bin")
    (tree / "bin/sh").symlink_to("busybox")
    shutil.copy(INIT, tree / "init")
    (tree / "init").chmod(0o755)
    (tree / "modules-path").write_text(str(modules))
    plan = _run("modprobe", "-d", kernel, "-S", modules.name, "-a", "-D", *BOOT_MODULES).decode()
    for order, path in enumerate(dict.fromkeys(re.findall(r"^insmod (.+\.ko)", plan, re.M))):
        shutil.copy(path, tree / f"modules/{order:02}-{Path(path).name}")
    names = "\n".join(str(path.relative_to(tree)) for path in sorted(tree.rglob("*")))
    archive = _run("busybox", "cpio", "-o", "-H", "newc", input=names.encode(), cwd=tree)
    (result / "initramfs").write_bytes(archive)
    shutil.rmtree(tree)


def _cached(kind, recipe, make):
    """Checkouts that share the cache may differ, so an entry is named after its recipe."""
    entry = CACHE / f"{kind}-{hashlib.sha256(repr(recipe).encode()).hexdigest()[:12]}"
    if entry.exists():
        return entry
    CACHE.mkdir(parents=True, exist_ok=True)
    with (CACHE / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not entry.exists():
            partial = CACHE / "partial"
            shutil.rmtree(partial, ignore_errors=True)
            partial.mkdir()
            make(partial)
            partial.rename(entry)
    return entry


def prepare():
    """Returns the paths of the kernel and the initramfs."""
    kernel = _cached("kernel", (KERNEL_PACKAGE, MODULES.pattern), _make_kernel)
    recipe = (str(kernel), os.listdir(kernel / "lib/modules"), BOOT_MODULES, INIT.read_text())
    boot = _cached("boot", recipe, lambda result: _make_initramfs(result, kernel))
    return kernel / "vmlinuz", boot / "initramfs"
