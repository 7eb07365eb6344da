"""Linux's NVMe target, nvmet."""

from harness import Export

from . import soft_roce

CONFIG = "/sys/kernel/config/nvmet"
FIRST_PORT = 4430


class LinuxTarget:
    def __init__(self, guest):
        self._guest = guest
        self._count = 0
        guest.run("""
            modprobe -a configfs nvmet-rdma nvmet-tcp
            mountpoint -q /sys/kernel/config || mount -t configfs none /sys/kernel/config
        """)

    def export(self, path, trtype, nqn=None):
        """Serves a file, in blocks of 4096 bytes, as namespace 1 of a new subsystem."""
        nqn = nqn or f"nqn.2016-06.io.spdk:linux{self._count + 1}"
        subsystem = f"{CONFIG}/subsystems/{nqn}"
        self._guest.run(f"""
            mkdir {subsystem} {subsystem}/namespaces/1
            echo 1 > {subsystem}/attr_allow_any_host
            echo {path} > {subsystem}/namespaces/1/device_path
            echo 1 > {subsystem}/namespaces/1/buffered_io
            echo 1 > {subsystem}/namespaces/1/enable
        """)
        return self.add_port(nqn, trtype)

    def add_port(self, nqn, trtype):
        self._count += 1
        export = Export(nqn, soft_roce.address(), FIRST_PORT + self._count, trtype)
        subsystem, port = f"{CONFIG}/subsystems/{nqn}", f"{CONFIG}/ports/{self._count}"
        self._guest.run(f"""
            mkdir {port}
            echo {trtype.lower()} > {port}/addr_trtype
            echo ipv4 > {port}/addr_adrfam
            echo {export.address} > {port}/addr_traddr
            echo {export.port} > {port}/addr_trsvcid
            ln -s {subsystem} {port}/subsystems/
        """)
        return export

    def set_ana_state(self, export, state):
        port = f"{CONFIG}/ports/{export.port - FIRST_PORT}"
        self._guest.run(f"echo {state} > {port}/ana_groups/1/ana_state")

    def remove_all(self):
        if self._count:
            self._guest.run(f"""
                cd {CONFIG}
                rm ports/*/subsystems/*
                rmdir ports/* subsystems/*/namespaces/1 subsystems/*
            """)
