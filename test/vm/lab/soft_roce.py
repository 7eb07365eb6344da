"""Soft-RoCE devices in a guest. Device N is rxeN, on the interface roceN of a veth pair."""


def address(index=0):
    """Serves TCP too. A host and a target can share it."""
    return f"192.168.{100 + index}.1"


def add(guest, index=0):
    """Adds a device, or brings a removed one back, and returns its address."""
    link = f"roce{index}"
    if link not in guest.listdir("/sys/class/net"):
        guest.run(f"""
            modprobe -a veth crc32_generic rdma_rxe rdma_ucm
            ip link add {link} mtu 9000 type veth peer name {link}-peer mtu 9000
            ip address add {address(index)}/24 dev {link}
            ip link set {link}-peer up
            ip link set {link} up
        """)
    guest.run(f"rdma link add rxe{index} type rxe netdev {link}")
    return address(index)


def remove(guest, index=0):
    """Removes the device, and leaves its interface and address."""
    guest.run(f"rdma link delete rxe{index}")


def restore(guest):
    """Leaves device 0 and no other, as tests expect to find."""
    try:
        present = {int(name.removeprefix("rxe")) for name in guest.listdir("/sys/class/infiniband")}
    except FileNotFoundError:
        present = set()
    for index in present - {0}:
        remove(guest, index)
    if 0 not in present:
        add(guest)
