"""`diff` compares every part of its inputs, or lists the parts that it skipped."""

import numpy as np
import pytest

from tests.support.cann_files import format_graph, format_op
from tests.support.tensor_dump_files import write_dump_file
from tests.support.weight_files import save_external_data_model


def write_profile(path, durations, device_id=0):
    path.parent.mkdir(parents=True, exist_ok=True)
    rows = [f"{device_id},{name},{index * 1000},{value}\n" for index, (name, value) in enumerate(durations.items())]
    path.write_text("Device_id,Op Name,Task Start Time(us),Task Duration(us)\n" + "".join(rows))
    return path


@pytest.mark.parametrize(("a_has_weights", "b_has_weights"), [(True, True), (True, False), (False, False)])
def test_missing_weights_are_never_identical(a_has_weights, b_has_weights, stagescope, tmp_path):
    paths = (
        save_external_data_model(tmp_path / "a", has_weights=a_has_weights),
        save_external_data_model(tmp_path / "b", has_weights=b_has_weights),
    )
    report = stagescope("diff", *paths, "--json").json
    text = stagescope("diff", *paths).out
    is_complete = a_has_weights and b_has_weights
    assert (report["identical"], "no difference" in text) == (is_complete, is_complete)
    assert report["uncompared_weights"] == ([] if is_complete else ["w"])
    assert ("Not compared: the values of 1 weight" in text) != is_complete


def test_graph_dumps_lack_weights_and_a_truncated_stage_is_reported(stagescope, tmp_path):
    text = format_graph("g", format_op("x", "Data"), format_op("w", "Const"), format_op("sum", "Add", ["x", "w"]))
    for side in "ab":
        (tmp_path / side).mkdir()
        (tmp_path / side / "ge_proto_00001_Begin.txt").write_text(text)
    (tmp_path / "b/ge_proto_00002_Build.txt").write_text(text[:-40])
    report = stagescope("diff", tmp_path / "a", tmp_path / "b", "--json").json
    assert (report["identical"], report["uncompared_weights"]) == (False, ["w"])
    assert "ge_proto_00002_Build.txt is truncated" in report["not_compared"][1]


@pytest.mark.parametrize(
    ("a_directories", "b_directories"),
    [
        (["rank0", "rank1"], ["rank0", "rank1"]),
        (["rank_0_71_20260101000000_ascend_pt", "rank_1_72_20260101000000_ascend_pt"], ["rank0", "rank1"]),
        (["PROF_000001_1_AA", "PROF_000001_2_BB"], ["PROF_000001_4_DD", "PROF_000001_3_CC"]),  # B sorts in reverse
    ],
)
def test_every_rank_is_compared_with_its_counterpart(a_directories, b_directories, stagescope, tmp_path):
    for side, directories, durations in (("a", a_directories, (10, 20)), ("b", b_directories, (10, 27))):
        for rank, (directory, duration) in enumerate(zip(directories, durations, strict=True)):
            for name in ("op_summary_1.csv", "task_time_1.csv"):
                path = tmp_path / side / directory / "mindstudio_profiler_output" / name
                write_profile(path, {"conv": duration}, rank)
    report = stagescope("diff", tmp_path / "a", tmp_path / "b", "--json").json
    assert [part["identical"] for part in report["parts"]] == [True, False]
    assert [(row["part"].split("/")[0], row["change_us"]) for row in report["times"]] == [
        (a_directories[0], 0),
        (a_directories[1], 7),
    ]
    assert (report["identical"], report["not_compared"]) == (False, [])
    assert "+7.0 µs" in stagescope("diff", tmp_path / "a", tmp_path / "b").out


def test_parts_without_a_counterpart_are_reported(stagescope, tmp_path):
    for side, rank in (("a", 0), ("a", 1), ("b", 1), ("c", 2), ("c", 3)):
        write_profile(tmp_path / side / f"rank{rank}/op_summary.csv", {"conv": 10 + rank})
    report = stagescope("diff", tmp_path / "a", tmp_path / "b", "--json").json
    assert report["parts"] == [{"a": "rank1/op_summary.csv", "b": "rank1/op_summary.csv", "identical": True}]
    assert not report["identical"]
    assert "rank0/op_summary.csv in A" in report["not_compared"][0]
    assert "Cannot pair the parts" in stagescope("diff", tmp_path / "a", tmp_path / "c").err
    assert "and not rank1/op_summary.csv" in stagescope("diff", "residual_cnn", tmp_path / "a").out


def test_every_step_and_execution_of_tensor_dumps_is_compared(stagescope, tmp_path):
    ones = np.ones((2, 2), np.float16)
    for side, last_value in (("a/20260101000000", ones), ("b/20260102000000", ones * 2)):
        for step in "01":
            directory = tmp_path / side / "0/net/1" / step
            directory.mkdir(parents=True)
            path = write_dump_file(directory, "r", last_value if step == "1" else ones, 2, (2, 2), 2)
            path.rename(path.with_suffix(".1700000000000009"))
            write_dump_file(directory, "r", ones, 2, (2, 2), 2)
    report = stagescope("diff", tmp_path / "a", tmp_path / "b", "--json").json
    assert [row for row in report["tensors"] if row["relative_error"]] == [
        {"name": "r output 0 (execution 2)", "relative_error": 1, "part": "20260101000000/0/net/1/1"}
    ]


def test_collectives_pair_across_group_hashes_and_counters(stagescope, tmp_path):
    a = {"hcom_allReduce__868_0_1": 10, "hcom_allReduce__170_0_1": 20, "hcom_allReduce__868_1_1": 30}
    b = {"hcom_allReduce__586_8_1": 11, "hcom_allReduce__097_4_1": 22, "hcom_allReduce__586_9_1": 33}
    paths = write_profile(tmp_path / "a.csv", a), write_profile(tmp_path / "b.csv", b)
    rows = stagescope("diff", *paths, "--json").json["times"]
    assert [(row["name"], row["before_us"], row["after_us"]) for row in rows] == [
        ("hcom_allReduce (group 1, call 2)", 30, 33),
        ("hcom_allReduce (group 2, call 1)", 20, 22),
        ("hcom_allReduce (group 1, call 1)", 10, 11),
    ]
