"""The bound on the hosts that have metrics. Too many connections to make under a sanitizer."""

import concurrent.futures

from harness.metrics import Endpoint
from harness.nvme_tcp import HOST_NQN, Controller
from harness.nvmf import OTHER_HOST, add_ram_disk, wait_for_controllers

pytest_plugins = ["harness.nvmf_fixtures"]

MAX_HOSTS = 4096


def test_the_hosts_that_left_first_make_room(start_target, attach):
    endpoint = Endpoint()
    target = start_target(*endpoint.option)
    disk = target.export(add_ram_disk(target))
    attach(disk)
    hosts = [f"{OTHER_HOST}-{number}" for number in range(MAX_HOSTS)]

    def visit(name):
        Controller(disk, hostnqn=name, enable=False).close()

    visit(hosts[0])
    wait_for_controllers(target, disk, 1)
    # Several at once, since on a busy machine most of a visit is waiting to be woken.
    with concurrent.futures.ThreadPoolExecutor(16) as pool:
        list(pool.map(visit, hosts[1:]))
    page = endpoint.scrape()
    assert page.values_of("host", "nvmf_host_controllers") == {HOST_NQN, *hosts[1:]}
    assert page("nvmf_subsystem_controllers_created_total", subsystem=disk.nqn) == MAX_HOSTS + 1
