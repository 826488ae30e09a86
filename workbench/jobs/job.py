"""A compilation in the background, the work that follows it, and their results."""

import importlib
import itertools
import shutil
import threading
import time
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from engine.errors import OptionError, StagescopeError, raise_if_cancelled
from engine.io.cann.discovery import is_cann_path
from workbench.jobs.background_task import BackgroundTask, Progress, ProgressCallback, log_error
from workbench.jobs.results import DumpResult, FixResult, RunResult

if TYPE_CHECKING:
    from engine.analysis.accuracy.statistics import Statistics
    from engine.analysis.execution.serving import ServingResult
    from engine.analysis.performance.advice import Advice
    from engine.analysis.verdict import Run
    from engine.artifact import Artifact, TensorDump
    from engine.compiler.compilation import Compilation
    from engine.debugger import Debugger
    from engine.emulator.timing.trace import Trace
    from engine.io.cann.acl_json import DumpSettings
    from engine.io.tensors.files import DumpDirectory
    from engine.ir.graph import Port
    from engine.ir.tensor import Array

_FILE_KEYS = ("model", "inputs")  # the second has a line for each file
RECOMPILE = "recompile"  # the options replace those of a saved compilation, where otherwise they would add to them
AS_SOURCE = "as_source"  # graph dumps are compiled from their first stage, and not shown as they are
SOURCE_KEYS = (*_FILE_KEYS, "image_mean", "image_std", "part", RECOMPILE, AS_SOURCE)
_MAX_CACHE_ENTRIES = 48
POLL_TIMEOUT_SECONDS = 10.0  # a client that has not polled for this long has stopped waiting
_tokens = itertools.count(time.time_ns() // 1000)


def load_engine() -> None:
    """Every thread enters the engine by this one module. Two that began with different ones could deadlock."""
    importlib.import_module("engine.compiler.compilation")


class Job:
    """One model with one set of options.

    After each stage it goes on only if someone is waiting. So the first graph does not compete with the compiler,
    and a model that the user has left does not slow down the next.
    """

    def __init__(self, source: Mapping[str, str], base: Compilation | None = None) -> None:
        from cachetools import LRUCache  # deferred to keep it off the server's start-up path

        self.source = dict(source)
        self.flags = {name: value for name, value in source.items() if name not in SOURCE_KEYS}
        self.name = Path(source["model"]).name
        self.token = str(next(_tokens))
        self.revision = 0
        self.stage_count = 0
        self.is_compiled = False
        self.error = ""
        self.artifact: Artifact  # the latest snapshot; it exists once `stage_count` is positive
        self.feeds: dict[str, Array] | None = None
        self.dump_settings: DumpSettings | None = None  # of the last attempt
        self.exception_dump: DumpDirectory | None = None  # what a dump wrote up to a kernel failure, with its inputs
        self.workload: Mapping[str, str] = {}  # of the last attempt, as it was typed
        self.debugger: Debugger | None = None
        self.debugger_lock = threading.RLock()
        self.last_viewed_tensor: tuple[Hashable, Array] | None = None  # the last tensor that took a run to get
        self._changed = threading.Condition()
        self._resumed, self.cancel_event = threading.Event(), threading.Event()
        self._cache: LRUCache[Hashable, object] = LRUCache(_MAX_CACHE_ENTRIES)
        self._cache_lock = threading.RLock()
        self._run_result: RunResult | None = None  # the latest of the run, device and dump tasks
        self._waiter_count = 0
        self._poll_deadline = 0.0
        self._is_closed = False

        self.tasks: dict[str, BackgroundTask[Any]] = {}
        self.run_task: BackgroundTask[RunResult] = self._add_task("run", self._accept_run)
        self.device_task: BackgroundTask[RunResult] = self._add_task("device", self._accept_run)
        self.dump_task: BackgroundTask[DumpResult] = self._add_task("dump", self._accept_dump)
        self.fix_task: BackgroundTask[FixResult] = self._add_task("fix")
        self.advice_task: BackgroundTask[list[Advice] | None] = self._add_task("advice")
        self.serving_task: BackgroundTask[ServingResult] = self._add_task("serving")
        threading.Thread(target=self._compile, args=[base], daemon=True).start()

    @property
    def compilation(self) -> Compilation:
        """The artifact's executable. Raises OptionError if it has none."""
        return self.artifact.require_executable()

    @property
    def run(self) -> Run | None:
        return self._run_result.run if self._run_result else None

    @property
    def tensor_statistics(self) -> Mapping[Port, Statistics]:
        return self._run_result.statistics if self._run_result else {}

    @property
    def dump_directory(self) -> DumpDirectory | None:
        """The last successful dump, or else the exception dump."""
        return self.dump_task.result.directory if self.dump_task.result else self.exception_dump

    @property
    def advice(self) -> list[Advice] | None:
        return self.advice_task.result

    @property
    def serving(self) -> ServingResult | None:
        return self.serving_task.result

    @property
    def run_error(self) -> str:
        return self.run_task.error

    @property
    def run_count(self) -> int:
        """The number of results so far, of all tasks. It is a cache key for what is derived from them."""
        return sum(task.success_count for task in self.tasks.values())

    @property
    def progress(self) -> Progress | None:
        """The progress of the running task. At most one runs at a time."""
        return next(filter(None, (task.progress for task in self.tasks.values())), None)

    @property
    def is_awaited(self) -> bool:
        """Whether a request is blocked on this job, or a client polls it while it has unfinished work."""
        if self._waiter_count:
            return True
        if self.error:
            return False
        if not self.stage_count:
            return True  # the request that created it may not have started to wait yet
        return (not self.is_compiled or self.progress is not None) and time.monotonic() < self._poll_deadline

    @property
    def trace(self) -> Trace | None:
        """The trace of the last run, or else the artifact's trace."""
        return self.run.trace if self.run else self.artifact.trace

    @property
    def is_cancelled(self) -> bool:
        """Whether the job was cancelled before its compilation finished."""
        return bool(self.error) and self.cancel_event.is_set()

    @property
    def tensor_dump(self) -> DumpDirectory | TensorDump | None:
        return self.artifact.tensor_dump or self.dump_directory

    def wait_for_stage(self, index: int) -> Artifact:
        self._wait(lambda: self.stage_count > index or self.is_compiled)
        if self.stage_count <= index:
            from engine.compiler.pipeline import build_missing_stage_error

            raise build_missing_stage_error(index)
        return self.artifact

    def wait_for_stage_index(self, name: str) -> int:
        """A stage's index. That of a dump is known only once those before it are read."""
        self.wait_for_stage(0)
        self._wait(lambda: self.is_compiled or not name or self.artifact.is_stage_known(name))
        return self.artifact.get_stage_index(name) if name else 0

    def wait_until_compiled(self) -> Artifact:
        self._wait(lambda: self.is_compiled)
        return self.artifact

    def wait_for_revision(self, revision: int, seconds: float) -> None:
        with self._changed:
            self._resumed.set()
            self._changed.wait_for(lambda: self.revision != revision, seconds)

    def record_poll(self) -> None:
        self._poll_deadline = time.monotonic() + POLL_TIMEOUT_SECONDS

    @contextmanager
    def track_waiter(self) -> Iterator[None]:
        """Keep `is_awaited` true for the duration of the block."""
        with self._changed:
            self._waiter_count += 1
        try:
            yield
        finally:
            with self._changed:
                self._waiter_count -= 1

    def get_or_compute[T](self, key: Hashable, compute: Callable[[], T]) -> T:
        """Return the cached value of `key`, or cache `compute()`, which must not wait for this job's stages."""
        with self._cache_lock:
            if key not in self._cache:
                self._cache[key] = compute()
            return cast(T, self._cache[key])

    def start[T](self, task: BackgroundTask[T], work: Callable[[Job, ProgressCallback], T]) -> None:
        """Call `work(job, report)` in the background, as an attempt of `task`."""
        with self._changed:
            if self.error or self.progress:
                raise OptionError(self.error or f"{self.name} is still running. Wait for it, or cancel it.")
            if not self._is_closed:
                self.cancel_event.clear()
            task.start(partial(work, self))

    def start_dump(self, settings: DumpSettings, work: Callable[[Job, ProgressCallback], DumpResult]) -> None:
        with self._changed:
            self.start(self.dump_task, work)
            self.dump_settings = settings

    def start_serving(
        self, workload: Mapping[str, str], work: Callable[[Job, ProgressCallback], ServingResult]
    ) -> None:
        with self._changed:
            self.start(self.serving_task, work)
            self.workload = workload

    def replace_exception_dump(self, directory: DumpDirectory | None) -> None:
        with self._changed:
            _delete_dump(self.exception_dump)
            self.exception_dump = directory
            if self._is_closed:
                _delete_dump(directory)

    def cancel(self) -> None:
        self.cancel_event.set()
        self._resumed.set()

    def close(self) -> None:
        """Cancel the job, delete its dumps and close its debugger."""
        with self._changed:
            self._is_closed = True
            self.cancel()
            self.replace_exception_dump(None)
            _delete_dump(self.dump_directory)
        if self.debugger:
            self.debugger.close()

    def _add_task[T](self, name: str, on_result: Callable[[T], None] | None = None) -> BackgroundTask[T]:
        self.tasks[name] = task = BackgroundTask(self._changed, self._notify, self.cancel_event, on_result)
        return task

    def _accept_run(self, result: RunResult) -> None:
        if not (self._run_result and result.is_equivalent_to(self._run_result)):
            self.fix_task.clear()
            self.advice_task.clear()
            self.last_viewed_tensor = None
        self.run_task.clear()
        self.device_task.clear()
        self._run_result = result

    def _accept_dump(self, result: DumpResult) -> None:
        self.replace_exception_dump(None)
        _delete_dump(self.dump_directory)
        if self._is_closed:
            _delete_dump(result.directory)
        self._accept_run(result.run_result)

    def _wait(self, is_ready: Callable[[], bool]) -> None:
        with self._changed, self.track_waiter():
            while not is_ready() and not self.error:
                self._resumed.set()
                self._changed.wait()
        if not is_ready():
            raise StagescopeError(self.error)

    def _notify(self) -> None:
        with self._changed:
            self.revision += 1
            self._changed.notify_all()

    def _open_source(self, base: Compilation | None) -> Iterator[Artifact]:
        """Open the model or CANN's files, read the input files into `feeds`, and return the artifacts to come."""
        from engine.compiler.compilation import Compilation  # first: see load_engine

        # isort: split
        from engine.artifact import iter_artifacts
        from engine.io.tensors.input_files import ImageScale

        model = self.source["model"]
        if is_cann_path(model):
            from engine.cann import open_files

            files = open_files(model, self.source.get("part", ""), self.flags)
            if AS_SOURCE not in self.source:
                return files.iter_artifacts()
            compilation = files.create_compilation()
        else:
            compilation = Compilation.open(model, self.flags, base, replaces_options=RECOMPILE in self.source)
        if "inputs" in self.source:
            image_scale = ImageScale.parse(self.source.get("image_mean"), self.source.get("image_std"))
            compilation, self.feeds = compilation.with_input_files(self.source["inputs"].splitlines(), image_scale)
        return iter_artifacts(compilation)

    def _compile(self, base: Compilation | None) -> None:
        try:
            artifacts = self._open_source(base)
            del base
            for artifact in artifacts:
                with self._changed:
                    self.artifact = artifact
                    if len(artifact.history) == self.stage_count:
                        continue
                    self._resumed.clear()
                    self.stage_count = len(artifact.history)
                    self._notify()
                if not self.cancel_event.is_set():
                    self._resumed.wait()
                raise_if_cancelled(self.cancel_event, "compilation")
            self.is_compiled = True
        except Exception as error:
            self.error = log_error(error)
        self._notify()


def _delete_dump(directory: DumpDirectory | None) -> None:
    if directory:
        shutil.rmtree(directory.path, ignore_errors=True)
