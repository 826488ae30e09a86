"""The URL keys that select and draw a graph, parsed into an immutable `ViewState`."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple, Self

_DEFAULT_HOP_COUNT = 2
_MAX_HOP_COUNT = 50


class DiffMode(StrEnum):
    """How the two graphs of a comparison are drawn. The values are those of the URL key `mode`."""

    OVERLAY = "overlay"
    SIDE_BY_SIDE = "side"
    RESULT = "result"


class SubgraphReference(NamedTuple):
    """The subgraph `name` of node `owner_id`. Its URL form is `owner_id:name`."""

    owner_id: int
    name: str


@dataclass(frozen=True, slots=True, kw_only=True)
class ViewState:
    """The graph view that a URL requests. The comment on each field starts with its URL key.

    Parsing does not need a job, so stage names, node ids and indices are not checked against a model.
    """

    stage_name: str  # `stage`; empty for the first stage
    base_stage_name: str  # `base`; empty for the previous stage
    other_job_query: str  # `vs`; the query string of the job to compare with
    profile: str  # `against`; the profile that supplies measured times
    mode: DiffMode  # `mode`
    color_scheme: str  # `colour`; empty for the stage's default
    toggled_layer_keys: frozenset[str]  # `fold`; layers whose open state is the opposite of their default
    is_flat: bool  # `flat`, also implied by `around`; no layers are drawn
    subgraph: SubgraphReference | None  # `inside`
    center_node_id: int | None  # `around`; only the neighborhood of this node is drawn
    hop_count: int  # `hops`; the radius of that neighborhood
    selection_key: str  # `node`; a node id or a layer key
    change_index: int | None  # `change`; an index into the comparison's events
    is_replay_requested: bool  # `replay`; draw only the event at `change_index`

    @classmethod
    def parse(cls, query: Mapping[str, str]) -> Self:
        """Parse `query`. Users can edit URLs, so a malformed value is treated as absent."""
        hop_count = parse_optional_int(query.get("hops", "")) or _DEFAULT_HOP_COUNT
        return cls(
            stage_name=query.get("stage", ""),
            base_stage_name=query.get("base", ""),
            other_job_query=query.get("vs", ""),
            profile=query.get("against", ""),
            mode=_parse_mode(query.get("mode", "")),
            color_scheme=query.get("colour", ""),
            toggled_layer_keys=frozenset(filter(None, query.get("fold", "").split("."))),
            is_flat=bool(query.get("flat") or query.get("around")),
            subgraph=_parse_subgraph(query.get("inside", "")),
            center_node_id=parse_optional_int(query.get("around", "")),
            hop_count=min(max(hop_count, 1), _MAX_HOP_COUNT),
            selection_key=query.get("node", ""),
            change_index=parse_optional_int(query.get("change", "")),
            is_replay_requested=bool(query.get("replay")),
        )

    @property
    def selected_node_id(self) -> int | None:
        return parse_optional_int(self.selection_key)

    @property
    def scene_key(self) -> Hashable:
        """The fields that determine a scene, given its comparison and color scheme. The selection is not one."""
        return (
            self.mode,
            self.toggled_layer_keys,
            self.is_flat,
            self.subgraph,
            self.center_node_id,
            self.hop_count,
            self.profile,
        )


def parse_optional_int(text: str) -> int | None:
    """Return `text` as an integer, or None if it is not one."""
    try:
        return int(text)
    except ValueError:
        return None


def _parse_mode(text: str) -> DiffMode:
    return DiffMode(text) if text in DiffMode else DiffMode.OVERLAY


def _parse_subgraph(text: str) -> SubgraphReference | None:
    owner_text, _, name = text.partition(":")
    owner_id = parse_optional_int(owner_text)
    return None if owner_id is None else SubgraphReference(owner_id, name)
