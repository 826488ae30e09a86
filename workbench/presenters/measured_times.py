"""Overlay another run, usually a profile, on the open graph. The URL parameter `against` names that run."""

from collections.abc import Mapping
from urllib.parse import parse_qsl

from engine.analysis.performance.kernel_matching import compute_matched_times_us, match_kernels
from engine.io.cann.discovery import is_cann_path
from engine.ir.graph import NodeId
from workbench.jobs.job import Job
from workbench.jobs.job_store import JobStore


def find_profile_job(workspace: JobStore, query: Mapping[str, str]) -> Job | None:
    """Return the job that `against` names, if it is a profile."""
    source = dict(parse_qsl(query.get("against", "")))
    if not is_cann_path(source.get("model", "")):
        return None
    job = workspace.get_job(source)
    job.wait_until_compiled()
    timing = job.artifact.timing
    return job if timing and timing.origin == "profile" else None


def map_kernel_ids(job: Job, other: Job) -> dict[str, str]:
    """Map the kernel ids of `other` to those of `job`, as the strings that charts use."""
    return {str(other_id): str(kernel_id) for other_id, kernel_id in _match_job_kernels(job, other).items()}


def compute_measured_times_us(job: Job, other: Job) -> dict[NodeId, float]:
    """Return the microseconds that `other` measured for one execution of each kernel of `job`."""
    return compute_matched_times_us(other.trace, _match_job_kernels(job, other)) if other.trace else {}


def _match_job_kernels(job: Job, other: Job) -> dict[NodeId, NodeId]:
    return job.get_or_compute(
        ("counterparts", other.token), lambda: match_kernels(job.artifact, job.trace, other.artifact, other.trace)
    )
