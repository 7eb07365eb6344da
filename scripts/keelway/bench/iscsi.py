"""An iSCSI target: Keelway's daemon, or SPDK's iscsi_tgt."""

import contextlib
from dataclasses import replace

from .targets import Export, RpcTarget


class IscsiTarget(RpcTarget):
    """Each disk is LUN 0 of a node with groups of its own, whose tag is the port."""

    SPDK_PROGRAM = "iscsi_tgt"

    def _set_up(self) -> None:
        self._rpc.framework_wait_init()

    def new_export(self) -> Export:
        export = super().new_export()
        return replace(export, nqn="iqn" + export.nqn.removeprefix("nqn"))

    def _publish(self, disk: str, export: Export, undo: contextlib.ExitStack | None) -> None:
        tag = export.port
        portal = {"host": export.url_host, "port": str(export.port)}
        node = {
            "alias_name": disk,
            "luns": [{"bdev_name": disk, "lun_id": 0}],
            "pg_ig_maps": [{"pg_tag": tag, "ig_tag": tag}],
            "queue_depth": 64,
            "disable_chap": True,
        }
        objects: tuple[tuple[str, dict[str, object], dict[str, object]], ...] = (
            ("portal_group", {"tag": tag}, {"portals": [portal]}),
            ("initiator_group", {"tag": tag}, {"initiators": ["ANY"], "netmasks": ["ANY"]}),
            ("target_node", {"name": export.nqn}, node),
        )
        for kind, key, params in objects:
            self._rpc.call(f"iscsi_create_{kind}", key | params)
            if undo:
                undo.callback(self._rpc.call, f"iscsi_delete_{kind}", key)
