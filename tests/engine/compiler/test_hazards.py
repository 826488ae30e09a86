"""The hazard checker against the emulator, on randomly mutated plans."""

import os
import random
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

import engine
from engine.analysis.execution.seeded_inputs import generate_inputs
from engine.compiler.schedule.plan import RECORD_KINDS
from engine.compiler.schedule.verify import find_plan_hazards, relocate_block, remove_signal_tasks
from engine.emulator.static.model import StaticModel
from tests.support.models import generate_normal, generate_random_model

MUTATION_COUNT = int(os.environ.get("STAGESCOPE_SEEDS", 300)) // 10
FEEDS = {"image": generate_normal(1, 3, 48, 48)}


def mutate_plan(plan, rng):
    events = sorted({task.event for task in plan.tasks if task.kind == "event_wait"})
    blocks = [operand for task in plan.tasks for operand in task.writes if operand.space == "feature"]
    if events and rng.random() < 0.4:
        return replace(plan, tasks=remove_signal_tasks(plan.tasks, "event", set(rng.choices(events, k=2))))
    block = rng.choice(blocks)
    offset = rng.choice([rng.choice(blocks).base_offset, max(block.base_offset + 32 * rng.randint(-40, 40), 0)])
    sizes = {**plan.sizes, "feature": 2 * plan.sizes["feature"] + 2048}
    return replace(plan, tasks=relocate_block(plan.tasks, block.tensor, offset), sizes=sizes)


def has_changed_outputs(compilation, plan, feeds, expected):
    model = StaticModel(compilation.graph, plan, compilation.options)
    try:
        runs = (model.interleaved(feeds, seed) for seed in range(6))
        return any(run[name].tobytes() != value.tobytes() for run in runs for name, value in expected.items())
    except engine.StagescopeError:
        return True


def count_mutation_outcomes(compilation, feeds, count):
    """Return the number of mutations for each `(has_changed_outputs, has_hazards)` pair."""
    rng = random.Random(0)
    expected = compilation.load().run(feeds)
    outcome_counts = Counter()
    for _ in range(count):
        plan = mutate_plan(compilation.plan, rng)
        outcome_counts[
            has_changed_outputs(compilation, plan, feeds, expected), bool(find_plan_hazards(compilation.graph, plan))
        ] += 1
    return outcome_counts


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("branchy_net", {}),
        ("branchy_net", {"multi_stream_parallel_mode": "LoadBalance:4", "memory_planner": "tight"}),
        ("branchy_net", {"multi_stream_parallel_mode": "cv", "enable_inplace": True}),
        ("transformer_block", {"user_stream_label": "*TransData*=a;*Add*=b"}),
        ("vector_mix", {"multi_stream_parallel_mode": "MainStream:4"}),
    ],
)
def test_output_changing_mutations_are_flagged(name, options):
    compilation = engine.compile(name, **options)
    outcome_counts = count_mutation_outcomes(
        compilation, generate_inputs(compilation.history["prepare"].graph), MUTATION_COUNT
    )
    assert not outcome_counts[True, False]
    assert outcome_counts[True, True]
    assert outcome_counts[False, False], "a checker that flags everything proves nothing"


def test_output_changing_mutations_are_flagged_on_random_graphs():
    outcome_counts = Counter()
    for seed in range(MUTATION_COUNT):
        model, feeds = generate_random_model(seed)
        compilation = engine.compile(model, multi_stream_parallel_mode="LoadBalance:3")
        mutation_count = 6 if compilation.plan.sizes["feature"] else 0
        outcome_counts += count_mutation_outcomes(compilation, feeds, mutation_count)
    assert not outcome_counts[True, False]
    assert min(outcome_counts[True, True], outcome_counts[False, False]) > 10


@pytest.mark.parametrize("event", range(4))
def test_dropped_event_is_reported_as_race(event, stagescope):
    (hazard, *_) = engine.compile("branchy_net", drop_events=event).plan.hazards
    assert "LpPool" in hazard.text
    result = stagescope("run", "branchy_net", f"--drop_events={event}", "--json")
    assert result.status == 3
    assert hazard.text in result.json["verdict"]


def test_wait_without_record_is_reported_as_deadlock():
    compilation = engine.compile("branchy_net")
    tasks = [task for task in compilation.plan.tasks if not (task.kind in RECORD_KINDS and task.event == 1)]
    hazards = find_plan_hazards(compilation.graph, replace(compilation.plan, tasks=tasks))
    assert {hazard.kind for hazard in hazards} == {"deadlock"}
    assert any("waits for event 1" in hazard.text for hazard in hazards)


def test_read_of_unwritten_memory_is_reported():
    compilation = engine.compile("branchy_net")
    hazard, *_ = find_plan_hazards(compilation.graph, replace(compilation.plan, tasks=compilation.plan.tasks[1:]))
    assert hazard.kind == "unwritten"


def test_block_moved_to_unused_memory_has_no_hazard():
    baseline = engine.compile("branchy_net")
    moved = baseline.variant(move_blocks={"/stem/Conv+Relu": baseline.plan.sizes["feature"]})
    assert moved.plan.hazards == []
    np.testing.assert_equal(moved.load().check(FEEDS), baseline.load().run(FEEDS))


MULTI_STREAM_FLAG = "--multi_stream_parallel_mode=LoadBalance:4"


@pytest.mark.parametrize("command", ["run", "execute", "accuracy"])
def test_plan_with_hazard_fails_verdict(command, stagescope):
    result = stagescope(command, "branchy_net", MULTI_STREAM_FLAG, "--drop_events=4", "--tolerance=1e9", "--json")
    assert (result.status, result.json["passed"]) == (3, False)
    assert result.json["verdict"].startswith("The plan is unsafe.")
    assert "The race changes the outputs when " in result.json["verdict"]


def test_race_search_exposes_all_races_without_changing_trace():
    baseline = engine.compile("branchy_net", multi_stream_parallel_mode="LoadBalance:4")
    expected = baseline.load().run(FEEDS)
    race_count = 0
    for event in sorted({task.event for task in baseline.plan.tasks if task.kind == "event_wait"}):
        compilation = baseline.variant(drop_events=event)
        execution = compilation.load().execute(FEEDS)
        is_unchanged = all(np.array_equal(execution.outputs[name], value) for name, value in expected.items())
        assert is_unchanged == (not compilation.plan.hazards), event
        assert list(execution.trace.slots) == list(compilation.trace.slots)
        assert execution.trace.end_us <= 1.05 * baseline.trace.end_us
        if not is_unchanged:
            race_count += 1
    assert race_count > 4
