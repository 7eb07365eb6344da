"""Linux's NVMe target, nvmet."""

from harness import Export

from . import soft_roce

CONFIG = "/sys/kernel/config/nvmet"


class LinuxTarget:
    def __init__(self, guest):
        self._guest = guest
        self._count = 0
        guest.run("""
            modprobe -a configfs nvmet-rdma nvmet-tcp
            mountpoint -q /sys/kernel/config || mount -t configfs none /sys/kernel/config
        """)

    def export(self, path, trtype):
        """Serves a file, in blocks of 4096 bytes, as namespace 1 of a new subsystem."""
        self._count += 1
        nqn = f"nqn.2016-06.io.spdk:linux{self._count}"
        export = Export(nqn, soft_roce.address(), 4430 + self._count, trtype)
        subsystem, port = f"{CONFIG}/subsystems/{nqn}", f"{CONFIG}/ports/{self._count}"
        self._guest.run(f"""
            mkdir {subsystem} {subsystem}/namespaces/1 {port}
            echo 1 > {subsystem}/attr_allow_any_host
            echo {path} > {subsystem}/namespaces/1/device_path
            echo 1 > {subsystem}/namespaces/1/buffered_io
            echo 1 > {subsystem}/namespaces/1/enable
            echo {trtype.lower()} > {port}/addr_trtype
            echo ipv4 > {port}/addr_adrfam
            echo {export.address} > {port}/addr_traddr
            echo {export.port} > {port}/addr_trsvcid
            ln -s {subsystem} {port}/subsystems/
        """)
        return export

    def remove_all(self):
        if self._count:
            self._guest.run(f"""
                cd {CONFIG}
                rm ports/*/subsystems/*
                rmdir ports/* subsystems/*/namespaces/1 subsystems/*
            """)
