"""Includes point one way, as docs/architecture.md says."""

import graphlib
import re
from collections import defaultdict
from pathlib import PurePath

import pytest

from harness import ROOT

LIB = ROOT / "lib"
FRONT_ENDS = {"nvmf", "vhost", "iscsi"}
PRIVATE = re.compile(r"(internal|.*_private)\.h")


@pytest.fixture(scope="module")
def includes():
    """Every pair of a file under lib/ and a header that it names, both relative to lib/."""
    pairs = [
        (source.relative_to(LIB), PurePath(header))
        for source in sorted(LIB.rglob("*.[ch]"))
        for header in re.findall(r'^#include "(.+)"', source.read_text(), re.MULTILINE)
    ]
    assert pairs
    return pairs


def breaches(includes, is_wrong):
    return [f"{source}: {header}" for source, header in includes if is_wrong(source, header)]


def test_a_folder_includes_only_those_listed_before_it(includes):
    listed = re.search(r"foreach folder : \[(.*?)\]", (LIB / "meson.build").read_text(), re.DOTALL)
    rank = re.findall(r"'(\w+)'", listed[1]).index

    def points_up(source, header):
        return rank(header.parts[0]) > rank(source.parts[0])

    assert breaches(includes, points_up) == []


def test_subfolders_include_their_parent_and_form_no_cycle(includes):
    def enters_subfolder(source, header):
        return source.parent in header.parent.parents

    assert breaches(includes, enters_subfolder) == []
    needs = defaultdict(set)
    for source, header in includes:
        needs[source.parent] |= {header.parent} - {source.parent}
    graphlib.TopologicalSorter(needs).prepare()


def test_front_ends_see_only_the_block_layers_front(includes):
    def goes_round(source, header):
        folder, other = source.parts[0], header.parts[0]
        is_barred = other in FRONT_ENDS | {"nvme", "bdev"} and header != PurePath("bdev/bdev.h")
        return folder in FRONT_ENDS | {"scsi"} and other != folder and is_barred

    assert breaches(includes, goes_round) == []


def test_private_headers_stay_in_their_folder(includes):
    def intrudes(source, header):
        return PRIVATE.fullmatch(header.name) and source.parent != header.parent

    assert breaches(includes, intrudes) == []
