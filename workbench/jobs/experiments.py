"""The what-if experiment that a URL describes: its `try` has the changes, as a query of their own."""

from collections.abc import Iterable, Mapping
from urllib.parse import parse_qsl, urlencode

from engine.emulator.timing.trace import Trace
from engine.ir.graph import Graph
from engine.options.flags import apply_flag_changes, merge_flag_changes
from workbench.jobs.job import RECOMPILE, SOURCE_KEYS, Job
from workbench.jobs.job_store import parse_job_source

Change = tuple[str, str]


def parse_changes(query: Mapping[str, str]) -> list[Change]:
    return parse_qsl(query.get("try", ""), keep_blank_values=True)


def build_experiment_query(changes: Iterable[Change]) -> dict[str, str]:
    """The part of a URL that shows these changes."""
    return {"page": "whatif", "try": urlencode(list(dict.fromkeys(changes)))}


def build_variant_source(job: Job, changes: Iterable[Change]) -> dict[str, str]:
    source_fields = {key: value for key, value in job.source.items() if key in SOURCE_KEYS}
    marker = {RECOMPILE: "1"} if isinstance(job.compilation.source, Graph) else {}
    return parse_job_source(
        {**source_fields, **marker, **apply_flag_changes(job.compilation.options.flags, merge_flag_changes(changes))}
    )


def get_planner_traces(job: Job) -> dict[str, Trace]:
    plan_info = job.artifact.plan_info
    return job.get_or_compute("planners", plan_info.compute_planner_traces) if plan_info else {}
