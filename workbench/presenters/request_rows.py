"""Build the rows of the Executor page's tables."""

import itertools
from collections import defaultdict
from collections.abc import Sequence

from engine.emulator.static.model import StaticModel
from engine.errors import format_list
from workbench.jobs.job import Job
from workbench.presenters.rows import Row


def build_request_rows(job: Job) -> list[Row]:
    """Return a row for each request. If several models were served, its number has the model's label as a prefix."""
    served_models = job.serving.served if job.serving else []
    rows = []
    for served_model in served_models:
        prefix = f"{served_model.label}: " if len(served_models) > 1 else ""
        for number, record in enumerate(served_model.iter_request_records(), start=1):
            rows.append({"number": f"{prefix}{number}", **record})
    return rows


def build_argument_rows(job: Job) -> list[Row]:
    """Return a row for each kernel argument of the first model, with its address in the last run."""
    if not job.serving:
        return []
    served_model = job.serving.served[0]
    model = served_model.model
    if not isinstance(model, StaticModel):
        return []
    request_numbers = defaultdict[int, list[int]](list)  # by argument index: the requests that patched it
    for number, request in enumerate(served_model.requests, start=1):
        if request.refresh:
            for index in request.refresh.patched:
                request_numbers[index].append(number)
    return [
        {
            "node": str(task.node.id),
            "name": task.node.name,
            "role": role,
            "runs": _format_ranges(request_numbers[index]),
            "allocation": f"{allocation.kind} {allocation.name}",
            "address": f"{model.arguments.addresses[index]:#x}",
        }
        for index, (task, role, allocation, _) in enumerate(model.arguments.arguments)
    ]


def _format_ranges(numbers: Sequence[int]) -> str:
    """Format ascending `numbers` with consecutive ones merged, as in "1 to 3 and 5"."""
    range_texts = []
    # Consecutive numbers have the same difference from their index.
    for _, pairs in itertools.groupby(enumerate(numbers), key=lambda pair: pair[1] - pair[0]):
        first, *rest = (number for _, number in pairs)
        range_texts.append(f"{first} to {rest[-1]}" if rest else str(first))
    return format_list(range_texts, 4) or "none"
