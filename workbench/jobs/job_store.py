"""The bounded store that finds a job again from a URL."""

import gc
import threading
from collections import OrderedDict
from collections.abc import Hashable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from engine.errors import OptionError, StagescopeError, format_list
from engine.io.mapped_files import get_file_version
from engine.options.flags import IGNORED, canonicalize_flags, get_file_flags
from workbench.jobs.job import AS_SOURCE, RECOMPILE, SOURCE_KEYS, Job
from workbench.site_map import VIEW_KEYS

if TYPE_CHECKING:
    from engine.compiler.compilation import Compilation

MAX_JOBS = 8  # exceeded only by jobs that a client is waiting for
_PROTECTED_JOB_COUNT = 2  # a comparison uses two jobs in one request
_EVICTION_RETRY_SECONDS = 1.0
_UNLABELED_KEYS = ("model", RECOMPILE, IGNORED)


class JobStore:
    """The jobs used last. A file that changes on disk gets a new job."""

    def __init__(self) -> None:
        self.recent: dict[tuple[tuple[str, str], ...], None] = {}
        self._jobs: OrderedDict[Hashable, tuple[tuple[Hashable, ...], Job]] = OrderedDict()
        self._lock = threading.Lock()
        self._eviction_timer: threading.Timer | None = None
        self.op_streams: dict[Hashable, Any] = {}  # of the Single op page

    def get_job(self, query: Mapping[str, str], *, force_reload: bool = False) -> Job:
        source = parse_job_source(query)
        if "model" not in source:
            raise OptionError("Give a model: upload an ONNX file, type its path, or pick an example.")
        files = [source["model"], *source.get("inputs", "").splitlines(), *get_file_flags(source).values()]
        key, version = tuple(source.items()), tuple(map(get_file_version, files))
        with self._lock:
            if force_reload or key not in self._jobs or self._jobs[key][0] != version:
                if key in self._jobs:
                    self._jobs[key][1].close()
                self._jobs[key] = (
                    version,
                    Job(source, None if force_reload else self._find_base_compilation(source["model"], version[0])),
                )
                self.recent[key] = None
            self._jobs.move_to_end(key)
            self._evict_jobs()
            return self._jobs[key][1]

    def _evict_jobs(self) -> None:
        """Close jobs in excess of MAX_JOBS: idle ones first, then by least recent use, and never an awaited one."""
        excess_count = len(self._jobs) - MAX_JOBS
        if excess_count <= 0:
            return
        keys = [key for key in list(self._jobs)[:-_PROTECTED_JOB_COUNT] if not self._jobs[key][1].is_awaited]
        keys.sort(key=lambda key: self._jobs[key][1].progress is not None)
        for key in keys[:excess_count]:
            self._jobs.pop(key)[1].close()
        if keys:
            gc.collect()  # the server seldom does so by itself, and a job is full of cycles
        if len(self._jobs) > MAX_JOBS and not self._eviction_timer:
            # The clients may disconnect, and then no request triggers the eviction.
            self._eviction_timer = threading.Timer(_EVICTION_RETRY_SECONDS, self._retry_eviction)
            self._eviction_timer.daemon = True
            self._eviction_timer.start()

    def _retry_eviction(self) -> None:
        with self._lock:
            self._eviction_timer = None
            self._evict_jobs()

    def _find_base_compilation(self, model: str, version: Hashable) -> Compilation | None:
        """Return the latest compilation of `model` at `version`, whose stages a new job can reuse."""
        jobs = (job for versions, job in reversed(self._jobs.values()) if versions[0] == version and job.is_compiled)
        return next((job.artifact.executable for job in jobs if job.source["model"] == model), None)

    def open(self, query: Mapping[str, str]) -> Job:
        """Import a model anew. One that cannot be read is not listed among the recent ones."""
        job = self.get_job(query, force_reload=True)
        try:
            job.wait_for_stage(0)
        except StagescopeError:
            self.recent.pop(tuple(job.source.items()), None)
            raise
        return job

    def format_label(self, source: Mapping[str, str]) -> str:
        """Return the model's file name, with its directory if the name is ambiguous, and its non-default settings."""
        path = Path(source["model"])
        recent_paths = {Path(dict(key)["model"]) for key in list(self.recent)}
        same_name_paths = {recent_path for recent_path in recent_paths if recent_path.name == path.name}
        settings = [_format_setting(key, value) for key, value in source.items() if key not in _UNLABELED_KEYS]
        name = "/".join(path.parts[-2:]) if len(same_name_paths) > 1 else path.name
        return " · ".join([name, *settings])


def _format_setting(key: str, value: str) -> str:
    if key == "inputs":
        return format_file_names(value)
    if key == AS_SOURCE:
        return "our compilation"
    if key.startswith(("soc", "precision", "part")):
        return value
    return f"{key}={value}"


def format_file_names(inputs: str) -> str:
    return format_list([Path(line).name for line in inputs.splitlines()], 3)


def parse_job_source(query: Mapping[str, str]) -> dict[str, str]:
    """Return the source keys of `query`, followed by its canonicalized, sorted flags."""
    flags = canonicalize_flags({key: value for key, value in query.items() if key not in (*VIEW_KEYS, *SOURCE_KEYS)})
    return {**{key: query[key] for key in SOURCE_KEYS if query.get(key)}, **dict(sorted(flags.items()))}
