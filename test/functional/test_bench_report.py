"""The benchmark report, made from invented results."""

import json
import subprocess
import sys
from html.parser import HTMLParser
from pathlib import Path
from xml.etree import ElementTree

import pytest

from keelway.bench import report
from keelway.bench.report_data import PERCENTILES, Ratio, number

SCRIPT = Path(__file__).parents[2] / "scripts/bench_report.py"
MARKUP = '_<b x="1">$\\nope{$ & 漢'


def side(name, iops, mean_us):
    tail = {key: mean_us * 2**index for index, key in enumerate(PERCENTILES)}
    median = {"iops": iops, "mean_us": mean_us, **tail}
    return {"name": name, "runs": [{"iops": iops * 0.9}, {"iops": iops * 1.1}], "median": median}


def point(label, x=None, gain=2.0, ours="Keelway", peer="SPDK"):
    ratios = [
        {"metric": key, "of": ours, "to": peer, "pairs": 9}
        | {"median": value, "low": value * 0.9, "high": value * 1.2}
        for key, value in (("iops", gain), ("mean_us", 1 / gain))
    ]
    load = x or 1
    sides = [side(ours, 1000 * gain * load, 10 * load / gain), side(peer, 1000 * load, 10 * load)]
    return {"label": label, "x": x, "sides": sides, "ratios": ratios}


def case(title, kind, points, **more):
    about = {"name": "test", "title": title, "description": "Invented.", "metric": "iops"}
    return about | {"kind": kind, "points": points} | more


def results(*cases, **more):
    return {
        "format": 1,
        "started": "2000-01-01T00:00:00+00:00",
        "seconds": 61,
        "command": "invented command",
        "keelway": "0.0-test",
        "peers": {"spdk": "0.0-test"},
        "hardware": [{"role": "target and host", "facts": {"Processor": "Invented processor"}}],
        "method": ["Every figure is invented."],
        "emulated": False,
        "cases": list(cases),
    } | more


def every_kind():
    sweep = [point(f"{x} deep", x) for x in (1, 4, 16, 64)]
    too_many = {"label": "99 cores", "x": 99, "not_run": "too few cores"}
    return results(
        case("Bars", "compare", [point("Fast", gain=1.75), point("Slow", gain=0.5)]),
        case("Scaling", "curve", [point("1 core", 1), point("2 cores", 2), too_many]),
        case("Tail", "latency", [point("Depth 1", gain=1.25)], metric="mean_us"),
        case("Sweep", "curve", sweep, x_label="Load", knee={"label": "16 deep", "ceiling_us": 200}),
        case("Absent", "table", [], not_run="no invented drive"),
    )


class Page(HTMLParser):
    def __init__(self, data, folder):
        super().__init__()
        self.tags, self.links, self.texts, self.charts = set(), [], [], []
        self.in_chart = False
        report.write_html(data, folder / "report.html")
        self.feed((folder / "report.html").read_text())

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        self.links += [value for name, value in attrs if name.endswith(("href", "src"))]
        if tag == "svg":
            self.in_chart = True
            self.charts.append([])

    def handle_endtag(self, tag):
        self.in_chart &= tag != "svg"

    def handle_data(self, data):
        if data.strip():
            (self.charts[-1] if self.in_chart else self.texts).append(data.strip())


def svg_texts(path):
    return [text.text for text in ElementTree.parse(path).iterfind(".//{*}text")]


def rebuild(*arguments, python_options=()):
    command = [sys.executable, *python_options, SCRIPT, *arguments]
    return subprocess.run(command, capture_output=True, text=True)


def test_report_shows_every_kind_of_case(tmp_path):
    page = Page(every_kind(), tmp_path)
    order = ["Summary", "Keelway / SPDK: 5 better, 0 level, 1 worse", "Not run", "Hardware"]
    assert [text for text in page.texts if text in order] == order
    for text in ("1,750", "1.75×", "1.57 to 2.10", "too few cores", "no invented drive"):
        assert text in page.texts
    assert {"Invented processor", "Every figure is invented."} <= set(page.texts)
    summary, bars, _, tail, sweep = page.charts
    assert {"1.75×", "0.80×", "At the knee: 16 deep", "Lower is better"} <= set(summary)
    assert {"Fast", "1,750", "Keelway", "SPDK"} <= set(bars)
    assert {"p99.999", "Latency (µs), log scale"} <= set(tail)
    assert {"knee", "ceiling, 200 µs"} <= set(sweep)
    assert all(link.startswith("#") for link in page.links)
    assert not page.tags & {"script", "link", "img"}
    assert "emulated" not in " ".join(page.texts).lower()


def test_text_stays_text(tmp_path):
    text = MARKUP + "\x1b\udc80"
    points = [point(text, x, ours=text) | {"note": text} for x in (1, 2)] + [point(text, 3)]
    knee = {"label": text, "ceiling_us": 1}
    data = results(
        case(text, "curve", points, description=text, x_label=text, knee=knee),
        case(text, "table", [], not_run=text),
        hardware=[{"role": text, "facts": {text: text}}],
        method=[text],
        peers={text: text},
        **dict.fromkeys(("command", "keelway", "started"), text),
    )
    page = Page(data, tmp_path)
    shown = MARKUP + "\ufffd\ufffd"
    assert "b" not in page.tags
    assert shown in page.texts
    assert " ".join(page.charts[-1]).count(shown) == 2  # The axis and the legend.
    report.write_ratio_chart(data, tmp_path / "chart.svg")
    assert shown in svg_texts(tmp_path / "chart.svg")


def test_ratio_from_few_pairs_is_marked(tmp_path):
    rough = point("Rough", gain=3)
    rough["ratios"][0]["pairs"] = 1
    page = Page(results(case("Bars", "compare", [rough, point("Sound")])), tmp_path)
    assert any("fewer than 9 pairs of runs: 1 of 2" in text for text in page.texts)
    assert {"3.00× (1 pair)", "2.00×"} <= set(page.charts[0])


def test_emulated_run_is_labelled(tmp_path):
    data = results(case("Guest", "table", [point("Read")]), emulated=True)
    assert {"Emulated run.", "emulated"} <= set(Page(data, tmp_path).texts)
    report.write_ratio_chart(data, tmp_path / "chart.svg")
    assert any(text.startswith("EMULATED") for text in svg_texts(tmp_path / "chart.svg"))


def test_run_without_a_peer_has_a_report_but_no_ratio_chart(tmp_path):
    alone = {"label": "Alone", "x": 1, "sides": [{"name": "Keelway", "median": {"new": 7}}]}
    data = results(*(case(kind, kind, [alone]) for kind in ("curve", "latency")), peers={})
    assert {"new", "7.00"} <= set(Page(data, tmp_path).texts)
    with pytest.raises(report.ReportError, match="no ratio of Keelway to SPDK"):
        report.write_ratio_chart(data, tmp_path / "chart.svg")


@pytest.mark.parametrize(
    ("key", "median", "verdict"),
    [
        ("iops", 1.06, "better"),
        ("iops", 1.05, "level"),
        ("iops", 0.95, "level"),
        ("iops", 0.94, "worse"),
        ("p99_us", 0.9, "better"),
        ("kib_per_connection", 2, "worse"),
    ],
)
def test_verdict_knows_which_way_is_better(key, median, verdict):
    assert Ratio("case", "point", key, "a", "b", median, median, median, 9).verdict == verdict


def test_numbers_keep_three_digits():
    assert [number(value) for value in (0, 0.01234, 12.34, 1234.4)] == [
        "0",
        "0.0123",
        "12.3",
        "1,234",
    ]


def test_command_rebuilds_both_files(tmp_path):
    data = results(case("Bars", "compare", [point("Read"), point("Other", peer="Kernel")]))
    source, page, chart = (tmp_path / name for name in ("run.json", "run.html", "run.svg"))
    source.write_text(json.dumps(data))
    assert rebuild(source, "--html", page, "--chart", chart).returncode == 0
    assert "Invented processor" in page.read_text()
    assert {"Read", "2.00×"} <= set(svg_texts(chart))
    assert "Other" not in svg_texts(chart)
    report.write_ratio_chart(data, tmp_path / "again.svg")
    assert (tmp_path / "again.svg").read_bytes() == chart.read_bytes()


@pytest.mark.parametrize(
    ("content", "output", "message"),
    [
        ("{", "run.html", "is not JSON"),
        ("[]", "run.html", "is not a results file"),
        ('{"format": 2}', "run.html", "has format 2"),
        ('{"format": 1}', "run.html", "lack the field"),
        (json.dumps(results(seconds="long")), "run.html", "wrong kind"),
        (json.dumps(results()), "run.json", "would overwrite the results"),
        (json.dumps(results()), "missing/run.html", "cannot write"),
        (json.dumps(every_kind()), "run.html", "scripts/setup.sh --bench"),
    ],
    ids=lambda value: value[:20],
)
def test_command_names_the_fault_and_writes_nothing(tmp_path, content, output, message):
    source = tmp_path / "run.json"
    source.write_text(content)
    # -S hides the installed packages, and so matplotlib.
    done = rebuild(source, "--html", tmp_path / output, python_options=["-S"])
    assert done.returncode == 1
    assert message in done.stderr
    assert "Traceback" not in done.stderr
    assert list(tmp_path.iterdir()) == [source]
    assert source.read_text() == content
