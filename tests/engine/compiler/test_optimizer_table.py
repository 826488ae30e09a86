"""Check each row of docs/optimizer.md against the rules, the source files and the examples."""

import re
import shlex

import onnx
import pytest

import engine
from engine.analysis.execution.seeded_inputs import generate_inputs
from engine.compiler.rule_registry import RULES
from engine.examples import EXAMPLES
from engine.io.cann.fusion_result import count_rule_events
from engine.options.atc_command import parse_atc_arguments
from tests.support.history_assertions import assert_events_explain_every_stage
from tests.support.models import compute_max_error, run_onnxruntime
from tests.support.paths import ROOT

ROWS = re.findall(
    r"(?m)^\| .* \| (\w*) \| \[.*\]\(\.\./(.*)\) \| `(.*?)` \| (?:the table|`(\w+)`) \|$",
    (ROOT / "docs/optimizer.md").read_text(encoding="utf-8"),
)


def test_table_lists_all_rules_and_existing_files_and_tests():
    test_source = "".join(path.read_text(encoding="utf-8") for path in (ROOT / "tests").rglob("test_*.py"))
    assert {name for name, rule in RULES.items() if rule.source != "user"} <= {row[0] for row in ROWS}
    assert [
        row for row in ROWS if not (ROOT / row[1]).exists() or (row[3] and f"def {row[3]}(" not in test_source)
    ] == []


def compute_expected_outputs(name, compilation, feeds):
    model = EXAMPLES[name].build()
    for info in model.graph.input:
        info.type.tensor_type.ClearField("shape")
    output_names = compilation.graph.output.attrs["names"]
    tensor_names = [output_name.removesuffix(":0") for output_name in output_names]
    del model.graph.output[:], model.graph.value_info[:]
    model.graph.output.extend(onnx.ValueInfoProto(name=tensor_name) for tensor_name in tensor_names)
    return dict(zip(output_names, run_onnxruntime(model, feeds).values(), strict=True))


def get_compilation_effects(compilation):
    report = compilation.report()
    return [(task["kind"], task["reads"]) for task in report["tasks"]], report["summary"], report["op_types"]


@pytest.mark.parametrize(("rule", "example"), [(row[0], row[2]) for row in ROWS if row[0]])
def test_example_triggers_rule_and_matches_onnxruntime(rule, example, monkeypatch):
    monkeypatch.chdir(ROOT)
    name, *arguments = shlex.split(example)
    compilation = engine.compile(name, **parse_atc_arguments(arguments))
    assert count_rule_events(compilation.history)[rule].applied
    assert_events_explain_every_stage(compilation.history)
    feeds = generate_inputs(compilation.history["prepare"].graph)
    compilations = [compilation]
    if rule in RULES:
        compilations.append(compilation.variant(optimization_switch={rule: False}))
    for variant in compilations:
        assert compute_max_error(variant.load().check(feeds), compute_expected_outputs(name, variant, feeds)) < 0.01
    if rule == "RemoveSameConstPass":  # small constants share their memory in any case
        enabled_node_count, disabled_node_count = (len(variant.history["prepare"].graph) for variant in compilations)
        assert enabled_node_count < disabled_node_count
    elif rule in RULES:
        assert get_compilation_effects(compilations[0]) != get_compilation_effects(compilations[1])
