"""The manual's links lead somewhere, and its rpc.py commands are ones that rpc.py takes."""

import re
import shlex
from collections import Counter

from harness import ROOT
from keelway import config, methods

PAGES = [ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("examples/*/README.md")]
BLOCK = re.compile(r"^```.*?^```", re.DOTALL | re.MULTILINE)
RPC_PY = r"(?:rpc\.py|keelway-rpc)"
# Only a running target can describe a plugin's methods.
PLUGIN_METHODS = ("bdev_rbd_", "bdev_cbt_")


def prose(page):
    return BLOCK.sub("", page.read_text())


def anchors(page):
    """As GitHub makes them. It numbers a heading that comes again."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    counts = Counter(re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings)
    return {f"{name}-{n}" if n else name for name, count in counts.items() for n in range(count)}


def commands(page):
    """The words from the method on, of each command in a code block or in a script there."""
    for block in BLOCK.findall(page.read_text()):
        text = block.replace("\\\n", " ")
        lines = re.findall(rf"{RPC_PY} ([a-z].*)", text)
        for _, script in re.findall(rf"{RPC_PY} .*<<(\w+)\n((?:.*\n)*?)\1\n", text):
            lines += script.splitlines()
        yield from (shlex.split(line.partition(" > ")[0], comments=True) for line in lines)


def test_links_and_anchors_resolve():
    known = {page: anchors(page) for page in PAGES}
    links = [(page, link) for page in PAGES for link in re.findall(r"\]\((\S+?)\)", prose(page))]
    assert len(links) > len(PAGES)
    broken = []
    for page, link in links:
        path, _, anchor = link.partition("#")
        goal = (page.parent / path).resolve() if path else page
        if "://" not in link and not (anchor in known.get(goal, ()) if anchor else goal.exists()):
            broken.append(f"{page.relative_to(ROOT)}: {link}")
    assert not broken


def test_rpc_py_takes_the_commands():
    found = [words for page in PAGES for words in commands(page)]
    assert ["nvmf_create_transport", "-t", "tcp"] in found
    for name, *words in found:
        if name in config.COMMANDS:
            config.make_parser(name).parse_args(words)
        elif not name.startswith(PLUGIN_METHODS):
            method = methods.find(name)
            assert method, f"there is no method {name}"
            methods.parse(method, words)
