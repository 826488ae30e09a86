"""What the runtime does around the tasks: the stages of loading a model, and of each run."""

from collections.abc import Iterable, Sequence

from engine.compiler.schedule.memory.sizes import format_bytes
from engine.compiler.schedule.plan import Plan, Task
from engine.emulator.memory.argument_table import ADDRESS_BYTES, POLICIES, Refresh
from engine.emulator.timing.trace import Phase
from engine.errors import format_count
from engine.ops.collectives import is_collective
from engine.ops.registry import get_attr
from engine.target.chip import Chip

# Host time in microseconds. These are our own round figures.
LAUNCH_US, WAKE_US = 3.0, 10.0
_RESERVE_US, _HANDLE_US, _BINARY_US, _SINK_US = 50.0, 10.0, 20.0, 2.0


def compute_transfer_us(sizes: Iterable[int], chip: Chip) -> float:
    """Return the total time of one host-device copy for each byte count in `sizes`."""
    return sum(chip.transfer_us + size / chip.transfer_bytes_per_us for size in sizes if size)


def _compute_device_copy_us(sizes: Iterable[int], chip: Chip) -> float:
    return sum(
        chip.launch_us + 2 * size / chip.memory_rate / chip.cube_cores / chip.megahertz for size in sizes if size
    )


def assign_follow_streams(plan: Plan) -> dict[Task, range]:
    """Return the follow streams of each collective: shared per main stream, numbered after the compiled ones."""
    stream_counts = {
        task: get_attr(task.node, "used_stream_num")
        for task in plan.tasks
        if task.kind == "kernel" and is_collective(task.node)
    }
    first_streams, next_stream = dict[int, int](), plan.stream_count
    for stream in sorted({task.stream for task in stream_counts}):
        first_streams[stream] = next_stream
        next_stream += max(count for task, count in stream_counts.items() if task.stream == stream)
    return {
        task: range(first_streams[task.stream], first_streams[task.stream] + count)
        for task, count in stream_counts.items()
    }


def build_sink_phase(plan: Plan, chip: Chip, name: str = "DoTaskSink") -> Phase:
    size = ADDRESS_BYTES * sum(
        bool(operand) for task in plan.tasks for operand in (*task.reads, *task.writes, task.workspace)
    )
    text = f"Puts {format_count(len(plan.tasks), 'task')} on the streams, with {format_bytes(size)} of arguments."
    return Phase(name, _SINK_US * len(plan.tasks) + compute_transfer_us([size], chip), size, text)


def build_conversion_phases(sizes: Sequence[int], chip: Chip) -> list[Phase]:
    """Return the phase, if any, that downloads, converts and uploads variables of byte counts `sizes`."""
    text = f"Converts {format_count(len(sizes), 'variable')} to the form that this model stores."
    return [Phase("TransAllData", 2 * compute_transfer_us(sizes, chip), 2 * sum(sizes), text)] if sizes else []


def build_load_phases(
    plan: Plan, chip: Chip, shared_bytes: int = 0, converted_sizes: Sequence[int] = ()
) -> list[Phase]:
    """Return the load phases. `shared_bytes` of weights are on the device already, and are not uploaded."""
    weight_bytes = plan.sizes["weight"] - shared_bytes
    feature_bytes = plan.sizes.get("feature", 0)
    io_count = len(plan.inputs) + len(plan.outputs)
    kernel_count = plan.kernel_count
    stream_count = plan.stream_count + len(
        {stream for stream_range in assign_follow_streams(plan).values() for stream in stream_range}
    )
    handles = f"{format_count(stream_count, 'stream')} and {format_count(plan.sync_count, 'event')}"
    shared_text = f" Another model has loaded {format_bytes(shared_bytes)} more." if shared_bytes else ""
    phases = [
        Phase(
            "InitMdlMem",
            _RESERVE_US + compute_transfer_us([weight_bytes], chip),
            weight_bytes,
            f"Uploads {format_bytes(weight_bytes)} of weights, "
            f"and reserves {format_bytes(feature_bytes)} of feature memory.{shared_text}",
        ),
        Phase(
            "InitIoNodes",
            _HANDLE_US * (stream_count + plan.sync_count) + io_count,
            0,
            f"Describes the inputs and outputs, and creates {handles}.",
        ),
        *build_conversion_phases(converted_sizes, chip),
        Phase(
            "InitAllNodes",
            _BINARY_US * kernel_count,
            0,
            f"Registers the binaries of {format_count(kernel_count, 'kernel')}.",
        ),
    ]
    if not plan.is_dynamic:
        phases.append(build_sink_phase(plan, chip))
    return phases


def build_input_copy_phase(
    upload_sizes: Sequence[int], device_copy_sizes: Sequence[int], refresh: Refresh | None, chip: Chip
) -> Phase:
    """Return the phase that copies the inputs and refreshes the argument table. Sizes are bytes per copy."""
    sizes, count = [*upload_sizes, refresh.size_bytes if refresh else 0], len(upload_sizes) + len(device_copy_sizes)
    text = f"{count} {'copy' if count == 1 else 'copies'} of inputs, "
    text += f"with {format_bytes(sum(upload_sizes) + sum(device_copy_sizes))}."
    if refresh:
        text += (
            f" The refresh covers {POLICIES[refresh.policy]}, and patches {format_count(len(refresh.patched), 'slot')}."
        )
    return Phase(
        "CopyMdlData",
        compute_transfer_us(sizes, chip) + _compute_device_copy_us(device_copy_sizes, chip),
        sum(sizes) + sum(device_copy_sizes),
        text,
    )


def build_execute_phase(device_us: float) -> Phase:
    """Return the execution phase: one launch, followed by `device_us` on the device."""
    return Phase("MdlExecute", LAUNCH_US + device_us, 0, "One launch starts every task.")


def build_output_copy_phase(download_sizes: Sequence[int], device_copy_sizes: Sequence[int], chip: Chip) -> Phase:
    text = f"Copies {format_bytes(sum(download_sizes))} to the host, "
    text += f"and {format_bytes(sum(device_copy_sizes))} within the device."
    return Phase(
        "CopyOutputData",
        compute_transfer_us(download_sizes, chip) + _compute_device_copy_us(device_copy_sizes, chip),
        sum(download_sizes) + sum(device_copy_sizes),
        text,
    )


def schedule_phases(phases: Iterable[Phase], start_us: float) -> list[tuple[float, Phase]]:
    timed_phases = []
    for phase in phases:
        start_us += phase.duration_us
        timed_phases.append((start_us - phase.duration_us, phase))
    return timed_phases


def schedule_run_phases(before: Sequence[Phase], device_us: float, after: Phase) -> list[tuple[float, Phase]]:
    """Return `(start_us, phase)` for all phases of a run whose first device task starts at time 0."""
    return schedule_phases(
        [*before, build_execute_phase(device_us), after], -LAUNCH_US - sum(phase.duration_us for phase in before)
    )
