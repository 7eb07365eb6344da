"""The faults. Each is a generator that breaks something, yields while it is broken, and mends it.

Others may come meanwhile. A fault `takes` what they must then leave alone, and excuses the hosts
that may lose their connections and the units whose commands may fail.
"""

import contextlib
import os
import signal

from .doors import BlkDoor

KINDS = {}
UPGRADES = "upgrades"  # Taken while I/O cannot end, which rightly fails an upgrade.
RESTARTS = "restarts"  # Taken while the near target could not attach the far one's disks.
GROWTH_BLOCKS = 4


def fault(function):
    KINDS[function.__name__] = contextlib.contextmanager(function)
    return function


@fault
def remove_namespace(stage):
    """Or a virtio-scsi target."""
    layout = stage.layout
    door = stage.pick([layout.nvme, layout.scsi])
    unit = stage.random.choice(door.units)
    stage.take(door)
    stage.begin(f"{unit.bdev} of {door.name}", excused=[unit])
    door.remove(unit)
    yield
    door.add(unit)


@fault
def remove_listener(stage):
    """Or an iSCSI portal."""
    door = stage.pick([stage.layout.nvme, stage.layout.iscsi])
    host = stage.random.choice(stage.hosts_of(door))
    stage.take(door)
    stage.begin(f"that of {host.name}", excused=[host])
    door.unlisten(host.listener)
    yield
    door.listen(host.listener)


@fault
def remove_subsystem(stage):
    """Or the iSCSI target node."""
    door = stage.pick([stage.layout.nvme, stage.layout.iscsi])
    stage.take(door)
    stage.begin(door.name, excused=[*stage.hosts_of(door), *door.units])
    door.delete()
    yield
    door.create()


@fault
def remove_bdev(stage):
    def needs(stack):
        doors = [unit.door for unit in stack.units]
        guests = stage.hosts_of(*(door for door in doors if isinstance(door, BlkDoor)))
        far = [stage.layout.far, stack.units[0].disk] if stack.kind == "nvme" else []
        return [stack, *doors, *guests, *far]

    stack = stage.pick(stage.layout.stacks, needs)
    blk_doors = [unit.door for unit in stack.units if isinstance(unit.door, BlkDoor)]
    guests = stage.hosts_of(*blk_doors)
    stage.take(*needs(stack))
    stage.begin(stack.name, excused=[*stack.units, *guests])
    with contextlib.ExitStack() as absence:
        with _without(stack):
            stack.delete(stage.layout.near)
            stage.dwell()
            # A virtio-blk controller cannot be given another bdev.
            absence.enter_context(stage.sent_away(guests))
            for door in blk_doors:
                door.delete()
            yield
            stack.create(stage.layout.near)
        for unit in stack.units:
            unit.door.add(unit)


def _without(stack):
    disks = dict.fromkeys(unit.disk for unit in stack.units)
    if stack.kind == "nvme":
        # Detaching the last path fails writes that the far target may still carry out.
        return stack.units[0].disk.failures_linger()
    return _wiped(disks if stack.kind == "malloc" else [])


@contextlib.contextmanager
def _wiped(disks):
    with contextlib.ExitStack() as wipes:
        for disk in disks:
            wipes.enter_context(disk.wiped())
        yield


@fault
def resize(stage):
    def stacks_on(file):
        return [each for each in stage.layout.stacks if each.units[0].disk is file.disk]

    file = stage.pick(stage.layout.files, lambda each: [stage.layout.far, *stacks_on(each)])
    total = file.disk.block_count + GROWTH_BLOCKS
    stage.begin(f"{file.disk.name} to {total} blocks")
    os.truncate(file.path, total * file.disk.block_size)
    for daemon, kind, name in file.openers:
        daemon.rpc(f"bdev_{kind}_rescan", name=name)

    def has_grown(stack):
        (bdev,) = stage.layout.near.rpc("bdev_get_bdevs", name=stack.units[0].bdev)
        return bdev["num_blocks"] == total

    stage.wait(lambda: all(map(has_grown, stacks_on(file))), "the bdevs to grow")
    file.disk.grow(GROWTH_BLOCKS)
    yield


def _pick_faulty(stage):
    return stage.pick([stack for stack in stage.layout.stacks if stack.error])


def _inject(stage, stack, io_type, error_type, count=1):
    params = {"name": stack.error, "io_type": io_type, "error_type": error_type, "num": count}
    stage.layout.near.rpc("bdev_error_inject_error", **params)


@fault
def inject_errors(stage):
    stack = _pick_faulty(stage)
    io_type = stage.random.choice(["read", "write", "all"])
    count = stage.random.randint(1, 20)
    stage.begin(f"{count} of {io_type} on {stack.error}", excused=stack.units)
    failed = stage.count("failed")
    _inject(stage, stack, io_type, "failure", count)
    stage.confirm(lambda: stage.count("failed") > failed, "a host to get the error")
    yield
    _inject(stage, stack, "clear", "failure")


@fault
def hold_io(stage):
    stack = _pick_faulty(stage)
    io_type = stage.random.choice(["read", "write", "all"])
    error_type = stage.random.choice(["pending", "pending", "nomem"])
    stage.take(UPGRADES)
    stage.begin(f"{io_type} on {stack.error}, as {error_type}")
    _inject(stage, stack, io_type, error_type, stage.random.randint(1, 20))
    yield
    _inject(stage, stack, "clear", error_type)
    stage.layout.near.rpc("bdev_error_resume_pending", name=stack.error)


@fault
def delay_io(stage):
    def set_latency(latency_us):
        # The usual latency may not exceed the rare one.
        for which in ("p99", "avg") if latency_us else ("avg", "p99"):
            params = {"latency_type": f"{which}_{op}", "latency_us": latency_us}
            stage.layout.near.rpc(
                "bdev_delay_update_latency", delay_bdev_name=stack.delay, **params
            )

    stack = _pick_faulty(stage)
    op = stage.random.choice(["read", "write", "write"])
    latency_us = stage.random.choice([500, 5_000, 50_000, 150_000])
    stage.begin(f"{op} on {stack.delay} by {latency_us} us")
    set_latency(latency_us)
    yield
    set_latency(0)


@fault
def limit_rate(stage):
    stack = stage.pick(stage.layout.stacks)
    bdev = stage.random.choice(stack.units).bdev
    stage.begin(bdev)
    stage.layout.near.rpc("bdev_set_qos_limit", name=bdev, rw_mbytes_per_sec=2)
    yield
    stage.layout.near.rpc("bdev_set_qos_limit", name=bdev, rw_mbytes_per_sec=0)


@fault
def cut_connection(stage):
    host = stage.pick_host()
    stage.begin(host.name, excused=[host])
    lost = host.counts["connections lost"]
    choice = stage.random.randrange(6)
    if stage.random.random() < 0.5:
        host.should_cut = True
    else:
        host.sever(choice)
    stage.confirm(lambda: host.counts["connections lost"] > lost, f"{host.name} to be cut off")
    yield


@fault
def cut_far_connection(stage):
    """Our own host has to reconnect and repeat its commands, and the hosts above see no error."""
    far = stage.pick([stage.layout.far])
    disk, export = stage.random.choice(list(stage.layout.far_exports.items()))
    listener = {"nqn": export.nqn, "listen_address": export.listen_address}
    stage.take(far, UPGRADES, RESTARTS)
    stage.begin(export.nqn)
    # The connection closes at once, but its writes are over only when the call returns.
    with disk.failures_linger():
        far.rpc("nvmf_subsystem_remove_listener", **listener)
    yield
    far.rpc("nvmf_subsystem_add_listener", **listener)
    stage.wait_for_far_paths()


@fault
def freeze_host(stage):
    host = stage.pick_host()
    stage.take(host)
    stage.begin(host.name)
    host.should_freeze = True
    stage.confirm(lambda: host.is_frozen, f"{host.name} to freeze")
    yield
    host.should_freeze = False


@fault
def freeze_target(stage):
    daemon = stage.pick([stage.layout.near, stage.layout.far])
    stage.take(daemon, UPGRADES, RESTARTS)
    if daemon is stage.layout.far:
        # A bdev whose I/O hangs stays claimed, and could not be added again.
        stage.take(*stage.layout.doors)
    stage.begin(daemon.name)
    daemon.process.send_signal(signal.SIGSTOP)
    if daemon is stage.layout.near:  # Nearly every other fault needs its RPCs.
        stage.dwell()
        daemon.process.send_signal(signal.SIGCONT)
    yield
    daemon.process.send_signal(signal.SIGCONT)


def _begin_upgrade(stage, daemon):
    """NVMe/TCP hosts must stay connected, and RAM disks must keep their data."""
    stage.pick([UPGRADES])
    others = [host for host in stage.hosts if host.door is not stage.layout.nvme]
    stage.begin(daemon.name, excused=others if daemon is stage.layout.near else [])


@fault
def upgrade(stage):
    _begin_upgrade(stage, stage.layout.near)
    stage.layout.near.be_upgraded()
    stage.wait_for_far_paths()
    yield


@fault
def upgrade_far(stage):
    _begin_upgrade(stage, stage.pick([stage.layout.far]))
    stage.layout.far.be_upgraded()
    yield


@fault
def abandon_upgrade(stage):
    stage.pick([UPGRADES])
    stage.begin("near", excused=stage.hosts_of(stage.layout.iscsi))
    stage.layout.near.be_left_by_a_successor()
    yield


@fault
def kill(stage):
    stage.pick([RESTARTS])
    near = stage.layout.near
    stage.begin(near.name, excused=stage.hosts)
    with _wiped(stage.layout.ram_disks[near]):
        near.crash_and_restart()
    yield


@fault
def kill_amid_upgrade(stage):
    stage.pick([RESTARTS])
    stage.pick([UPGRADES])
    near = stage.layout.near
    share = stage.random.random()
    stage.begin(f"{share:.0%} of the way", excused=stage.hosts)
    with _wiped(stage.layout.ram_disks[near]):
        near.crash_amid_upgrade(share)
    yield


@fault
def kill_amid_call(stage):
    """A change that was answered must outlast the restart. Any other may or may not."""
    stage.pick([RESTARTS])
    near, door = stage.layout.near, stage.pick([stage.layout.nvme])
    unit = stage.random.choice(door.units)
    adds = stage.random.random() < 0.5
    change = door.add if adds else door.remove
    delay_s = stage.random.choice([0.0005, 0.002, 0.01, 0.05]) * stage.random.random()
    stage.begin(f"{change.__name__} {unit.bdev}", excused=[unit, *stage.hosts])
    if adds:
        door.remove(unit)
    with _wiped(stage.layout.ram_disks[near]):
        was_answered = near.crash_amid_call(delay_s, lambda: change(unit))
    is_there = door.has(unit)
    assert is_there == adds or not was_answered, "the restart undid a change that was answered"
    if not is_there:
        door.add(unit)
    yield


@fault
def kill_far(stage):
    far = stage.pick([stage.layout.far])
    stage.begin(far.name)
    with _wiped(stage.layout.ram_disks[far]):
        far.crash_and_restart()
    stage.wait_for_far_paths()
    yield


# The first end a process, and its leaks with it.
REPLACING = ("upgrade", "upgrade_far", "kill", "kill_far")
AFTER_FIRST_ROUND = ("kill_amid_upgrade", "kill_amid_call")  # Likewise, but for long runs.
LASTING = tuple(kind for kind in KINDS if kind not in REPLACING + AFTER_FIRST_ROUND)
