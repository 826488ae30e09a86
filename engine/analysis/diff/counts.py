"""Differences between two compilations in their rule counts and kernel counts."""

from collections.abc import Mapping

from engine.analysis.performance.experiment import count_kernel_types
from engine.compiler.compilation import Compilation
from engine.io.cann.fusion_result import RuleCounts


def compare_rule_counts(
    a: Mapping[str, RuleCounts], b: Mapping[str, RuleCounts]
) -> dict[str, tuple[RuleCounts, RuleCounts]]:
    """Return both counts of each rule whose matched or applied count differs, sorted by rule name."""
    differences = {}
    for name in sorted(a.keys() | b.keys()):
        a_counts = a.get(name, RuleCounts())
        b_counts = b.get(name, RuleCounts())
        if (a_counts.matched, a_counts.applied) != (b_counts.matched, b_counts.applied):
            differences[name] = (a_counts, b_counts)
    return differences


def compare_kernel_counts(a: Compilation, b: Compilation) -> dict[str, tuple[int, int]]:
    """Return both counts of each kernel type whose count differs, sorted by type."""
    a_counts, b_counts = count_kernel_types(a), count_kernel_types(b)
    return {
        kernel_type: (a_counts[kernel_type], b_counts[kernel_type])
        for kernel_type in sorted(a_counts | b_counts)
        if a_counts[kernel_type] != b_counts[kernel_type]
    }
