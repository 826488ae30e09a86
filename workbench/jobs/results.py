"""The immutable results of a job's background tasks."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from engine.analysis.accuracy.diagnosis import Diagnosis
    from engine.analysis.accuracy.precision_search import Fix
    from engine.analysis.accuracy.statistics import Statistics
    from engine.analysis.verdict import Run
    from engine.io.tensors.files import DumpDirectory
    from engine.ir.graph import Port

Shapes = Mapping[str, tuple[int, ...]]


@dataclass(frozen=True)
class RunResult:
    run: Run
    statistics: Mapping[Port, Statistics]
    shapes: Shapes | None  # as requested for seeded inputs; None if the values come from a device dump

    def is_equivalent_to(self, other: RunResult) -> bool:
        """The emulator is deterministic, so two runs of one job with the same parameters have the same values."""
        return self.shapes is not None and (self.shapes, self.run.tolerance) == (other.shapes, other.run.tolerance)


@dataclass(frozen=True)
class DumpResult:
    run_result: RunResult
    directory: DumpDirectory


@dataclass(frozen=True)
class FixResult:
    diagnosis: Diagnosis
    fix: Fix | None
    keep_dtype_path: Path  # exists only if there is a `fix`

    @property
    def verified_fix(self) -> Fix | None:
        """`fix`, if the outputs are within tolerance with it."""
        return self.fix if self.fix and not self.fix.after.deviates else None
