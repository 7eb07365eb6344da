"""Steps that the tests of the NVMe host share. A `host` is a Target that attaches controllers."""

from . import fio
from .waiting import wait_until


def attach(host, export, name="Nvme0", **params):
    method, params = fio.attach(export, name, **params)
    return host.rpc(method, **params)


def bdevs(host):
    return {bdev["name"]: bdev for bdev in host.rpc("bdev_get_bdevs")}


def state(host, name="Nvme0"):
    return host.rpc("bdev_nvme_get_controllers", name=name)[0]["ctrlrs"][0]["state"]


def wait_for_state(host, *states):
    wait_until(lambda: state(host) in states, what=f"the controller to be {states}")


def wait_for_bdevs(host, *names):
    wait_until(lambda: sorted(bdevs(host)) == list(names), what=f"bdevs {names}")


def saved_calls(host):
    calls = host.rpc("framework_get_config", name="bdev")
    return [(call["method"], call["params"]) for call in calls if "nvme" in call["method"]]


def options(**params):
    """The call that sets the host's options."""
    return "bdev_nvme_set_options", params
