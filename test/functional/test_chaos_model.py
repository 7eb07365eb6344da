"""What the chaos test's judge accepts and refuses, in histories that are spelt out."""

import pytest

from chaos.model import Disk, WrongDataError

ZEROS = bytes(512)


@pytest.fixture
def disk():
    return Disk("disk", 512, 4)


def begin(disk, lba=0):
    return disk.begin_write("host", lba, 1)


def written(disk, lba=0):
    write = begin(disk, lba)
    disk.acknowledge(write)
    return write.content[0]


def verdict(disk, block, read=None):
    try:
        disk.check(read or disk.begin_read("host", 0, 1), block)
    except WrongDataError as error:
        return error.kind
    return "good"


def test_only_the_last_write_is_good(disk):
    old, new = written(disk), written(disk)
    assert verdict(disk, old) == verdict(disk, ZEROS) == "stale"
    assert verdict(disk, written(disk, lba=1)) == "misplaced"
    assert verdict(disk, written(Disk("other", 512, 4))) == "misplaced"
    assert verdict(disk, new[:256] + old[256:]) == verdict(disk, new[:-1] + b"?") == "torn"
    assert verdict(disk, new) == "good"


@pytest.mark.parametrize("winner", [0, 1])
def test_either_of_two_racing_writes_wins_for_good(disk, winner):
    writes = [begin(disk), begin(disk)]
    for write in writes:
        disk.acknowledge(write)
    assert verdict(disk, writes[winner].content[0]) == "good"
    assert verdict(disk, writes[1 - winner].content[0]) == "stale"


def test_a_read_may_see_what_the_block_held_at_any_time_during_it(disk):
    values = [written(disk)]
    reads = [disk.begin_read("host", 0, 1) for _ in range(3)]
    values += [written(disk), written(disk)]
    assert [verdict(disk, *pair) for pair in zip(values, reads, strict=True)] == ["good"] * 3


def test_a_write_that_has_been_seen_cannot_be_undone(disk):
    old, new = written(disk), begin(disk).content[0]
    assert [verdict(disk, block) for block in (old, new, old)] == ["good", "good", "stale"]


def test_an_unanswered_write_may_land_late_but_only_until_it_is_given_up(disk):
    unanswered = begin(disk)
    written(disk)
    assert verdict(disk, unanswered.content[0]) == "good"
    disk.give_up(unanswered)
    written(disk)
    assert verdict(disk, unanswered.content[0]) == "stale"


def test_a_failed_write_that_was_not_seen_cannot_appear(disk):
    old, failed = written(disk), begin(disk)
    disk.give_up(failed)
    assert [verdict(disk, block) for block in (old, failed.content[0])] == ["good", "stale"]


def test_failures_linger_only_while_they_are_said_to(disk):
    failed = begin(disk)
    with disk.failures_linger():
        disk.give_up(failed)
        written(disk)
        assert verdict(disk, failed.content[0]) == "good"
    written(disk)
    assert verdict(disk, failed.content[0]) == "stale"


def test_a_wiped_disk_must_be_zeros(disk):
    old = written(disk)
    with disk.wiped():
        pass
    assert [verdict(disk, block) for block in (old, ZEROS)] == ["stale", "good"]


@pytest.mark.parametrize(("may_tear", "in_a_race"), [(False, "torn"), (True, "good")])
def test_only_a_file_may_tear_and_only_in_a_race(may_tear, in_a_race):
    disk = Disk("disk", 512, 4, may_tear)
    older, old, write = written(disk), written(disk), begin(disk)
    new = write.content[0]
    assert verdict(disk, new[:256] + old[256:]) == in_a_race
    assert verdict(disk, new[:256] + older[256:]) == "torn"
    disk.give_up(write)
    assert verdict(disk, new[:256] + old[256:]) == "torn"
