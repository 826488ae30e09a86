"""Profiles that were re-encoded, truncated or saved by a spreadsheet."""

import gzip
import json

import pytest

from engine.cann import open_files
from engine.errors import InputError
from engine.io.cann.kernel_times import read_kernel_times
from tests.support.profile_files import EPOCH_US, STARTS, build_csv, write_file


@pytest.mark.parametrize("encoding", ["gbk", "utf-16"])
@pytest.mark.parametrize(
    ("command", "file_name"),
    [
        ("inspect", "op_summary.csv"),
        ("calibrate", "op_summary.csv"),
        ("inspect", "trace_view.json"),
        ("inspect", "fusion_result.json"),
        ("inspect", "ge_proto_00001_Build.txt"),
    ],
)
def test_non_utf8_encoding_is_rejected(command, file_name, encoding, stagescope, tmp_path):
    result = stagescope(command, write_file(tmp_path / file_name, build_csv().encode(encoding)))
    assert result.status == 2
    assert f"{file_name} is not UTF-8 text: line {2 if encoding == 'gbk' else 1}" in result.err
    assert "save it as UTF-8" in result.err


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_utf8_names_are_preserved(encoding, tmp_path):
    graph = open_files(write_file(tmp_path / "p.csv", build_csv().encode(encoding))).finish().graph
    assert [node.name for node in graph] == ["卷积0", "卷积1", "卷积2", "卷积3"]


def test_truncated_last_row_is_rejected(tmp_path):
    content = build_csv().encode()
    for length in range(content.index("卷积3".encode()) + 1, len(content) - 1):
        path = write_file(tmp_path / f"{length}.csv", content[:length])
        with pytest.raises(InputError, match="is truncated: line 5"):
            open_files(path).finish()
        with pytest.raises(InputError, match="is truncated: line 5"):
            read_kernel_times(path, "chip")


def test_missing_final_newline_adds_note(stagescope, tmp_path):
    report = stagescope("inspect", write_file(tmp_path / "p.csv", build_csv().rstrip()), "--json").json
    assert report["total_us"] == 47
    assert "does not end with a line break" in report["notes"][0]


def test_truncated_gzip_and_json_are_rejected(stagescope, tmp_path):
    trace = json.dumps([{"ph": "X", "name": "a", "ts": 1.5, "dur": 2.5}] * 2)
    for name, content in (("p.csv.gz", gzip.compress(build_csv().encode())), ("trace_view.json", trace)):
        for removed_count in (1, 4, 20):
            result = stagescope("inspect", write_file(tmp_path / name, content[:-removed_count]))
            assert (result.status, "is truncated" in result.err) == (2, True)


@pytest.mark.parametrize(
    ("starts", "cause"),
    [
        (["1.7E+15"] * 4, "rounded to multiples of 100,000,000,000,000 µs"),
        (["1.77806E+15"] * 4, "rounded to multiples of 10,000,000,000 µs"),
        ([EPOCH_US + offset for offset in (0, 10, 200, 310)], "rounded to multiples of 10 µs"),
        ([*STARTS[:3], "N/A"], "missing for 1 of 4 tasks"),
        ([*STARTS[:3], "0"], "missing for 1 of 4 tasks"),
    ],
)
def test_unusable_start_times_are_ignored(starts, cause, stagescope, tmp_path):
    path = write_file(tmp_path / "p.csv", build_csv(starts))
    report = stagescope("inspect", path, "--json").json
    assert (report["total_us"], report["has_start_times"], report["advice"]) == (47, False, [])
    assert cause in report["notes"][0]
    assert open_files(path).finish().trace.end_us == 47


@pytest.mark.parametrize("starts", [STARTS, [0, 100, 200, 303], [EPOCH_US + offset for offset in (0, 10, 200, 303)]])
def test_exact_start_times_give_elapsed_time(starts, tmp_path):
    profile = open_files(write_file(tmp_path / "p.csv", build_csv(starts))).finish()
    assert (profile.trace.end_us, profile.notes.get_texts()) == (303 + 13.25, [])


def test_total_row_is_ignored(stagescope, tmp_path):
    path = write_file(tmp_path / "p.csv", "Name,Duration(us)\na,1.5\nb,2.5\nTotal,4\n")
    assert stagescope("inspect", path, "--json").json["total_us"] == 4


def test_ambiguous_comma_is_rejected(stagescope, tmp_path):
    path = write_file(tmp_path / "p.csv", "Name\tDuration(us)\na\t1,250\nb\t2.5\n")
    assert "'1,250' in the column duration is ambiguous" in stagescope("inspect", path).err


def test_slices_are_grouped_by_export_and_gaps_rejected(stagescope, tmp_path):
    for timestamp in ("20260101000000", "20260102000000"):
        for index in (0, 1):
            write_file(tmp_path / f"op_summary_slice_{index}_{timestamp}.csv", build_csv())
    report = stagescope("inspect", tmp_path, "--json").json
    assert (report["rows"], len(report["parts"])) == (8, 2)
    write_file(tmp_path / "op_summary_slice_3_20260101000000.csv", build_csv())
    assert "slice 2 is missing" in stagescope("inspect", tmp_path).err
