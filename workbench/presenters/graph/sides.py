"""One side of a comparison, with the job that supplies its times, streams and errors."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from engine.ir.graph import Graph, Node, NodeId
from workbench.jobs.job import Job
from workbench.jobs.job_store import JobStore
from workbench.presenters.measured_times import compute_measured_times_us, find_profile_job


@dataclass(eq=False)
class GraphSide:
    job_store: JobStore
    query: Mapping[str, str]
    job: Job
    graph: Graph
    original_ids: Mapping[NodeId, NodeId] | None = None  # the ids in `job`, if the comparison renumbered the nodes

    @cached_property
    def measured_times_us(self) -> dict[NodeId, float] | None:
        """The kernel times of the profile in the URL key `against`, or None without one."""
        if not (profile := find_profile_job(self.job_store, self.query)):
            return None
        self.job.wait_until_compiled()
        return self.job.get_or_compute(
            ("measured", profile.token), lambda: compute_measured_times_us(self.job, profile)
        )

    def find_kernel(self, node: Node) -> Node | None:
        """Return the node of the job's final graph that computes `node`."""
        node_id = node.id if self.original_ids is None else self.original_ids.get(node.id)
        if node_id is None or not self.job.is_compiled:
            return None
        artifact = self.job.artifact
        if (successor_id := artifact.history.find_counterpart(node_id, artifact.stage_table.final_index)) is None:
            return None
        return artifact.final_stage.all_nodes[artifact.final_stage.get_kernel_id(successor_id)]
