"""Rule: a named pass or planning decision that users can enable and disable."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from engine.ir.editor import Editor
from engine.options.compile_options import Options

Pass = Callable[[Editor, Options], None]
GRAPH_FUSION_SECTION, UB_FUSION_SECTION = "GraphFusion", "UBFusion"
USER_PRIORITY = 6000
DEFAULT_PRIORITY = 8000


@dataclass(frozen=True)
class Rule:
    name: str
    summary: str
    run: Pass | None = None  # runs on one graph; None for a rule that a planner only queries
    section: str = ""  # the section of a fusion switch file
    round: str = ""  # the fusion round; empty if the pipeline lists the rule explicitly
    priority: int = DEFAULT_PRIORITY
    is_essential: bool = False  # stays enabled at O1, and ignores the fusion switch file
    # "ours" does what ATC leaves to other tools. An "extra" is a fusion that GE lacks.
    source: Literal["GE", "ours", "extra", "user"] = "GE"
    required_flag: str = ""  # a flag that must be set for the rule to run

    def get_disabling_option(self, options: Options) -> str:
        """Return the name of the option that disables this rule, or "" if the rule is enabled."""
        if self.required_flag and not options.is_enabled(self.required_flag) and self.source != "extra":
            return self.required_flag
        section = "" if self.required_flag else self.section  # a section's ALL switch does not enable an extra rule
        is_optional_fusion = bool(self.section) and not self.is_essential
        if switch := options.get_rule_switch(self.name, section, is_optional_fusion):
            return "" if switch[0] else switch[1]
        if self.required_flag:
            return "" if options.is_enabled(self.required_flag) else self.required_flag
        return "oo_level" if is_optional_fusion and options.oo_level == "O1" else ""

    def __call__(self, editor: Editor, options: Options) -> None:
        """Run the rule on the graph of `editor` and on all its subgraphs, if `options` enable it."""
        if self.run and not self.get_disabling_option(options):
            for graph_editor in editor.iter_editors():
                self.run(graph_editor, options)


def build_planner_rule(name: str, summary: str, *, required_flag: str = "") -> Rule:
    """Return a rule without a pass, for a planner that checks whether it is enabled."""
    return Rule(name, summary, required_flag=required_flag)


def pass_rule(name: str, summary: str, **fields: Any) -> Callable[[Pass], Rule]:
    """Return a decorator that wraps a pass in a Rule. `fields` are the other fields of the Rule."""
    return lambda run: Rule(name, summary, run, **fields)
