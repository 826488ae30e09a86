"""What a rule that is off would do if it were on."""

from engine.compiler.compilation import Compilation
from engine.compiler.rewrite.rules import Rule
from engine.ir.events import Event
from engine.options.compile_options import Options


def get_enabling_changes(rule: Rule, options: Options) -> dict[str, str]:
    """Return the option changes that turn `rule` on. It may need both its flag and its switch."""
    changes = {}
    if rule.required_flag and rule.source != "extra" and not options.is_enabled(rule.required_flag):
        changes[rule.required_flag] = "true"
    if not changes or rule.get_disabling_option(options.with_changes(changes)):
        changes["optimization_switch"] = f"{rule.name}:on"
    return changes


def preview_rule(compilation: Compilation, rule: Rule) -> list[Event]:
    """Compile a variant with `rule` on, and return the rule's events in it."""
    variant = compilation.variant(**get_enabling_changes(rule, compilation.options))
    return [event for stage in variant.history for event in stage.events if event.rule == rule.name]
