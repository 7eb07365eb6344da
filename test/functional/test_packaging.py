"""The Debian packages and the Python package, installed and used away from the checkout."""

import json
import os
import re
import subprocess
import sys

import pytest

from harness import BUILD, ROOT, fio
from harness.nvmf import MIB, add_ram_disk
from harness.package import build_packages, run
from harness.target import Export

NQN = "nqn.2016-06.io.spdk:cnode1"
PRIVATE = ["unshare", "--mount", "--net", "--pid", "--kill-child"]
# A RAM disk over this machine's root takes what dpkg writes. There is no systemd in its /run.
IN_AN_OVERLAY = """
    mount -t tmpfs tmpfs changes
    mkdir changes/upper changes/work
    mount -t overlay -o lowerdir=/,upperdir=changes/upper,workdir=changes/work overlay root
    mount -t proc proc root/proc
    mount --rbind /dev root/dev
    mount --rbind /sys root/sys
    for folder in /run /mnt "$CHECKOUT"; do
        mkdir -p "root$folder"
        mount -t tmpfs tmpfs "root$folder"
    done
    cp *.deb host.json job.sh root/mnt
    ip link set lo up
    chroot root env -i PATH=/usr/sbin:/usr/bin:/sbin:/bin sh -exc "$SCRIPT"
    cp root/mnt/disk.img root/mnt/security.txt .
"""
AS_ROOT = """
    cd /mnt
    dpkg --no-triggers --path-include='*' -i *.deb
    systemd-analyze verify --man=no keelway.service
    systemd-analyze security --offline=true --threshold=25 keelway.service > security.txt
    make -C /usr/share/doc/libkeelway-dev/examples
    runuser -u keelway -- sh -ex job.sh
    dpkg --no-triggers --purge $(for file in *.deb; do echo "${file%%_*}"; done)
    test ! -e /usr/share/keelway
"""
AS_THE_USER = """
    export KEELWAY_SOCKET=/mnt/rpc.sock
    daemon="nvmf_tgt -r $KEELWAY_SOCKET --state /mnt/state.json -f /mnt/pid --background"
    job="fio --name=job --thread --ioengine=$(echo /usr/lib/*/fio/keelway_bdev.so) {options}
        --spdk_json_conf=host.json --filename=Nvme0n1 --bs=4k --iodepth=16 --rw=randwrite --size=1m"
    truncate -s 1M disk.img
    $daemon
    keelway export --nqn {nqn} disk.img
    $job
    old=$(cat pid)
    $daemon --takeover
    test "$(cat pid)" != "$old"
    $job --verify_only
    keelway-rpc spdk_kill_instance SIGTERM
"""


@pytest.fixture(scope="module")
def version():
    return run(BUILD / "app/nvmf_tgt", "--version").split()[1]


def test_the_changelog_has_the_release(version):
    assert (ROOT / "debian/changelog").read_text().startswith(f"keelway ({version}) ")


@pytest.mark.timeout(300)
def test_the_debian_packages_do_the_main_job(tmp_path):
    if os.geteuid() != 0 or subprocess.run([*PRIVATE, "true"]).returncode != 0:
        pytest.skip("needs root, and namespaces")
    assert {"keelway", "libkeelway1", "libkeelway-dev"} < build_packages(tmp_path).keys()
    pattern = fio.Pattern()
    options = " ".join(f"--{name}={value}" for name, value in pattern.options.items())
    (tmp_path / "job.sh").write_text(AS_THE_USER.format(options=options, nqn=NQN))
    fio.write_config(tmp_path / "host.json", fio.attach(Export(NQN, "127.0.0.1", 4420)))
    for name in ("changes", "root"):
        (tmp_path / name).mkdir()
    env = os.environ | {"CHECKOUT": str(ROOT), "SCRIPT": AS_ROOT}
    run(*PRIVATE, "sh", "-ec", IN_AN_OVERLAY, cwd=tmp_path, env=env)
    assert (tmp_path / "disk.img").read_bytes() == pattern.written(0, MIB, 4096)
    assert "Overall exposure level" in (tmp_path / "security.txt").read_text()


def test_the_python_package(target, version, tmp_path):
    home = tmp_path / "python"
    offline = ["--no-index", "--no-build-isolation", "--no-compile"]
    run(sys.executable, "-m", "pip", "install", *offline, "--target", home, ROOT)
    assert (home / f"keelway-{version}.dist-info").is_dir()

    def python(*arguments):
        """-S leaves it the standard library alone."""
        env = {"PYTHONPATH": str(home), "KEELWAY_SOCKET": target.socket_path}
        return run(sys.executable, "-S", *arguments, cwd=tmp_path, env=env)

    name = add_ram_disk(target)
    assert json.loads(python(home / "bin/keelway-rpc", "bdev_get_bdevs"))[0]["name"] == name
    assert name in python(home / "bin/keelway", "ls")
    example = re.search(r"```python\n(.*?)```", (ROOT / "docs/install.md").read_text(), re.S)[1]
    assert python("-c", example).splitlines()[0] == "Scratch 16384"
    assert "Scratch" in [each["name"] for each in target.rpc("bdev_get_bdevs")]
