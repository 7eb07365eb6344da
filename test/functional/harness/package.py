"""Debian packages, made by debian/rules from the build under test."""

import os
import shutil
import subprocess

from .paths import BUILD, ROOT


def run(*command, **options):
    """Returns the standard output of a command, which must succeed."""
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def install(root):
    # Meson logs to the build, and tests may run side by side.
    run("flock", BUILD, "meson", "install", "-C", BUILD, "--no-rebuild", "--destdir", root)


def _stage(root):
    """Moves an installation from the build's prefix to /usr. Only two files name the prefix."""
    install(root / "build")
    (daemon,) = root.rglob("bin/nvmf_tgt")
    prefix = f"/{daemon.parents[1].relative_to(root / 'build')}"
    (root / "tree").mkdir()
    usr = daemon.parents[1].rename(root / "tree/usr")
    for path in (*usr.rglob("keelway.pc"), *usr.rglob("keelway.service")):
        path.write_text(path.read_text().replace(prefix, "/usr"))
    return usr.parent


def build_packages(folder):
    """Returns the file of each package, by name."""
    tree = _stage(folder / "staged")
    source = folder / "source"
    for name in ("debian", "docs", "examples"):
        shutil.copytree(ROOT / name, source / name, symlinks=True)
    shutil.copy(ROOT / "README.md", source)
    env = os.environ | {
        "DEB_BUILD_OPTIONS": "nostrip noautodbgsym",
        "DEB_BUILD_PROFILES": "" if list(tree.rglob("rbd.so")) else "pkg.keelway.norbd",
        "DEB_RULES_REQUIRES_ROOT": "no",
        "DPKG_DEB_COMPRESSOR_TYPE": "none",
    }
    run("debian/rules", "clean", cwd=source, env=env)
    run("debian/rules", "binary", f"STAGED={tree}", cwd=source, env=env)
    return {path.name.split("_")[0]: path for path in folder.glob("*.deb")}
