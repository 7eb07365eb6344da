"""What a case is built for, and the sides and points that follow from that."""

from dataclasses import dataclass, replace

from .model import HOST_NAMES, TARGET_NAMES, BenchError, Load, Point, Side
from .settings import Settings


@dataclass(frozen=True)
class Context:
    """The machine, and the choices of a [[case]] table."""

    settings: Settings
    host_cores: int
    target_cores: int
    choices: dict[str, str]
    against: dict[str, str] | None = None

    @property
    def transport(self) -> str:
        return self.choices.get("transport", "tcp")

    @property
    def disk(self) -> str:
        return self.choices.get("disk", "device" if self.settings.device else "ram")

    @property
    def aio_disk(self) -> str:
        return "device" if self.settings.device else "aio"

    def require_no_choices(self, name: str) -> None:
        if self.choices or self.against:
            raise BenchError(f"the case {name!r} has fixed sides; give it only a name")

    def sides(self, host: str) -> tuple[Side, ...]:
        first = {"host": host, "target": "keelway", "transport": "tcp"} | self.choices
        chosen = [first] + ([first | self.against] if self.against else [])
        return tuple(pairing(each["host"], each["target"], each["transport"]) for each in chosen)

    def point(self, load: Load, host: str = "fio", x: float | None = None) -> Point:
        return Point(load.label, load, self.sides(host), self.disk, x=x)

    def spread_evenly(self, load: Load) -> Load:
        """A perf tool opens as many connections on each of its cores."""
        most = self.spread(load).host_cores
        cores = max(n for n in range(1, most + 1) if load.connections % n == 0)
        return replace(load, host_cores=cores)

    def spread(self, load: Load) -> Load:
        """Gives each thread a core, as far as there are any."""
        return replace(load, host_cores=max(1, min(load.connections, self.host_cores)))


def pairing(host: str, target: str, transport: str) -> Side:
    name = f"{HOST_NAMES[host]} to {TARGET_NAMES[target]}"
    return Side(name + (" over RDMA" if transport == "rdma" else ""), host, target, transport)
