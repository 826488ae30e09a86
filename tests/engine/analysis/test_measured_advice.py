"""Advice on a measured profile follows from what the profile shows."""

import pytest

from tests.support.cann_files import get_cann_path

HEADER = "Op Name,Task Type,Stream ID,Task Start Time(us),Task Duration(us),Model ID,OP State,mte2_ratio"
SINGLE_OP_MODEL_ID = 2**32 - 1


@pytest.fixture
def get_advice(stagescope, tmp_path):
    def inspect_rows(*rows):
        (tmp_path / "p.csv").write_text("\n".join([HEADER, *rows, ""]))
        return stagescope("inspect", tmp_path / "p.csv", "--json").json["advice"]

    return inspect_rows


@pytest.mark.parametrize(
    ("first_model_id", "model_id", "state", "expected"),
    [
        (SINGLE_OP_MODEL_ID, SINGLE_OP_MODEL_ID, "dynamic", "Graph mode"),
        (0, 0, "static", "before tasks of a compiled graph"),
        (1, 1, "dynamic", "Static shapes"),
        (1, SINGLE_OP_MODEL_ID, "dynamic", "outside the graph"),
        ("N/A", "N/A", "N/A", "has no Model ID"),
    ],
)
def test_idle_advice_depends_on_execution_mode(first_model_id, model_id, state, expected, get_advice):
    (advice,) = get_advice(f"a,AI_CORE,1,0,10,{first_model_id},{state},0", f"b,AI_CORE,1,90,10,{model_id},{state},0")
    assert advice.startswith("80% of the time, 80.0 µs, the device is idle")
    assert expected in advice
    assert ("graph mode" in advice.lower()) == (expected == "Graph mode")


def test_peer_wait_is_not_attributed_to_host(get_advice):
    advice = get_advice("a,AI_CORE,1,0,10,1,,", "w,NOTIFY_WAIT,2,5,85,1,,", "r,REDUCE_ASYNC_V2,2,90,10,1,,")
    assert [text.split(". ")[0] for text in advice] == [
        "80% of the time, 80.0 µs, the device waits for other ranks in a collective",
        "10% of the time, 10.0 µs, is communication that does not overlap computation.",
    ]


def test_profiler_task_adds_no_idle_time(get_advice):
    assert get_advice("a,AI_CORE,1,0,10,1,,", "N/A,PROFILING_DISABLE,2,9000,0.02,1,,") == []


def test_low_utilization_pipe_is_not_a_bottleneck(get_advice):
    assert get_advice("a,AI_CORE,1,0,10,1,,0.2") == []


def test_concurrent_kernels_do_not_exceed_elapsed_time(get_advice):
    (advice,) = get_advice("a,AI_CORE,1,0,10,1,,0.9", "b,AI_CORE,2,0,10,1,,0.9")
    assert advice.startswith("100% of the time, 10.0 µs, is bound by moving data")


@pytest.mark.parametrize("file_name", ["msprof_0_2_1.json", "msprof_1_0_1.json"])
def test_real_graph_mode_profile_reports_peer_wait(file_name, stagescope):
    advice = stagescope("inspect", get_cann_path(f"msprof/graph-mode-2023/{file_name}"), "--json").json["advice"]
    assert "waits for other ranks" in advice[0]
    assert not any("Graph mode" in text or "64-bit" in text for text in advice)
