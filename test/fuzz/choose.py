"""usage: choose.py CONTROL-FILE CORPUS

Fills a target's committed corpus with the inputs that reach the most code, from the control file of
libFuzzer's -set_cover_merge. Inputs that someone named, seeds and findings, always stay.
"""

import re
import shutil
import sys
from pathlib import Path

MAX_FILES = 60
MAX_BYTES = 100 * 1024
# libFuzzer tells apart this many ranges of the count of an edge.
FEATURES_PER_EDGE = 8


def read_edges(control):
    """The edges that each input reaches."""
    count, _, *lines = control.read_text().splitlines()
    paths = [Path(line) for line in lines[: int(count)]]
    records = (line.split() for line in lines if line.startswith("FT "))
    return {
        paths[int(index)]: {int(feature) // FEATURES_PER_EDGE for feature in features}
        for _, index, *features in records
    }


def is_named(path):
    return not re.fullmatch(r"[0-9a-f]{40}", path.name)


def choose(edges, named):
    chosen = list(named)
    reached = set().union(*(edges.get(path, ()) for path in chosen))
    while len(chosen) < MAX_FILES:
        room = MAX_BYTES - sum(path.stat().st_size for path in chosen)
        fitting = [path for path in edges if path.stat().st_size <= room and edges[path] - reached]
        if not fitting:
            break
        best = max(fitting, key=lambda path: (len(edges[path] - reached), -path.stat().st_size))
        chosen.append(best)
        reached |= edges[best]
    return chosen, reached


def main(control, corpus):
    edges = read_edges(control)
    chosen, reached = choose(edges, filter(is_named, corpus.iterdir()))
    for path in chosen:
        if path.parent != corpus:
            shutil.copy(path, corpus)
    names = {path.name for path in chosen}
    for path in corpus.iterdir():
        if path.name not in names:
            path.unlink()
    print(f"{len(chosen)} inputs reach {len(reached)} of {len(set().union(*edges.values()))} edges")


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
