"""A `ViewState` resolved against its jobs: the two graphs, the visible subgraph and the selected node."""

from collections.abc import Hashable, Mapping
from functools import cached_property
from urllib.parse import parse_qsl

from engine.analysis.diff.comparison import Comparison, compare_stages
from engine.artifact import Artifact
from engine.compiler.pipeline import FINAL_STAGE_INDEX, STAGE_NAMES
from engine.ir.graph import Node, NodeId
from engine.ir.history import History
from workbench.jobs.job import Job
from workbench.jobs.job_store import JobStore, parse_job_source
from workbench.jobs.view_state import DiffMode, ViewState, parse_optional_int
from workbench.presenters.graph.folding import LayerTree
from workbench.presenters.graph.sides import GraphSide

RESULT_MODE = DiffMode.RESULT.value  # the value of the URL key `mode` that hides the differences


class GraphViewContext:
    """The data behind one graph view. The constructor blocks until the requested stages are compiled.

    There are three comparisons. `full_comparison` covers the two stages. `comparison` is the same, or only the current
    event during a replay. `visible_comparison` is `comparison` restricted to the subgraph that the view has entered.
    """

    def __init__(self, job_store: JobStore, query: Mapping[str, str]) -> None:
        self._job_store = job_store
        self.query = query
        self.state = state = ViewState.parse(query)
        self.job = job = job_store.get_job(query)
        self.stage_index = job.wait_for_stage_index(state.stage_name)
        job.wait_for_stage(self.stage_index)
        self.other_job = job_store.get_job(dict(parse_qsl(state.other_job_query))) if state.other_job_query else None
        self.base_stage_index = self._resolve_base_index()

        before_index = self._resolve_other_stage_index(self.other_job) if self.other_job else self.base_stage_index
        before = (self.other_job or job).wait_for_stage(before_index)
        after = before if self.other_job in (None, job) else self.artifact  # `compare_stages` tests them for identity
        stages_key: Hashable = (self.other_job and self.other_job.token, before_index, self.stage_index)
        self.full_comparison = job.get_or_compute(
            stages_key, lambda: compare_stages(before, before_index, after, self.stage_index)
        )

        self.change_index = state.change_index
        if self.change_index is not None and not 0 <= self.change_index < len(self.full_comparison.events):
            self.change_index = None
        can_replay = not self.other_job and after.stage_table.has_recorded_events
        replay_index = self.change_index if state.is_replay_requested and can_replay else None
        self.is_replay = replay_index is not None
        self.cache_key = (stages_key, replay_index)
        self.comparison = self.full_comparison
        if replay_index is not None:
            self.comparison = job.get_or_compute(
                ("replay", self.cache_key), lambda: self.full_comparison.select_event(replay_index)
            )

    @property
    def artifact(self) -> Artifact:
        """The job's latest snapshot, which includes the selected stage."""
        return self.job.artifact

    @property
    def history(self) -> History:
        return self.artifact.history

    @cached_property
    def after_side(self) -> GraphSide:
        return GraphSide(self._job_store, self.query, self.job, self.visible_comparison.after.graph)

    @cached_property
    def before_side(self) -> GraphSide:
        job = self.other_job or self.job
        return GraphSide(
            self._job_store, self.query, job, self.visible_comparison.before.graph, self.full_comparison.before_ids
        )

    @property
    def measured_times_us(self) -> dict[NodeId, float] | None:
        """The kernel times of the profile `state.profile`, or None without one."""
        return self.after_side.measured_times_us

    @property
    def titles(self) -> tuple[str, str]:
        """The titles of the before side and the after side."""
        if self.other_job:
            return self._job_store.format_label(self.other_job.source), self._job_store.format_label(self.job.source)
        if self.is_replay:
            return "Before this change", "After this change"
        steps = self.artifact.stage_table.steps
        return steps[self.base_stage_index].title, steps[self.stage_index].title

    @cached_property
    def subgraph_path(self) -> list[tuple[Node, str]]:
        """The `(owner, subgraph name)` pairs that the view has entered, outermost first."""
        subgraph = self.state.subgraph
        if subgraph is None:
            return []
        owner = self.comparison.get_node(subgraph.owner_id)
        if owner is None or subgraph.name not in owner.subgraphs:
            return []
        return [*self.get_owner_path(owner.id), (owner, subgraph.name)]

    @cached_property
    def visible_comparison(self) -> Comparison:
        if not self.subgraph_path:
            return self.comparison
        owner, subgraph_name = self.subgraph_path[-1]
        return self.comparison.select_subgraph(owner.id, subgraph_name)

    @cached_property
    def layers(self) -> LayerTree:
        """The layer tree. All compute graphs use that of the imported graph, so that it is stable across stages."""
        if self.subgraph_path:
            return LayerTree(self.visible_comparison.after.graph)
        if self.stage_index > self.artifact.stage_table.final_index:
            return self.job.get_or_compute(
                ("layers", self.stage_index), lambda: LayerTree(self.history[self.stage_index].graph)
            )
        return self.job.get_or_compute("layers", lambda: LayerTree(self.history[0].graph))

    @cached_property
    def selected_node(self) -> Node | None:
        return self.resolve_node(self.state.selected_node_id)

    def get_int_parameter(self, name: str) -> int | None:
        """Return the query parameter `name` as an integer, or None if it is absent or malformed."""
        return parse_optional_int(self.query.get(name, ""))

    def get_owner_path(self, node_id: NodeId) -> list[tuple[Node, str]]:
        """Return the `(owner, subgraph name)` pairs that enclose `node_id`, outermost first."""
        stage = self.comparison.after if node_id in self.comparison.after.all_nodes else self.comparison.before
        path = []
        while node_id in stage.parents:
            node_id, subgraph_name = stage.parents[node_id]
            path.append((stage.all_nodes[node_id], subgraph_name))
        return path[::-1]

    def resolve_node(self, node_id: NodeId | None) -> Node | None:
        """Return node `node_id` if the view has it, or else its counterpart in the selected or the base stage."""
        if node_id is None:
            return None
        if self.state.mode is DiffMode.RESULT:
            node = self.comparison.after.all_nodes.get(node_id)
        else:
            node = self.comparison.get_node(node_id)
        for stage_index in (self.stage_index, self.base_stage_index):
            if node is None and (counterpart_id := self.history.find_counterpart(node_id, stage_index)) is not None:
                node = self.comparison.get_node(counterpart_id)
        return node

    def get_visible_node_id(self, node_id: NodeId) -> NodeId:
        """Return `node_id`, or the id of its owner if it is in a subgraph that the view has not entered."""
        for owner, _ in self.get_owner_path(node_id):
            if owner.id in self.visible_comparison.after.graph.nodes:
                return owner.id
        return node_id

    def find_kernel(self, node: Node) -> Node | None:
        """Return the node of the final graph that computes `node`."""
        return self.after_side.find_kernel(node)

    def find_dumped_node(self, node: Node) -> Node | None:
        """Return the final node whose outputs are dumped for `node`: its kernel, or its member in a fused kernel."""
        kernel = self.find_kernel(node)
        if kernel is None:
            return None
        counterpart_id = self.history.find_counterpart(node.id, self.artifact.stage_table.final_index)
        return next((member for member in kernel.members if member.id == counterpart_id), kernel)

    def _resolve_base_index(self) -> int:
        """Return the index of the requested base stage if it precedes `stage`, or else that of the previous stage."""
        name = self.state.base_stage_name
        base_index = self.job.wait_for_stage_index(name) if name else self.stage_index
        if self.other_job:
            return self.stage_index
        return base_index if base_index < self.stage_index else max(self.stage_index - 1, 0)

    def _resolve_other_stage_index(self, other_job: Job) -> int:
        """Return the index in `other_job` of the stage with the selected stage's name.

        If either job was read from CANN's files, there may be no such stage. The final stage is used then.
        """
        if other_job.wait_for_stage(0).stage_table.indices is None and self.artifact.stage_table.indices is None:
            return self.stage_index
        stage_table = other_job.wait_until_compiled().stage_table
        return (stage_table.indices or {}).get(self.history[self.stage_index].name, stage_table.final_index)


def build_final_view_context(job_store: JobStore, query: Mapping[str, str]) -> GraphViewContext:
    """Return the context of the final compute graph, which all pages except Stages use."""
    preserved = {key: query.get(key, "") for key in ("node", "try", "against")}
    final_query = {**parse_job_source(query), **preserved, "stage": STAGE_NAMES[FINAL_STAGE_INDEX], "mode": RESULT_MODE}
    return GraphViewContext(job_store, final_query)
