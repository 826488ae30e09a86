"""Chips, and the schema of chip files. To add a chip, add a TOML file to `chips/`."""

import math
import tomllib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from engine.errors import OptionError, format_list, format_unknown_name

_CHIP_DIRECTORY = Path(__file__).parent / "chips"
CHIP_NAMES = tuple(sorted(path.stem for path in _CHIP_DIRECTORY.glob("*.toml")))
_STORE_NAMES = sorted(path.stem for path in (Path(__file__).parent / "stores").glob("Ascend*.toml"))

AI_CORE = "AIcoreEngine"
AI_CPU = "DNN_VM_AICPU"
VECTOR = "VectorEngine"  # only for streams
GE_LOCAL = "DNN_VM_GE_LOCAL"  # nodes that need no kernel
HOST = "DNN_VM_HOST_CPU"
RUNTIME = "DNN_VM_RTS"  # nodes that run their bodies
HCCL = "DNN_HCCL"
DSA = "DSAEngine"
DVPP = "DNN_VM_DVPP"  # only in files that CANN wrote
FFTS = "ffts_plus"  # only in files that CANN wrote
ENGINE_LABELS = {
    AI_CORE: "AI Core", AI_CPU: "AI CPU", GE_LOCAL: "no kernel", HOST: "host", RUNTIME: "control", HCCL: "HCCL",
    DSA: "DSA", DVPP: "DVPP", FFTS: "FFTS+",
}  # fmt: skip
DEFAULT_CHIP = "Ascend310P3"
FEATURES = (
    "shape_ranges",  # ATC builds dynamic models for it
    "fixpipe",  # a unit on the cube's output converts, quantises and rectifies
    "fixpipe_extras",  # it also clips, adds and subtracts, and has a second activation
    "sparsity",  # the cube skips two zeros in four
    "cmo",  # the task list maintains the cache
    "clips_infinities",  # its kernels cannot take a float32 infinity
    "split_cores",  # cube and vector cores are separate
    "dsa",  # it has an engine for random numbers
    "aclnn",  # it has the single-op library
)


@dataclass(frozen=True)
class Chip:
    name: str
    store: str  # the name of its op store in `stores/`
    features: tuple[str, ...]
    saturates: bool  # float16 overflow gives 65504 and NaN gives 0, instead of IEEE's results
    cube_cores: int
    vector_cores: int
    extra_vector_cores: int  # outside the AI Cores; a kernel uses them through a second stream
    megahertz: int
    l0ab_bytes: int  # for each of the cube's two operands
    l0c_bytes: int  # for the cube's accumulators
    l1_bytes: int
    ub_bytes: int
    l2_bytes: int
    memory_bytes: int
    memory_rate: float  # bytes per cycle per core
    l2_rate: float  # bytes per cycle per core
    stream_depth: int  # the maximum number of tasks in a stream; 0 for no limit
    measured_on: str  # the chip whose fitted kernel times are scaled to this chip's rates
    launch_us: float
    cpu_launch_us: float
    cpu_ops_per_us: float
    event_us: float
    transfer_us: float  # the latency of a copy between host and device
    transfer_bytes_per_us: float
    custom_store_text: str = ""  # the text of a user's chip file, whose [[ops]] entries override those of the op store
    custom_calibration_text: str = ""  # the text of a user's calibration file, which replaces the bundled one

    @property
    def cost_basis(self) -> str:
        if self.custom_calibration_text:
            return "fitted to your profile"
        if self == load_chip(self.measured_on):
            return "fitted to measured kernels"
        return f"extrapolated from kernels measured on {self.measured_on}"


class _ValueType(NamedTuple):
    description: str
    accepts: Callable[[Any], bool]


def _build_integer_type(minimum: int) -> _ValueType:
    return _ValueType(f"an integer from {minimum} up", lambda value: type(value) is int and value >= minimum)


_POSITIVE_NUMBER = _ValueType("a number above 0", lambda value: type(value) in (int, float) and 0 < value < math.inf)
# The settings that a user's chip file may override. These keys are a file format: they do not follow field names.
_CHIP_FILE_SCHEMA = {
    "store": _ValueType(f"one of {format_list(_STORE_NAMES)}", lambda value: value in _STORE_NAMES),
    "features": _ValueType(
        f"a list of {format_list(FEATURES, 9)}",
        lambda value: type(value) is list and all(feature in FEATURES for feature in value),
    ),
    "saturates": _ValueType("true or false", lambda value: type(value) is bool),
    "cube_cores": _build_integer_type(1),
    "vector_cores": _build_integer_type(1),
    "extra_vector_cores": _build_integer_type(0),
    "megahertz": _build_integer_type(1),
    "l0ab_bytes": _build_integer_type(4096),
    "l0c_bytes": _build_integer_type(4096),
    "l1_bytes": _build_integer_type(4096),
    "ub_bytes": _build_integer_type(4096),
    "l2_bytes": _build_integer_type(1),
    "memory_bytes": _build_integer_type(1),
    "memory_rate": _POSITIVE_NUMBER,
    "l2_rate": _POSITIVE_NUMBER,
    "stream_depth": _build_integer_type(0),
    "launch_us": _POSITIVE_NUMBER,
    "cpu_launch_us": _POSITIVE_NUMBER,
    "cpu_ops_per_us": _POSITIVE_NUMBER,
    "event_us": _POSITIVE_NUMBER,
    "transfer_us": _POSITIVE_NUMBER,
    "transfer_bytes_per_us": _POSITIVE_NUMBER,
}


def _build_chip(name: str, settings: Mapping[str, Any], ops_text: str) -> Chip:
    return Chip(
        name=name,
        features=tuple(settings["features"]),
        store=settings["store"],
        saturates=settings["saturates"],
        cube_cores=settings["cube_cores"],
        vector_cores=settings["vector_cores"],
        extra_vector_cores=settings["extra_vector_cores"],
        megahertz=settings["megahertz"],
        l0ab_bytes=settings["l0ab_bytes"],
        l0c_bytes=settings["l0c_bytes"],
        l1_bytes=settings["l1_bytes"],
        ub_bytes=settings["ub_bytes"],
        l2_bytes=settings["l2_bytes"],
        memory_bytes=settings["memory_bytes"],
        memory_rate=settings["memory_rate"],
        l2_rate=settings["l2_rate"],
        stream_depth=settings["stream_depth"],
        measured_on=settings["measured_on"],
        launch_us=settings["launch_us"],
        cpu_launch_us=settings["cpu_launch_us"],
        cpu_ops_per_us=settings["cpu_ops_per_us"],
        event_us=settings["event_us"],
        transfer_us=settings["transfer_us"],
        transfer_bytes_per_us=settings["transfer_bytes_per_us"],
        custom_store_text=ops_text,
    )


def _read_bundled_file(name: str) -> str:
    return (_CHIP_DIRECTORY / name).read_text(encoding="utf-8")


@cache
def load_chip(name: str) -> Chip:
    """Load a bundled chip. Its file has every key of `_CHIP_FILE_SCHEMA`, and `measured_on`."""
    return _build_chip(name, tomllib.loads(_read_bundled_file(f"{name}.toml")), ops_text="")


@cache
def read_bundled_calibration() -> str:
    return _read_bundled_file("calibration.json")


def parse_chip(text: str, path: str) -> Chip:
    """Parse a user's chip file: the `base` chip, the settings that differ from it, and [[ops]] entries."""
    try:
        overrides = tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise OptionError(f"{path} is not valid TOML: {error}.") from error
    base = overrides.pop("base", None)
    if base not in CHIP_NAMES:
        raise OptionError(
            f'{path} needs a line such as base = "{DEFAULT_CHIP}", with one of {format_list(CHIP_NAMES)}.'
        )
    overrides.pop("ops", None)  # the op store validates these
    for key, value in overrides.items():
        if key not in _CHIP_FILE_SCHEMA:
            raise OptionError(f"{path}: {format_unknown_name('setting', key, _CHIP_FILE_SCHEMA)}")
        value_type = _CHIP_FILE_SCHEMA[key]
        if not value_type.accepts(value):
            raise OptionError(f"{path}: {key} cannot be {value!r}. It must be {value_type.description}.")
    settings = tomllib.loads(_read_bundled_file(f"{base}.toml")) | overrides
    return _build_chip(Path(path).stem, settings, text)
