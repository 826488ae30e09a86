"""The registry of rules: the built-in ones, collected from `_RULE_MODULES`, and those that plugins register."""

from engine.compiler.passes.fusion import (
    const_to_attr,
    convolution,
    extras,
    quantization,
    second_round,
    sibling_convolutions,
    transformer,
)
from engine.compiler.passes.kernel_build import kernels, no_task, weight_packing
from engine.compiler.passes.layout import heavy_formats, trans_merge, variables
from engine.compiler.passes.prepare import elimination
from engine.compiler.passes.ub_fusion import automatic, patterns
from engine.compiler.rewrite.rules import Rule
from engine.compiler.schedule.streams import assignment
from engine.compiler.schedule.tasks import cache, super_kernels

# Every module-level Rule of these modules is a built-in rule. The order of the modules, and of the definitions in each
# one, is the order in which rules are listed and in which rules of equal priority run.
_RULE_MODULES = (
    const_to_attr,
    convolution,
    transformer,
    extras,
    sibling_convolutions,
    weight_packing,
    quantization,
    heavy_formats,
    kernels,
    no_task,
    elimination,
    second_round,
    trans_merge,
    patterns,
    automatic,
    variables,
    cache,
    assignment,
    super_kernels,
)
_DOWN_BANDS = (2, 5)  # GE runs the priorities 2000-2999 and 5000-5999 after the other built-in rules
_DOWN_BAND_OFFSET = 10_000

RULES: dict[str, Rule] = {
    value.name: value for module in _RULE_MODULES for value in vars(module).values() if isinstance(value, Rule)
}


def register_rule(rule: Rule) -> Rule:
    """Add a plugin's `rule` to `RULES`, replacing any rule of the same name, and return it."""
    RULES[rule.name] = rule
    return rule


def get_round_rules(round_name: str) -> list[Rule]:
    """Return the rules of the fusion round `round_name` in execution order: by ascending priority, Down bands last."""
    rules = (rule for rule in RULES.values() if rule.round == round_name)
    return sorted(rules, key=lambda rule: _get_effective_priority(rule.priority))


def _get_effective_priority(priority: int) -> int:
    return priority + _DOWN_BAND_OFFSET if priority // 1000 in _DOWN_BANDS else priority
