"""Build the rows of the Timeline page's tables of times by kernel and by op type."""

from engine.analysis.history.task_nodes import find_compute_node
from engine.analysis.performance.time_totals import compute_task_totals, compute_type_totals
from workbench.jobs.job import Job
from workbench.presenters.rows import Row, get_job_trace


def build_kernel_time_rows(job: Job) -> list[Row]:
    """Return one row per kernel, with its first start time and the total time of its executions."""
    trace = get_job_trace(job)
    return [
        {
            "node": str(find_compute_node(job.artifact, total.task.node).id),
            "name": total.task.node.name,
            "type": total.type_name,
            "stream": trace.lane_names.get(total.task.stream, total.task.stream),
            "start": total.first_start_us,
            "time": total.total_us,
            "runs": total.run_count,
            "bound": total.bound,
        }
        for total in compute_task_totals(trace, job.artifact.options.chip)
    ]


def build_type_time_rows(job: Job) -> list[Row]:
    task_totals = compute_task_totals(get_job_trace(job), job.artifact.options.chip)
    return [
        {"type": total.type_name, "runs": total.run_count, "time": total.total_us, "share": total.share}
        for total in compute_type_totals(task_totals)
    ]
