"""The settings of a stream of requests, which the command line and the Executor page share."""

import math
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from engine.errors import OptionError, format_list

_MAX_REQUESTS = 100_000


class WorkloadSetting(NamedTuple):
    label: str
    help: str
    choices: tuple[str, ...] = ()  # the first is the default
    example: str = ""


WORKLOAD_SETTINGS = {
    "requests": WorkloadSetting("Requests", "the number of requests for each model (default: 8)", example="8"),
    "execution": WorkloadSetting(
        "Execution",
        "how requests are submitted; auto is async, or sync for a dynamic model",
        ("auto", "sync", "async", "queue"),
    ),
    "rate": WorkloadSetting(
        "Requests a second", "the arrival rate (default: whenever the model is idle)", example="back to back"
    ),
    "buffers": WorkloadSetting(
        "Inputs and outputs",
        "host arrays, the same device buffers on each run, or new device buffers",
        ("host", "same", "fresh"),
    ),
    "feature_memory": WorkloadSetting(
        "Feature memory",
        "allocated by the model, by the caller, or by the caller and moved after each run",
        ("own", "given", "moved"),
    ),
    "priorities": WorkloadSetting("Priorities", "of each model, from 0, the highest, to 7", example="0,7"),
    "timeout_us": WorkloadSetting("Timeout, µs", "of the whole stream, in modelled time", example="none"),
    "abort_us": WorkloadSetting(
        "Abort a run at, µs", "abort one run first, at this time, so that the model must recover", example="never"
    ),
}


class Workload(NamedTuple):
    requests: int = 8
    execution: str = "auto"
    rate: float = math.inf
    buffers: str = "host"
    feature_memory: str = "own"
    priorities: tuple[int, ...] = ()
    timeout_us: float = math.inf
    abort_us: float = math.inf

    @staticmethod
    def parse(texts: Mapping[str, str | None]) -> Workload:
        """Parse `texts`, whose keys are those of `SETTINGS`. A missing or empty text selects the default."""

        def read_setting(name: str, default: object) -> Any:
            text = (texts.get(name) or "").strip().lower()
            return _parse_setting(name, text) if text else default

        defaults = Workload()
        return Workload(
            requests=read_setting("requests", defaults.requests),
            execution=read_setting("execution", defaults.execution),
            rate=read_setting("rate", defaults.rate),
            buffers=read_setting("buffers", defaults.buffers),
            feature_memory=read_setting("feature_memory", defaults.feature_memory),
            priorities=read_setting("priorities", defaults.priorities),
            timeout_us=read_setting("timeout_us", defaults.timeout_us),
            abort_us=read_setting("abort_us", defaults.abort_us),
        )


def _parse_setting(name: str, text: str) -> object:
    if choices := WORKLOAD_SETTINGS[name].choices:
        expected = format_list(choices, 4, "or")
        if text in choices:
            return text
    elif name == "priorities":
        expected = "a number for each model, as in 0,7"
        with suppress(ValueError):
            return tuple(map(int, text.replace(",", " ").replace(";", " ").split()))
    elif name == "requests":
        expected = f"a count from 1 to {_MAX_REQUESTS:,}"
        with suppress(ValueError):
            if 0 < int(text) <= _MAX_REQUESTS:
                return int(text)
    else:
        expected = "a number above 0"
        with suppress(ValueError):
            if float(text) > 0:
                return float(text)
    raise OptionError(f"{name} cannot be {text}. Give {expected}.")
