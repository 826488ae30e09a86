"""Loading an `Artifact` from a model or from CANN's files, with a progress line."""

from engine.artifact import Artifact, build_artifact
from engine.cann import CannFiles
from engine.compiler.compilation import Compilation
from workbench.cli.loading import compile_with_progress
from workbench.cli.output import show_progress

type ArtifactSource = Compilation | CannFiles


def load_artifact(source: ArtifactSource, last_stage_index: int | None = None) -> Artifact:
    """Compile a model up to `last_stage_index`, or read CANN's files completely."""
    if isinstance(source, Compilation):
        return build_artifact(compile_with_progress(source, last_stage_index))
    with show_progress() as report_progress:
        report_progress("Reading", 0)
        for artifact in source.iter_artifacts():
            steps = artifact.stage_table.steps
            finished_count = len(artifact.history)
            report_progress(steps[min(finished_count, len(steps) - 1)].title, finished_count / len(steps))
    return artifact
