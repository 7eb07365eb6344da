"""Discovery with Linux at the other end."""

from harness import host
from harness.nvme import DISCOVERY_NQN
from lab.linux_target import CONFIG, LinuxTarget


def test_linux_lists_our_referral_and_we_follow_its_log(request, guest, linux, target):
    kernel = LinuxTarget(guest)
    request.addfinalizer(kernel.remove_all)
    path = guest.shared / "discovered-disk"
    path.write_bytes(bytes(1 << 20))
    service, other = (kernel.export(path, "TCP") for _ in range(2))

    ours = target.export()
    target.rpc("nvmf_discovery_add_referral", address=service.listen_address)
    (record,) = (each for each in linux.discover(ours) if "referral" in each["subtype"])
    where = (record["trtype"], record["traddr"], record["trsvcid"], record["subnqn"])
    assert where == ("tcp", service.address, str(service.port), DISCOVERY_NQN)

    # With so long a keep-alive time, only an event can bring the changes.
    patient = {"tcp_connect_timeout_ms": 60_000, "keep_alive_timeout_ms": 200_000}
    target.rpc("bdev_nvme_set_options", **patient)
    target.rpc(
        "bdev_nvme_start_discovery", name="K", wait_for_attach=True, **service.listen_address
    )
    assert list(host.bdevs(target)) == ["K0n1"]
    link = f"{CONFIG}/ports/1/subsystems/{other.nqn}"
    guest.run(["ln", "-s", f"{CONFIG}/subsystems/{other.nqn}", link])
    host.wait_for_bdevs(target, "K0n1", "K1n1")
    # The path may try to reconnect before the new log has been read, and be detached halfway.
    guest.expect_warnings(
        f"connect request for invalid subsystem {other.nqn}", "failed to allocate queue, error -107"
    )
    guest.run(["rm", link])
    host.wait_for_bdevs(target, "K0n1")
    target.rpc("bdev_nvme_stop_discovery", name="K")
