"""The row type of the tables, and the helpers that their row builders share."""

from typing import Any

from engine.emulator.timing.trace import Trace
from engine.ir.graph import Node
from workbench.jobs.job import Job

type Row = dict[str, Any]  # JSON values by field name; "node" holds the id of the node that a click selects


def get_job_trace(job: Job) -> Trace:
    """Return the trace of `job`. Only a table with `needs_trace` may call this."""
    assert job.trace is not None
    return job.trace


def format_tensor_name(node: Node, output_index: int) -> str:
    return f"{node.name}:{output_index}" if output_index else node.name
