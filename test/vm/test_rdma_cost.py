"""Over RDMA too, more I/O makes no more heap allocations and takes no more mutexes."""

from harness.call_counts import check_host_and_target, counting, perf_command, totals
from harness.nvmf import add_ram_disk

# It looks for new devices once a second, which allocates.
CONTROL_THREAD = "kw_control"


def test_host_and_target_over_rdma(guest, start_target):
    target = start_target(launcher=counting("/run/target.counts", CONTROL_THREAD))
    export = target.export(add_ram_disk(target), trtype="RDMA")

    def run_host(io_count):
        guest.run([*counting("/run/host.counts", CONTROL_THREAD), *perf_command(export, io_count)])
        return totals(guest.read_bytes("/run/host.counts"))

    check_host_and_target(run_host, lambda: totals(guest.read_bytes("/run/target.counts")))
