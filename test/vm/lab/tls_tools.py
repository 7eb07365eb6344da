"""A later Debian's nvme-cli and tlshd, unpacked aside: Debian 12 has nothing for NVMe's TLS."""

import functools
import shutil

from . import image

PACKAGES = ("nvme-cli", "ktls-utils")
SOURCE = "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] {} {} main\n"
MIRROR = "http://deb.debian.org/debian"


def _unpack(release, result):
    state = result / "apt"
    for name in ("lists/partial", "archives/partial"):
        (state / name).mkdir(parents=True)
    (state / "status").touch()
    (state / "sources.list").write_text(SOURCE.format(MIRROR, release))
    settings = {
        "Dir::State": state,
        "Dir::State::status": state / "status",
        "Dir::Cache": state,
        "Dir::Etc::SourceList": state / "sources.list",
        "Dir::Etc::SourceParts": "-",
    }
    apt = ["apt-get", *(f"-o{name}={value}" for name, value in settings.items())]
    image._run(*apt, "update")
    image._run(*apt, "install", "--yes", "--download-only", "--no-install-recommends", *PACKAGES)
    for package in state.glob("archives/*.deb"):
        image._run("dpkg-deb", "--extract", package, result)
    shutil.rmtree(state)


class TlsTools:
    """`release` is Debian's name for it. Make one before the guest boots, which caches folders."""

    def __init__(self, release):
        unpack = functools.partial(_unpack, release)
        self.tree = image._cached("tls-tools", (release, PACKAGES), unpack)

    def command(self, program, *arguments):
        """The arguments that run one of the tree's programs with the tree's own libraries."""
        libraries = self.tree / "usr/lib/x86_64-linux-gnu"
        loader = libraries / "ld-linux-x86-64.so.2"
        return [loader, "--library-path", libraries, self.tree / "usr/sbin" / program, *arguments]
