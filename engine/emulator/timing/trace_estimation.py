"""The trace of a static plan, without running a kernel."""

from engine.compiler.schedule.plan import Plan
from engine.emulator.timing import runtime_phases
from engine.emulator.timing.scheduler import simulate_tasks
from engine.emulator.timing.task_cost import compute_timing
from engine.emulator.timing.trace import Trace, build_default_branch_selector, build_planned_trace
from engine.target.chip import Chip


def estimate_trace(plan: Plan, chip: Chip) -> Trace:
    trace = build_planned_trace(plan.tasks, plan.sizes["feature"])
    durations, reservations = compute_timing(plan.tasks, chip)
    trace.slots = simulate_tasks(plan.tasks, durations, build_default_branch_selector(), reservations)
    trace.end_us = max((slot.end_us for slot in trace.slots), default=0.0)
    input_sizes, output_sizes = (
        [operand.desc.storage_bytes for operand in operands.values()] for operands in (plan.inputs, plan.outputs)
    )
    trace.load_phases = runtime_phases.build_load_phases(plan, chip)
    trace.phases = runtime_phases.schedule_run_phases(
        [runtime_phases.build_input_copy_phase(input_sizes, (), None, chip)],
        trace.end_us,
        runtime_phases.build_output_copy_phase(output_sizes, (), chip),
    )
    return trace
