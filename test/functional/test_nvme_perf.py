"""nvme_perf against a real target."""

import contextlib
import json
import os
import pty
import re
import signal
import subprocess

import pytest

from harness import BUILD, free_port, sanitizers, wait_until

MIB = 2**20
TIMEOUT_S = 90
SMALL_RUN = "-q 4 -o 4k -w randread -d 100"


def transport_id(export, **fields):
    fields = export.listen_address | {"subnqn": export.nqn} | fields
    return " ".join(f"{key}:{value}" for key, value in fields.items() if value)


@contextlib.contextmanager
def started(flags, *ids, stderr=subprocess.PIPE):
    command = [BUILD / "app/nvme_perf", *flags.split(), *(f"--transport={id}" for id in ids)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=stderr, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


def finish(process, status=0):
    """Returns standard output and standard error."""
    output, errors = process.communicate(timeout=TIMEOUT_S)
    assert not sanitizers.has_report(errors or ""), errors
    assert process.returncode == status, f"{output}\n{errors}"
    return output, errors


def perf(flags, *ids, status=0):
    with started(flags, *ids) as process:
        return finish(process, status)


def perf_json(flags, *ids):
    return json.loads(perf(f"{flags} --json", *ids)[0])


def add_ram_disk(target, name, block_size=512):
    blocks = 8 * MIB // block_size
    return target.rpc("bdev_malloc_create", name=name, num_blocks=blocks, block_size=block_size)


def iostat(target):
    return {bdev["name"]: bdev for bdev in target.statistics()["bdevs"]}


def wait_for_writes(target, count=1):
    wait_until(lambda: iostat(target)["Disk"]["num_write_ops"] >= count, what="writes")


@pytest.fixture
def export(target):
    return target.export(add_ram_disk(target, "Disk"))


@pytest.fixture
def file_export(target, tmp_path):
    """An exported file of 1 MiB, and its path."""
    path = tmp_path / "disk"
    path.write_bytes(bytes(MIB))
    target.rpc("bdev_aio_create", name="Disk", filename=path, block_size=512)
    return target.export("Disk"), path


# Reports


def test_table_has_spdks_form_and_adds_up(export):
    flags = "-q 8 -o 4096 -w randrw -M 70 -t 1 -c 0x3 -LL -s 512 -i 1 -g --no-huge"
    output, errors = perf(flags, transport_id(export))

    assert errors == ""
    assert re.search(
        r" Latency\(us\)\nDevice Information +: +IOPS +MiB/s +Average +min +max", output
    )
    name = re.escape(f"TCP (addr:127.0.0.1 subnqn:{export.nqn}) NSID 1")
    rows = re.findall(rf"^(?:{name} from core  [01]|Total +):((?: +\d+\.\d\d){{5}})$", output, re.M)
    *cores, total = [[float(figure) for figure in row.split()] for row in rows]
    assert len(cores) == 2
    assert total[0] == pytest.approx(sum(core[0] for core in cores), abs=0.02)
    for iops, mib, average, least, most in [*cores, total]:
        assert mib == pytest.approx(iops * 4096 / MIB, abs=0.01)
        assert 0 < least <= average <= most

    medians = re.findall(r"^ 50\.00000% : +([\d.]+)us$", output, re.M)
    for median, core in zip(medians, cores, strict=True):
        assert core[3] - 0.01 <= float(median) <= core[4] + 0.01
    assert len(re.findall(r" - +[\d.]+: +100\.0000% +\( *\d+\)\n\n", output)) == 2


@pytest.mark.sanitize
def test_json_agrees_with_the_targets_counts(target, export):
    report = perf_json("-q 16 -o 8k -w randrw -M 25 -d 2000 -P 3 -LL -H -I", transport_id(export))

    total, counted = report["total"], iostat(target)["Disk"]
    assert (total["reads"], total["writes"]) == (counted["num_read_ops"], counted["num_write_ops"])
    assert counted["bytes_read"] + counted["bytes_written"] == 2000 * 8192
    assert 350 < total["reads"] < 650
    assert total["iops"] == pytest.approx(2000 / total["seconds"])
    latency = total["latency_us"]
    assert sum(bucket["ios"] for bucket in latency["histogram"]) == 2000
    ladder = [latency["min"], *latency["percentiles"].values(), latency["max"]]
    assert ladder == sorted(ladder)
    assert report["streams"][0]["subnqn"] == export.nqn


def test_warm_up_is_left_out(target, export):
    total = perf_json("-q 1 -o 4k -w read -a 1 -t 1", transport_id(export))["total"]
    assert 0 < total["reads"] < iostat(target)["Disk"]["num_read_ops"] - 1


def test_progress_on_a_terminal_and_ctrl_c(export):
    screen, terminal = pty.openpty()
    with started("-q 2 -o 4k -w read -t 600", transport_id(export), stderr=terminal) as process:
        os.close(terminal)
        shown = b""
        while not re.search(rb"Measuring \d+ of 600 s: [1-9]\d* IOPS", shown):
            shown += os.read(screen, 4096)
        process.send_signal(signal.SIGINT)
        output, _ = finish(process)
    os.close(screen)

    assert float(re.search(r"^Total +: +(\S+)", output, re.M)[1]) > 0
    assert "Interrupted after" in output


# Where the I/O goes


@pytest.mark.sanitize
def test_discovery_finds_every_namespace(target):
    first = target.export(add_ram_disk(target, "A"), add_ram_disk(target, "B", 4096))
    other = target.export(add_ram_disk(target, "C"), nqn=f"{first.nqn}b", port=first.port)

    report = perf_json(f"{SMALL_RUN} -c [0-1]", transport_id(first, subnqn=None))

    places = [(stream["subnqn"], stream["nsid"]) for stream in report["streams"]]
    assert sorted(places) == [(first.nqn, 1), (first.nqn, 2), (other.nqn, 1)]
    assert [stream["core"] for stream in report["streams"]] == [0, 1, 0]
    assert [bdev["num_read_ops"] for bdev in iostat(target).values()] == [100, 100, 100]


def test_several_ids_and_one_namespace(target):
    first = target.export(add_ram_disk(target, "A"), add_ram_disk(target, "B"))
    other = target.export(add_ram_disk(target, "C"), nqn=f"{first.nqn}b")

    perf(SMALL_RUN, transport_id(first, ns=2), transport_id(other))

    assert [bdev["num_read_ops"] for bdev in iostat(target).values()] == [0, 100, 100]


def written_blocks(path):
    data = path.read_bytes()
    return [i for i in range(len(data) // 4096) if any(data[i * 4096 : (i + 1) * 4096])]


def test_sequential_writes_start_at_zero(file_export):
    export, path = file_export
    perf("-q 4 -o 8k -w write -d 10", transport_id(export))
    assert written_blocks(path) == list(range(20))


@pytest.mark.parametrize(("flags", "least", "most"), [("", 150, 256), ("-F 3", 2, 30)])
def test_zipf_narrows_random_writes(file_export, flags, least, most):
    export, path = file_export
    perf(f"-q 4 -o 4k -w randwrite -d 500 {flags}", transport_id(export))
    assert least <= len(written_blocks(path)) <= most


# Verifying


@pytest.mark.sanitize
@pytest.mark.parametrize(
    "flags", ["-q 32 -o 512 -d 2000", "-q 64 -o 36k -d 500 -F 1.2 -P 2", "-q 2 -o 1m -d 20"]
)
def test_verify_passes_with_cores_and_paths_sharing_a_disk(export, flags):
    path = transport_id(export)
    report = perf_json(f"{flags} -w randrw -M 40 -c 0x3 --verify", path, path)

    assert report["read_back"]
    assert all(stream["verified_reads"] > 0 for stream in report["streams"])


def test_verify_reads_back_every_write(target, export):
    output, _ = perf("-q 8 -o 4k -w write -d 300 --verify", transport_id(export))

    assert "Verified 300 reads; all that was written was read back" in output
    assert iostat(target)["Disk"]["num_read_ops"] == 300


@pytest.mark.sanitize
def test_verify_sees_lost_writes(target):
    target.rpc("bdev_null_create", name="Disk", num_blocks=2048, block_size=512)

    output, errors = perf(
        "-q 4 -o 4k -w write -d 10 --verify", transport_id(target.export("Disk")), status=1
    )

    assert "the sector at byte 0 is wrong: lost write" in errors
    assert "Errors: " in output


def test_verify_sees_misplaced_writes(target, file_export):
    """Two namespaces on one file overwrite each other."""
    export, path = file_export
    twin = {"name": "Twin", "filename": path.with_name("twin"), "block_size": 512}
    twin["filename"].hardlink_to(path)
    target.rpc("bdev_aio_create", **twin)
    target.rpc("nvmf_subsystem_add_ns", nqn=export.nqn, namespace={"bdev_name": "Twin"})

    _, errors = perf("-q 4 -o 4k -w write -d 10 --verify", transport_id(export), status=1)

    assert "misplaced write" in errors


def test_each_run_writes_new_data(file_export):
    export, path = file_export
    sectors = set()
    for _ in range(2):
        perf("-q 1 -o 1k -w write -d 1 --verify", transport_id(export))
        data = path.read_bytes()
        sectors |= {data[32:512], data[544:1024]}
    assert len(sectors) == 4


# Failures


def test_continue_on_error_counts_them_all(file_export):
    export, path = file_export
    os.truncate(path, MIB // 2)

    output, errors = perf("-q 4 -o 4k -w read -d 256 -Q 50 --json", transport_id(export), status=1)

    total = json.loads(output)["total"]
    assert (total["reads"], total["errors"]) == (128, 128)
    assert errors.count("failed") == 3


@pytest.mark.sanitize
def test_lost_target_ends_the_run_with_its_results(target, export):
    with started("-q 8 -o 4k -w randwrite -t 600 --json", transport_id(export)) as process:
        wait_for_writes(target, 100)
        target.kill()
        output, errors = finish(process, status=1)

    total = json.loads(output)["total"]
    assert total["writes"] > 0
    assert total["errors"] > 0
    assert "write at block" in errors


def test_unusable_targets_get_a_message(export):
    closed = transport_id(export, trsvcid=free_port())
    for flags, id, message in [
        (SMALL_RUN, closed, "Connection refused"),
        (SMALL_RUN, transport_id(export, ns=9), "no namespace that suits the run"),
        ("-q 1 -o 1000 -w read -d 1", transport_id(export), "not a multiple of its block size"),
        ("-q 9 -o 1m -w write -d 1 --verify", transport_id(export), "lower -q or -o"),
    ]:
        output, errors = perf(flags, id, status=1)
        assert message in errors
        assert output == ""


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("-o 4k -w read -t 1", "-q is missing"),
        ("-q 1 -o 4k -w read", "-t is missing"),
        ("-q 0", "-q '0': give a whole number from 1 to 65535"),
        ("-q -1", "-q '-1'"),
        ("-o 4x", "-o '4x'"),
        ("-o 99999999999999999g", "-o '99999999999999999g'"),
        ("-F nan", "-F 'nan'"),
        ("-c zz", "-c: "),
        ("-S ssl", "give --psk-path"),
        ("--tls-version 12", "only TLS 1.3"),
        ("--nonsense", "unrecognized option"),
        ("trsvcid:4420", "put a transport ID in quotes"),
        ("-q 1 -o 4k -t 1 -w trim", "-w 'trim': choose read"),
        ("-q 1 -o 4k -t 1 -w randrw", "-w randrw needs -M"),
        ("-q 1 -o 4k -t 1 -w read --verify", "choose a pattern that writes"),
        ("-q 1 -o 4k -d 1 -w read -a 1", "cannot go with -a"),
    ],
)
def test_bad_command_line_exits_2(flags, message):
    _, errors = perf(flags, f"trtype:TCP traddr:127.0.0.1 trsvcid:{free_port()}", status=2)
    assert message in errors
