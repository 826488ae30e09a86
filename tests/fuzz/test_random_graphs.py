"""Random graphs under random options, against onnxruntime. `STAGESCOPE_SEEDS=20000` makes it a long run."""

import contextlib
import os
import tempfile
from collections import Counter

import numpy as np
import pytest

import engine
from engine.analysis.verdict import run_with_verdict
from engine.compiler.rule_registry import RULES
from engine.ir.graph import IF, WHILE
from engine.ops.device import ASSERT
from engine.options.flags import FLAGS, KEEP_ORIGIN_DTYPE
from engine.target.chip import CHIP_NAMES
from tests.support.graph_extensions import extend_graph, repeat_outputs
from tests.support.graph_motifs import MOTIFS
from tests.support.history_assertions import assert_events_explain_every_stage
from tests.support.models import run_onnxruntime
from tests.support.random_graphs import InvalidNodeError, RandomGraph

SEEDS = range(int(os.environ.get("STAGESCOPE_SEEDS", 300)))


def generate_case(seed, is_extended=True):
    g = RandomGraph(seed)
    image = (g.choose(1, 1, 2), g.choose(1, 3, 8, 16, 20, 32), g.draw_integers(3, 8), g.draw_integers(3, 8))
    g.add_input(g.draw_normal(*g.choose(image, image, image[:3], (16, 32), (2, 16, 16), (5, 7), (1, 4, 3, 4, 4))))
    node_count = g.draw_integers(3, 30)
    while len(g.nodes) < node_count:
        with contextlib.suppress(InvalidNodeError):
            g.choose(*MOTIFS)(g)
    if is_extended:
        extend_graph(g)
    model, options = g.build_model(), generate_options(g)
    if is_extended:
        repeat_outputs(g, model)
    if g.draw_bool(0.3) and options["soc_version"] != "Ascend310B1":
        options["input_shape"] = {n: [-1 if g.draw_bool(0.5) else size for size in x.shape] for n, x in g.feeds.items()}
    return g, model, options


def generate_stream_options(g):
    labels = {"user_stream_label": "*1=a;*3=b;*6=a", "stream_label": "*2=c;*3=d", "parallel_group": "*4=g;*7=-1;*9=h"}
    chosen = {
        "multi_stream_parallel_mode": g.choose("", "", "cv", "LoadBalance:2", "LoadBalance:8", "MainStream:4"),
        "stream_max_parallel_num": g.choose("", "AIcoreEngine:3,DNN_VM_AICPU:2"),
        **{name: value if g.draw_bool(0.25) else "" for name, value in labels.items()},
    }
    is_single = g.draw_bool(0.15)
    return {**(dict.fromkeys(chosen, "") if is_single else chosen), "enable_single_stream": is_single}


def generate_options(g):
    chip = g.choose(*CHIP_NAMES)
    modes = [mode for mode in FLAGS["precision_mode"].choices if "bf16" not in mode or "0B" in chip]
    chances = {
        "disable_reuse_memory": 0.1, "enable_copy_flow_launch_fuse": 0.7,
        "extra_rules": 0.6,
        "oo_constant_folding": 0.9, "sparsity": 0.5, "enable_compress_weight": 0.5, "superkernel_plus": 0.3,
        "enable_aclnn": 0.3, "atomic_clean_policy": 0.5, "enable_inplace": 0.4, "enable_inner_parallel": 0.5,
    }  # fmt: skip
    return {
        **generate_stream_options(g),
        "event": g.choose("event", "event", "notify"),
        "memory_optimization_policy": g.choose("none", "none", "MemoryPriority"),
        "input_reuse_mem_indexes": g.choose("", "", "0"),
        "output_reuse_mem_indexes": g.choose("", "", "0"),
        "op_no_reuse_mem": g.choose("", "", "", "Relu,Add"),
        "soc_version": chip,
        "precision_mode": g.choose(*modes, *modes[:1] * 6) if g.is_smooth and g.draw_bool(0.6) else KEEP_ORIGIN_DTYPE,
        "memory_planner": g.choose("ge", "tight"),
        "static_model_ops_lower_limit": g.choose(-1, 1, 4),
        "oo_level": "O1" if g.draw_bool(0.05) else "O3",
        "topo_sorting_mode": g.choose(None, None, 0, 1, 2, 3),
        "build_mode": g.choose("normal", "normal", "tuning"),
        "optimization_switch": {name: False for name in sorted(RULES) if g.draw_bool(0.06)},
        **{name: g.draw_bool(chance) for name, chance in chances.items()},
    }


def compute_error(actual, expected):
    """Return the L2 error relative to an RMS of at least 1, since small results come from cancellation."""
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    a, e = actual.astype(float), expected.astype(float)
    return np.linalg.norm(a - e) / max(np.linalg.norm(e), e.size**0.5, 1)


def compute_tolerances(g, model, expected, precision_mode, seed):
    """Return each output's tolerance, computed from onnxruntime's results only.

    It is the rounding error of `precision_mode`, plus a multiple of how far the output moves when the inputs are
    perturbed by that precision, because a graph may amplify rounding errors.
    """
    if precision_mode == KEEP_ORIGIN_DTYPE:
        base_tolerance = 2e-5 if g.is_smooth else 5e-4
        noise_scale = 1e-6
    elif "bf16" in precision_mode:
        base_tolerance, noise_scale = 0.16, 8e-3
    else:
        base_tolerance, noise_scale = 0.02, 1e-3
    rng = np.random.default_rng(seed)  # separate, so that the generator's sequence is not consumed
    perturbed_feeds = dict(g.feeds)
    for name, value in g.feeds.items():
        if value.dtype == np.float32:
            perturbed_feeds[name] = np.asarray(value * (1 + noise_scale * rng.standard_normal(value.shape)), np.float32)
    perturbed = run_onnxruntime(model, perturbed_feeds)
    tolerances = dict.fromkeys(expected, base_tolerance)
    for name, value in expected.items():
        # A perturbation can leave an op's domain, as with the exponent of Pow. The base tolerance then applies.
        if perturbed[name].shape == value.shape and np.isfinite(perturbed[name]).all():
            tolerances[name] += 5 * compute_error(perturbed[name], value)
    return tolerances


def check_seed(seed, is_extended=True):
    g, model, options = generate_case(seed, is_extended)
    expected, compilation = run_onnxruntime(model, g.feeds), engine.compile(model, **options)
    tolerances = compute_tolerances(g, model, expected, options["precision_mode"], seed)
    assert_events_explain_every_stage(compilation.history)
    actual = compilation.load().check(g.feeds)
    assert list(actual) == list(expected)
    for name, value in expected.items():
        if value.dtype.kind in "biu":
            np.testing.assert_array_equal(actual[name], value, name, strict=True)
        assert compute_error(actual[name], value) < tolerances[name], name
    if seed % 4 == 0:
        np.testing.assert_equal(run_with_verdict(compilation, g.feeds, compare_tensors=True).outputs, actual)
    if seed % 4 == 1:
        changes = {
            key: value for key, value in generate_options(g).items() if key != "soc_version" and g.draw_bool(0.15)
        }
        changes |= generate_stream_options(g) if changes.keys() & generate_stream_options(g).keys() else {}
        changes["precision_mode"] = g.choose(options["precision_mode"], "force_fp16")
        variant = compilation.variant(**changes)
        assert variant.report() == engine.compile(model, **variant.options.flags).report()
        variant.load().check(g.feeds)
    if seed % 8 == 2:
        with tempfile.TemporaryDirectory() as directory:
            restored = engine.compile(compilation.save(f"{directory}/m"))
            assert restored.report() == compilation.report()
            np.testing.assert_equal(restored.load().check(g.feeds), actual)


@pytest.mark.parametrize("batch", range(10))
def test_random_graphs_match_onnxruntime(batch):
    for seed in SEEDS[batch::10]:
        try:
            check_seed(seed)
        except Exception as error:
            error.add_note(f"with seed {seed}")
            raise


@pytest.mark.parametrize("seed", [1801, 6597])
def test_variant_is_independent_of_rewrite_order(seed):
    check_seed(seed, is_extended=False)


def test_generator_covers_edge_cases():
    counts = Counter()
    for g, model, options in map(generate_case, range(100)):
        names = [info.name for info in model.graph.output]
        counts["repeated output"] += len(set(names)) < len(names)
        counts["output after a repeated one"] += names[: len(set(names))] != list(dict.fromkeys(names))
        integers = [value for value in run_onnxruntime(model, g.feeds).values() if value.dtype.kind in "iu"]
        counts["integer output"] += bool(integers)
        counts["output beyond 2**53"] += any((np.abs(value) > 2**53).any() for value in integers)
        if any(node.name.startswith("guarded") for node in model.graph.node):
            prepared = engine.compile(model, **options).history["prepare"].graph
            for owner in (node for node in prepared if node.op in (IF, WHILE)):
                counts[f"untaken body of {owner.op}"] += any(
                    node.op == ASSERT for body in owner.bodies.values() for node in body
                )
    assert len(counts) == 6
    assert min(counts.values()) >= 3, counts


def test_every_graph_fusion_is_both_applied_and_refused():
    seen = Counter()
    for _, model, options in map(generate_case, range(400)):
        history = engine.compile(model, **options).history
        seen.update((event.rule, event.kind) for stage in history for event in stage.events)
    rules = [rule.name for rule in RULES.values() if rule.round == "main" and rule.source != "user"]
    rules.remove("ConstToAttrPass")  # it refuses only axes that are computed, which these graphs lack
    assert len(rules) >= 15
    assert [rule for rule in rules if not (seen[rule, "rewrite"] and seen[rule, "refusal"])] == []
