"""A bad configuration file stops start-up, with a message that says where and why."""

import pytest

from config_files import as_json, call, line_of, null_disk, refusal, write

GOOD = """{"subsystems": [
  {"subsystem": "bdev", "config": [
    {"method": "bdev_null_create",
     "params": {"name": "Null0", "num_blocks": 64, "block_size": 512}},
    {"method": "bdev_wait_for_examine"}
  ]}
]}
"""
LEFT, RIGHT, NBSP = "\u201c", "\u201d", "\u00a0"


def edit(old, new):
    assert GOOD.count(old) == 1
    return GOOD.replace(old, new)


SYNTAX = {
    "curly quotes": (edit('"name"', f"{LEFT}name{RIGHT}"), 4, 17, "curly quote"),
    "curly closing quote": (edit('"name"', f'"name{RIGHT}'), 4, 22, "curly quote"),
    "non-breaking space": (edit(' "Null0"', f'{NBSP}"Null0"'), 4, 24, "non-breaking"),
    "single quotes": (edit('"Null0"', "'Null0'"), 4, 25, "single quote"),
    "open string": (edit('examine"}', "examine}"), 5, 16, "string is not closed"),
    "last brace": (GOOD[:-2] + "\n", 7, 2, "the '{' of line 1 is not closed"),
    "brace of a call": (edit("512}}", "512}"), 5, 5, "the '{' of line 3 is not closed"),
    "brace of the last call": (edit('examine"}', 'examine"'), 6, 3, "a '}' is missing"),
    "brace too many": (GOOD + "}", 8, 1, "too many"),
    "comma in an object": (edit("512}", "512,}"), 4, 69, "trailing comma"),
    "comma in an array": (edit('examine"}', 'examine"},'), 5, 40, "trailing comma"),
    "no comma between calls": (edit("}},", "}}"), 5, 5, "comma is missing"),
    "no comma between keys": (edit("64,", "64"), 4, 51, "comma is missing"),
    "repeated key": (edit('"num_blocks"', '"name"'), 4, 34, "duplicate object key"),
    "open comment": (edit("  ]}", "  /* ]}"), 6, 3, "comment never ends"),
    "Latin-1": (edit("Null0", "N\xfcll").encode("latin-1"), 4, 27, "not UTF-8"),
    "columns are characters": (edit('"Null0"', '"\xfc\xfc" ?'), 4, 30, "not valid JSON"),
    "BOM and CRLF": ("\ufeff" + edit("512}", "512,}").replace("\n", "\r\n"), 4, 69, "comma"),
    "deep nesting": ('{"a":' + "[" * 5000, 1, 2053, "depth"),
    "UTF-16": (GOOD.encode("utf-16"), 1, 1, "UTF-16"),
    "UTF-16 without a BOM": ("[Null]\n".encode("utf-16-be"), 1, 1, "UTF-16"),
    "NUL": (edit("Null0", "Nu\0l"), 4, 28, "NUL byte"),
    "escaped NUL": (edit("Null0", r"Nu\u0000l"), 4, 25, "holds a NUL"),
    "empty": ("", 1, 1, "empty"),
    "only comments": ("# one\n\n// two\n", 1, 1, "empty"),
    "prose": ("\nhello there\n", 2, 1, "neither JSON"),
    "no subsystems": (edit("subsystems", "Subsystems"), 1, 1, 'no "subsystems" key'),
    "bare list": ('[{"method": "x"}]', 1, 1, 'no "subsystems" key'),
    "misspelt params": (edit('"params"', '"parms"'), 4, 6, 'unknown key "parms"'),
    "misspelt config": (edit('"config"', '"calls"'), 2, 25, 'unknown key "calls"'),
    "no method": (edit('"method": "bdev_wait_for_examine"', ""), 5, 5, '"method"'),
    "params type": (edit('examine"', 'examine", "params": 1'), 5, 41, "must be an object"),
    "config type": ('{"subsystems": [{"subsystem": "a", "config": {}}]}', 1, 46, "an array"),
    "nvmetcli": ('{"ports": [], "subsystems": [{"nqn": 1}]}', 1, 31, "nqn must be a string"),
    "INI curly quotes": (f"[Null]\nDev {LEFT}a b{RIGHT} 1", 2, 5, "curly quote"),
    "INI curly closing quote": (f'[Null]\nDev "a b{RIGHT} 1', 2, 9, "curly quote"),
    "INI open quote": ('[Null]\nDev "a 1\n', 2, 5, "quote is not closed"),
    "INI open section": ("[Null\nDev a 1", 1, 6, "']' is missing"),
    "INI key beside section": ("[Null] Dev a 1", 1, 8, "line of its own"),
    "INI missing value": ("[Null]\n Dev a", 2, 2, "expected `Dev <name> <MiB> [block_size]"),
    "INI extra value": ("[Subsystem1]\nNQN a\nMN two words", 3, 8, "MN: too many values"),
    "INI unit": ("[Null]\nDev a \\\n  64M", 3, 3, "Dev: '64M' is not a whole number"),
    "INI negative": ("[Null]\nDev a -1", 2, 7, "not a whole number"),
    "INI overflow": ("[Null]\nDev a 17592186044417", 2, 7, "too large"),
    "INI boolean": ("[Subsystem1]\nNQN a\nAllowAnyHost Ja", 3, 14, "neither Yes nor No"),
    "INI address": ("[Subsystem1]\nNQN a\nListen TCP ::1:4420", 3, 12, "[IPV6 ADDRESS]:PORT"),
    "INI transport ID": ('[Nvme]\nTransportID "trtype:" N', 2, 13, "trtype"),
    "INI conflict": ("[Subsystem1]\nNQN a\nNQN b", 3, 1, "line 2 gave it another value"),
    "INI Latin-1": (b"[Null]\nDev N\xfcll 1", 2, 5, "not UTF-8"),
    "a fio job file": ("[global]\nrw=read\n[job]\nbs=4k\n", 2, 1, "the right file?"),
}


@pytest.mark.sanitize
@pytest.mark.parametrize(("content", "line", "column", "cause"), SYNTAX.values(), ids=SYNTAX)
def test_a_mistake_is_given_line_column_and_cause(tmp_path, content, line, column, cause):
    path = write(tmp_path, content)
    _, place, message = refusal(tmp_path, path).partition(f"{path}: line {line}, column {column}: ")
    assert place
    assert cause in message


def test_what_cannot_be_read_is_named(tmp_path):
    huge = tmp_path / "disk.img"
    with huge.open("wb") as file:
        file.truncate(1 << 36)
    for path, cause in [
        (tmp_path / "missing", "cannot open the configuration file: No such file"),
        (tmp_path, "cannot read the configuration file: Is a directory"),
        (huge, "larger than 64 MiB"),
    ]:
        assert f"{path}: {cause}" in refusal(tmp_path, path)


@pytest.mark.parametrize(
    ("subsystem", "bad_call", "named"),
    [
        ("bdev", call("bdev_nul_create"), "Method not found"),
        ("bdev", call("bdev_lvol_set_options"), "Method not found"),
        ("ublk", call("ublk_start_disk", bdev_name="A", ublk_id=1), "Method not found"),
        ("bdev", call("bdev_malloc_create", num_blocks="many", block_size=512), "num_blocks"),
        ("bdev", call("bdev_malloc_create", num_blocks=8, block_size=512, md_size=8), "md_size"),
        ("bdev", call("bdev_set_options", pool=1), "pool"),
        ("bdev", call("bdev_set_options", bdev_io_pool_size=2**64), str(2**64)),
        ("sock", call("sock_set_default_impl", impl_name="ssl"), "ssl"),
        ("keyring", call("keyring_linux_set_options", enable=True), "enable"),
        ("vmd", call("vmd_enable"), "VMD"),
    ],
)
def test_a_bad_call_is_named_before_any_other_is_made(tmp_path, subsystem, bad_call, named):
    # Making the first call would fail in its own words, since there is no such bdev.
    first = call("bdev_null_delete", name="absent")
    text = as_json(first=[first], **{subsystem: [[bad_call]]})
    path = write(tmp_path, text)
    method = bad_call["method"]
    log = refusal(tmp_path, path)
    assert named in log.partition(f"{path}: line {line_of(text, method) - 1}: {method}: ")[2]
    assert "absent" not in log


@pytest.mark.sanitize
def test_a_call_that_fails_is_named_by_its_line(tmp_path):
    comments = '/* "[{,\n */ // }\n'
    calls = [null_disk('a,"]} //'), null_disk("Twin"), null_disk("Twin", num_blocks=77)]
    text = comments + as_json(bdev=calls)
    path = write(tmp_path, text)
    line = line_of(text, "77") - 4
    assert f"{path}: line {line}: bdev_null_create: File exists" in refusal(tmp_path, path)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("\n[Malloc]\nNumberOfLuns 1", "line 2: [Malloc] has no LunSizeInMB"),
        ("[Subsystem7]\nSN 1", "line 1: [Subsystem7] has no NQN"),
        ("[Null]\nDev a 1\nDev b 1 0", "line 3: bdev_null_create: "),
        ("[Null]\nDev a 1 512 8", "line 2: bdev_null_create: "),
        ("[Transport]\nType TCP\n\nDifInsertOrStrip Yes", "line 4: nvmf_create_transport: "),
        ("[Null]\nDev a 8\n[Split]\nSplit a 2 9", "line 4: bdev_split_create: "),
        ("[RAID1]\nName r", "line 1: bdev_raid_create: Method not found"),
        ("[VhostNvme0]\nName v", "line 1: vhost_create_nvme_controller: Method not found"),
        ("[Vmd]\nEnable True", "line 1: vmd_enable: "),
    ],
)
def test_an_ini_call_is_named_by_its_line(tmp_path, content, message):
    path = write(tmp_path, content)
    assert f"{path}: {message}" in refusal(tmp_path, path)


def test_ignoring_errors_does_not_cover_syntax(tmp_path):
    path = write(tmp_path, GOOD[:-2])
    assert "is not closed" in refusal(tmp_path, path, "--json-ignore-init-errors")
