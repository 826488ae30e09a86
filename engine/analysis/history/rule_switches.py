"""Determine whether a rule is enabled, which option decides that, and which option changes toggle it."""

from dataclasses import dataclass

from engine.analysis.history.rule_preview import get_enabling_changes
from engine.compiler.rewrite.rules import Rule
from engine.options.compile_options import Options


@dataclass(frozen=True)
class RuleSwitch:
    is_enabled: bool
    disabled_reason: str  # empty if `is_enabled`
    toggle_changes: dict[str, str]  # the option changes that invert `is_enabled`


def get_rule_switch(rule: Rule, options: Options) -> RuleSwitch:
    """Return the state of `rule` under `options`."""
    option_name = rule.get_disabling_option(options)
    if not option_name:
        return RuleSwitch(True, "", {"optimization_switch": f"{rule.name}:off"})
    reason = f"off without {option_name}" if option_name == rule.required_flag else f"switched off by {option_name}"
    return RuleSwitch(False, reason, get_enabling_changes(rule, options))
