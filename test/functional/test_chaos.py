"""A short chaos run, and proof that its judge catches faults that a plugin plants."""

import pytest

from chaos import holdings
from chaos.faults import LASTING, REPLACING
from chaos.host import Op
from chaos.model import WrongDataError
from chaos.rounds import ChaosError, Run

pytestmark = pytest.mark.timeout(600)


def one_round(run):
    return run.audits < 1


@pytest.mark.sanitize
def test_a_round_of_every_fault(tmp_path):
    run = Run(1, tmp_path)
    run.play(one_round)
    assert run.stage.counts.keys() == {*LASTING, *REPLACING}
    assert run.stage.count("failed") and run.stage.count("connections lost")
    by_protocol = run.io_counts()
    assert len(by_protocol) == 4
    for counts in by_protocol.values():
        assert counts[Op.READ.value] and counts[Op.WRITE.value]


def complaint(tmp_path, sabotage, should_go_on=lambda run: True):
    with pytest.raises(ChaosError) as caught:
        Run(7, tmp_path, sabotage).play(should_go_on)
    assert "Seed 7 failed" in str(caught.value)
    assert "test/chaos/run --seed 7" in str(caught.value)
    return caught.value.__cause__


@pytest.mark.parametrize(
    ("sabotage", "kinds"),
    [("drop", {"stale"}), ("stale", {"stale"}), ("misdirect", {"misplaced", "stale"})],
)
def test_wrong_data_is_caught(tmp_path, sabotage, kinds):
    error = complaint(tmp_path, sabotage)
    assert isinstance(error, WrongDataError) and error.kind in kinds
    assert " of Big from time " in str(error)


def test_an_error_without_a_fault_is_caught(tmp_path):
    error = str(complaint(tmp_path, "fail"))
    assert "no fault explains that the write" in error and "Saboteur" in error


def test_leaks_are_caught(tmp_path, monkeypatch):
    monkeypatch.setattr(holdings, "SETTLING_S", 0)
    error = complaint(tmp_path, "leak", one_round)
    assert isinstance(error, holdings.LeakError)
    assert "descriptors of /dev/null" in str(error) and "bytes of heap" in str(error)
