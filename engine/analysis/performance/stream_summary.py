"""Count the streams and events of a plan, and the kernels on its critical path."""

from collections.abc import Iterable
from dataclasses import dataclass

from engine.analysis.performance.critical_path import find_critical_path
from engine.compiler.schedule.plan import Plan
from engine.emulator.timing.trace import Slot, Trace


@dataclass(frozen=True)
class StreamSummary:
    logical_stream_count: int
    attached_stream_count: int
    split_stream_count: int  # streams that continue one which reached the chip's `stream_depth`
    redundant_sync_count: int
    kernel_count: int
    critical_kernel_count: int


def compute_stream_summary(plan: Plan, trace: Trace) -> StreamSummary:
    attached_count = len(set(plan.attached_streams.values()))
    split_count = len(plan.all_split_origins)
    return StreamSummary(
        logical_stream_count=plan.stream_count - attached_count - split_count,
        attached_stream_count=attached_count,
        split_stream_count=split_count,
        redundant_sync_count=sum(sync.is_redundant for subplan in plan.iter_plans() for sync in subplan.syncs),
        kernel_count=_count_kernels(trace.slots),
        critical_kernel_count=_count_kernels(find_critical_path(trace.slots)),
    )


def _count_kernels(slots: Iterable[Slot]) -> int:
    return sum(slot.task.kind == "kernel" for slot in slots)
