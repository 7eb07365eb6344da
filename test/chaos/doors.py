"""The near target's subsystem, target node and vhost controllers, with their calls."""

from harness import Export, free_port, iscsi


class NvmeDoor:
    FIRST_NUMBER = 1
    name = "nvme"
    nqn = "nqn.2016-06.io.keelway:chaos"

    def __init__(self, daemon):
        self.daemon = daemon
        self.units = []
        self.listeners = [Export(self.nqn, "127.0.0.1", free_port()) for _ in range(2)]

    def create(self):
        self.daemon.rpc("nvmf_create_subsystem", nqn=self.nqn, allow_any_host=True)
        for unit in self.units:
            self.add(unit)
        for listener in self.listeners:
            self.listen(listener)

    def delete(self):
        self.daemon.rpc("nvmf_delete_subsystem", nqn=self.nqn)

    def add(self, unit):
        namespace = {"bdev_name": unit.bdev, "nsid": unit.number}
        self.daemon.rpc_once_free("nvmf_subsystem_add_ns", nqn=self.nqn, namespace=namespace)

    def remove(self, unit):
        self.daemon.rpc("nvmf_subsystem_remove_ns", nqn=self.nqn, nsid=unit.number)

    def has(self, unit):
        (subsystem,) = self.daemon.rpc("nvmf_get_subsystems", nqn=self.nqn)
        return any(each["nsid"] == unit.number for each in subsystem["namespaces"])

    def listen(self, listener):
        address = listener.listen_address
        self.daemon.rpc("nvmf_subsystem_add_listener", nqn=self.nqn, listen_address=address)

    def unlisten(self, listener):
        address = listener.listen_address
        self.daemon.rpc("nvmf_subsystem_remove_listener", nqn=self.nqn, listen_address=address)


class IscsiDoor:
    FIRST_NUMBER = 0
    name = "iscsi"
    iqn = f"{iscsi.NODE_BASE}:chaos"

    def __init__(self, daemon):
        self.daemon = daemon
        self.units = []
        self.listeners = [iscsi.Node(self.iqn, "127.0.0.1", free_port(), tag) for tag in (1, 2)]
        daemon.rpc("iscsi_create_initiator_group", tag=1, initiators=["ANY"], netmasks=["ANY"])
        for listener in self.listeners:
            self._open_portal(listener)

    def create(self):
        self.daemon.rpc_once_free(
            "iscsi_create_target_node",
            name=self.iqn,
            alias_name="chaos",
            luns=[{"bdev_name": unit.bdev, "lun_id": unit.number} for unit in self.units],
            pg_ig_maps=[{"pg_tag": listener.tag, "ig_tag": 1} for listener in self.listeners],
            queue_depth=8,
        )

    def delete(self):
        self.daemon.rpc("iscsi_delete_target_node", name=self.iqn)

    def add(self, unit):
        lun = {"bdev_name": unit.bdev, "lun_id": unit.number}
        self.daemon.rpc_once_free("iscsi_target_node_add_lun", name=self.iqn, **lun)

    def listen(self, listener):
        self._open_portal(listener)
        maps = [{"pg_tag": listener.tag, "ig_tag": 1}]
        self.daemon.rpc("iscsi_target_node_add_pg_ig_maps", name=self.iqn, pg_ig_maps=maps)

    def unlisten(self, listener):
        self.daemon.rpc("iscsi_delete_portal_group", tag=listener.tag)

    def _open_portal(self, listener):
        portals = [{"host": listener.address, "port": str(listener.port)}]
        self.daemon.rpc("iscsi_create_portal_group", tag=listener.tag, portals=portals)


class ScsiDoor:
    FIRST_NUMBER = 0
    name = "scsi"

    def __init__(self, daemon):
        self.daemon = daemon
        self.units = []

    def create(self):
        self.daemon.rpc("vhost_create_scsi_controller", ctrlr=self.name)
        for unit in self.units:
            self.add(unit)

    def add(self, unit):
        target = {"scsi_target_num": unit.number, "bdev_name": unit.bdev}
        self.daemon.rpc_once_free("vhost_scsi_controller_add_target", ctrlr=self.name, **target)

    def remove(self, unit):
        target = {"ctrlr": self.name, "scsi_target_num": unit.number}
        self.daemon.rpc("vhost_scsi_controller_remove_target", **target)


class BlkDoor:
    """Its one disk comes and goes with the controller."""

    FIRST_NUMBER = 0

    def __init__(self, daemon, name):
        self.daemon = daemon
        self.name = name
        self.units = []

    def create(self):
        self.add(self.units[0])

    def add(self, unit):
        self.daemon.rpc_once_free(
            "vhost_create_blk_controller", ctrlr=self.name, dev_name=unit.bdev
        )

    def delete(self):
        self.daemon.rpc_once_free("vhost_delete_controller", ctrlr=self.name)
