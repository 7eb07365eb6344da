"""An installed copy: what it offers plugins, and the example built and run against it alone."""

import json
import os
import re
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest

from harness import BUILD, ROOT, fio, nvme
from harness.nvmf import KIB, MIB, add_disk
from harness.package import install, run
from test_plugins import build, refusal
from test_rpc_py import output, rpc_py

pytest_plugins = ["harness.nvmf_fixtures"]


def symbols(path, selection):
    return {line.split()[-1] for line in run("nm", "-D", selection, path).splitlines()}


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    root = tmp_path_factory.mktemp("installed")
    install(root)
    (package,) = root.rglob("keelway.pc")
    (daemon,) = root.rglob("nvmf_tgt")
    env = os.environ | {"PKG_CONFIG_PATH": str(package.parent), "PKG_CONFIG_SYSROOT_DIR": str(root)}
    return SimpleNamespace(root=root, bin=daemon.parent, lib=package.parents[1], env=env)


def test_the_public_functions_are_as_released(installed, tmp_path):
    """test/plugin/functions.txt only ever gains lines, and each new one a new symbol version."""
    library = installed.lib / "libkeelway.so"
    assert "[libkeelway.so.1]" in run("readelf", "-d", library)
    exported = symbols(library, "--defined-only")
    public = dict(name.split("@@") for name in exported if name.startswith("keelway_"))
    private = {name for name in exported if not name.startswith(("keelway_", "KEELWAY_"))}
    assert all(re.fullmatch(r"kw_\w+@@KEELWAY_PRIVATE_.*", name) for name in private)

    flags = run("pkg-config", "--cflags", "keelway", env=installed.env).split()
    strict = ["-std=c11", "-pedantic", "-Wall", "-Wextra", "-Werror", "-fsyntax-only", "-xc", "-"]
    source = "#include <keelway/bdev.h>\n"
    run("gcc", *flags, "-aux-info", tmp_path / "declared", *strict, input=source)
    declared = re.findall(r"extern (.*\b(keelway_\w+) \(.*);", (tmp_path / "declared").read_text())
    assert {name for _, name in declared} == public.keys()
    lines = sorted(f"{public[name]} {prototype}" for prototype, name in declared)
    assert lines == (ROOT / "test/plugin/functions.txt").read_text().splitlines()

    used = {name.split("@")[0] for name in symbols(BUILD / "test/plugin/probe.so", "-u")}
    assert public.keys() <= used, "the probe must exercise each of them"


def test_the_programs_find_the_installed_library(installed):
    for program in ("nvmf_tgt", "nvme_perf"):
        found = re.search(r"libkeelway\S* => (\S+)", run("ldd", installed.bin / program))
        assert Path(found[1]).resolve().parent == installed.lib.resolve()


def test_the_tool_runs_away_from_the_checkout(installed, target):
    assert json.loads(run(installed.bin / "keelway", "ls", "--json", "-s", target.socket_path))


@pytest.mark.parametrize("command", [(), ("bdev_get_bdevs",), ("save_config",)])
def test_the_client_goes_by_its_installed_name(installed, command):
    usage = run(installed.bin / "keelway-rpc", *command, "-h")
    assert usage.startswith(" ".join(["usage: keelway-rpc", *command]))


def test_the_example_from_source_to_io(installed, start_target, attach, tmp_path):
    source = shutil.copytree(ROOT / "examples/plugin", tmp_path / "away")
    run(
        "make",
        "-B",
        "-C",
        source,
        "install",
        f"PLUGINDIR={installed.lib}/keelway",
        env=installed.env,
    )
    plugin_dir = run("pkg-config", "--variable=plugindir", "keelway", env=installed.env).strip()
    assert str(installed.lib / "keelway").endswith(plugin_dir)

    def start(*args):
        return start_target("--plugin", "cbt", *args, program=installed.bin / "nvmf_tgt")

    def rpc(line):
        return run(installed.bin / "keelway-rpc", "-s", target.socket_path, *line.split())

    def changes(flags=""):
        listed = json.loads(rpc(f"bdev_cbt_get_changes Tracked {flags}"))
        return [(change["offset"], change["length"]) for change in listed]

    target = start()
    assert "How much one mark covers" in rpc("bdev_cbt_create -h")
    assert rpc(f"bdev_cbt_create {add_disk(target, 'aio', tmp_path)} Tracked -c 64") == "Tracked\n"
    export = target.export("Tracked")
    assert changes("--reset") == [(0, 16 * MIB)]

    pattern = fio.Pattern()
    engine = {"ioengine": installed.lib / "fio/keelway_bdev.so", "bs": "4k", "iodepth": 16}
    job = {"rw": "randwrite", "offset": MIB, "size": MIB, **pattern.options}
    host = fio.write_config(tmp_path / "host.json", fio.attach(export))
    fio.run_fio(host, {"remote": job}, filename="Nvme0n1", **engine).check()
    queue = attach(export).io_queue()
    queue.run(nvme.write_zeroes(4 * MIB // 512 - 1, 2))
    queue.run(nvme.read(0, 512))
    queue.run(nvme.flush())
    assert changes() == changes("-r") == [(MIB, MIB), (4 * MIB - 64 * KIB, 128 * KIB)]
    assert changes() == []

    config = tmp_path / "saved.json"
    config.write_text(rpc("save_config"))
    before = target.rpc("bdev_get_bdevs")
    assert target.stop() == 0
    target = start("-c", config)
    assert target.rpc("bdev_get_bdevs") == before
    written = pattern.written(MIB, MIB, 4 * KIB)
    assert attach(export).io_queue().run(nvme.read(MIB // 512, MIB)).data == written
    rpc("bdev_cbt_delete Tracked")
    assert "cbt" not in rpc("save_config")
    assert target.stop() == 0

    jobs = {"local": job | {"offset": 2 * MIB, "filename": "Tracked"}}
    assert "plugins=" in fio.run_fio(config, jobs, **engine).output
    assert "'none'" in fio.run_fio(config, jobs, plugins="cbt,none", **engine).output
    fio.run_fio(config, jobs, plugins=source / "cbt.so", **engine).check()
    assert (tmp_path / "Disk0").read_bytes()[MIB : 3 * MIB] == pattern.written(
        MIB, 2 * MIB, 4 * KIB
    )


def test_the_rbd_plugin_loads_on_first_need(installed, start_target, tmp_path):
    """With a stand-in, which needs no Ceph."""
    root = shutil.copytree(installed.root, tmp_path / "copy", symlinks=True)
    daemon = root / installed.bin.relative_to(installed.root) / "nvmf_tgt"
    plugin = root / installed.lib.relative_to(installed.root) / "keelway/rbd.so"
    config = fio.write_config(tmp_path / "spdk.json", ("bdev_rbd_create", {}))
    lines = ["bdev_rbd_create", f"load_config -j {config}"]

    plugin.unlink(missing_ok=True)
    assert "line 1: bdev_rbd_create: Method not found" in refusal("-c", config, program=daemon)
    target = start_target(program=daemon)
    for line in lines:
        assert "needs the rbd plugin" in rpc_py(target.socket_path, line).stderr

    build(plugin, 'METHODS({"bdev_rbd_create", .handler = answer})')
    assert "bdev_rbd_create" not in target.rpc("rpc_get_methods")
    assert target.rpc("bdev_rbd_create") is True
    assert "Loaded the plugin" in start_target("-c", config, program=daemon).log()
    for line in lines:
        output(start_target(program=daemon), line)
    limited = start_target("--rpcs-allowed", "framework_wait_init", program=daemon)
    assert rpc_py(limited.socket_path, lines[0]).returncode == 2
    assert "Loaded the plugin" not in limited.log()


@pytest.mark.skipif(os.geteuid() != 0, reason="hiding headers needs root")
@pytest.mark.skipif(not (BUILD / "plugins/rbd/rbd.so").exists(), reason="Ceph is not installed")
def test_a_build_finds_ceph_that_is_installed_later(tmp_path):
    """As when scripts/test.sh follows scripts/demo.sh on a new machine."""
    without_headers = 'mount -t tmpfs tmpfs /usr/include/rados && exec "$@"'
    setup = ["meson", "setup", tmp_path, ROOT]
    run("unshare", "--mount", "sh", "-c", without_headers, "-", *setup)
    run(*setup, "--reconfigure", "-Drbd=enabled")
    assert "plugins/rbd/rbd.so" in (tmp_path / "build.ninja").read_text()
