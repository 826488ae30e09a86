"""The pages, and the keys of a URL. The server, Dash and the shell's scripts all read them from here."""

from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from engine.artifact import Artifact, Content


class Page(NamedTuple):
    title: str
    view: str  # the module of workbench.pages whose `render_page` renders it; the shell draws the graph itself
    requires: Content | None  # the part that the open artifact must have; without it, the page needs no model
    key: str = ""  # the keyboard shortcut
    reads: tuple[str, ...] = ()  # the URL's keys whose change renders it again
    follows_run: bool = False  # it also shows that a run is under way, or has failed


PAGES = {
    "home": Page("Home", "home", None, "1"),
    "stages": Page("Stages", "", "history", "2"),
    "passes": Page("Passes", "passes", "fusion_statistics", "3"),
    "streams": Page("Streams", "streams", "plan", "4", ("lanes",)),
    "memory": Page("Memory", "memory", "plan", "5", ("both",)),
    "run": Page("Run", "run", "executable", "6", follows_run=True),
    "timeline": Page("Timeline", "timeline.page", "trace", "7", ("roofline", "against"), follows_run=True),
    "whatif": Page("What if", "what_if", "executable", "8", ("try",)),
    "accuracy": Page("Accuracy", "accuracy", "executable", "9", ("device",), follows_run=True),
    "dumps": Page("Dumps", "dumps", "tensor_dump", follows_run=True),
    "debug": Page("Debug", "debug", "executable"),
    "executor": Page("Executor", "executor", "executable", follows_run=True),
    "layout": Page("Layout", "layout", "executable", "0"),
    "summary": Page("Summary", "summary.page", "history"),
    "op": Page("Single op", "single_op", None, reads=("op",)),
}

# These keys hold view state. All other keys identify the job: its files and its compile options.
VIEW_KEYS = (
    "page", "stage", "base", "vs", "mode", "change", "replay", "colour", "fold", "flat", "inside", "around", "hops",
    "node", "cam", "span", "q", "output", "seen", "shapes", "rule", "at", "dims", "format", "element", "byte",
    "tolerance", "tensor", "stored", "slice", "address", *(key for page in PAGES.values() for key in page.reads),
)  # fmt: skip


def get_available_pages(artifact: Artifact) -> list[str]:
    """Return the names of the pages available for `artifact`. The first is the default page."""
    available_names = [name for name, page in PAGES.items() if page.requires in artifact.contents]
    return [*available_names, *(name for name, page in PAGES.items() if not page.requires)]
