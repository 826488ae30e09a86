"""The declarations of all commands and their arguments. `--help` imports this, so it must not import numpy."""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple, NoReturn

from engine.errors import OptionError
from engine.options.flags import FLAGS, IGNORED, NO_EFFECT_REASONS
from engine.options.workload import WORKLOAD_SETTINGS

# ATC's flags that are accepted but not listed by --help. Each is stored as `atc_NAME`.
HIDDEN_ATC_FLAGS = (*NO_EFFECT_REASONS, IGNORED, "framework")
_MAX_INLINE_CHOICES_LENGTH = 24
_MODEL_HELP = "an ONNX file, a saved compilation, or the name of a bundled example, such as residual_cnn"
_CANN_HELP = "CANN's graph dumps, .om, profile, tensor dumps or fusion_result.json, as a file, a directory or a zip"


class Parser(argparse.ArgumentParser):
    """An argument parser that raises OptionError instead of exiting."""

    def error(self, message: str) -> NoReturn:
        raise OptionError(f"{message[0].upper()}{message[1:]}. See {self.prog} --help.")

    def get_long_options(self) -> list[str]:
        return [option for option in self._option_string_actions if option.startswith("--")]

    def get_switches(self) -> list[str]:
        """Return the options that take no value."""
        return [option for option, action in self._option_string_actions.items() if action.nargs == 0]


def _add_model_argument(parser: Parser) -> None:
    parser.add_argument("model", nargs="?", help=f"{_MODEL_HELP}; or a complete atc command")


def _add_single_op_argument(parser: Parser) -> None:
    parser.add_argument("--singleop", type=Path, metavar="OPS.json", help="ATC's single-op list, instead of a model")


def _add_inputs_argument(parser: Parser) -> None:
    parser.add_argument(
        "--inputs",
        action="append",
        metavar="[NAME=]FILE",
        help="an .npz, .npy, .bin, .yuv, .pb or image, or a directory of them; repeatable (default: seeded inputs)",
    )


def _add_run_shape_argument(parser: Parser) -> None:
    parser.add_argument("--run_shape", metavar="SHAPES", help='the shapes of seeded inputs, such as "ids:2,48"')


def _add_image_and_tolerance_arguments(parser: Parser) -> None:
    for statistic, example in (("mean", "0.485,0.456,0.406"), ("std", "0.229,0.224,0.225")):
        parser.add_argument(
            f"--image_{statistic}",
            metavar="VALUES",
            help=f"the {statistic} that normalizes an image after scaling to [0, 1], such as {example}",
        )
    parser.add_argument("--tolerance", metavar="T", help="the maximum relative L2 error that passes (default: 0.01)")


def _add_view_arguments(parser: Parser) -> None:
    parser.add_argument("paths", nargs="*", metavar="PATH", help=f"{_MODEL_HELP}; or {_CANN_HELP}")
    parser.add_argument("--port", type=int, help="the port to listen on (default: 8050, or any free port)")
    parser.add_argument("--host", default="127.0.0.1", help="the address to listen on (default: 127.0.0.1)")
    parser.add_argument("--prefix", default="", metavar="PATH", help="the URL path prefix, if a proxy forwards it")
    parser.add_argument("--no-browser", action="store_true", help="print the URL without opening a browser")


def _add_compile_arguments(parser: Parser) -> None:
    _add_model_argument(parser)
    _add_single_op_argument(parser)
    parser.add_argument("--output", metavar="PATH", help="save the compilation, with its history, as PATH.stagescope")
    parser.add_argument(
        "--export_compile_stat",
        choices=("0", "1", "2"),
        help="1 or 2 writes fusion_result.json to the working directory",
    )
    parser.add_argument("--stream_graph", type=Path, metavar="FILE.dot", help="write the streams and events as DOT")


def _add_run_arguments(parser: Parser) -> None:
    _add_model_argument(parser)
    _add_single_op_argument(parser)
    _add_inputs_argument(parser)
    _add_run_shape_argument(parser)
    _add_image_and_tolerance_arguments(parser)
    parser.add_argument("--outputs", type=Path, metavar="Y.npz", help="write the outputs to this file")
    parser.add_argument(
        "--profile",
        type=Path,
        metavar="TRACE.json",
        help="write the timeline as a Chrome trace, or as an op_summary if the name ends in .csv",
    )
    parser.add_argument("--aipp_steps", type=Path, metavar="DIR", help="write an image after each AIPP step to DIR")
    parser.add_argument("--advice", action="store_true", help="try option changes, and rank them by the time saved")
    parser.add_argument("--acl_json", type=Path, metavar="acl.json", help="the dump settings, in AscendCL's format")
    parser.add_argument("--dump", type=Path, metavar="DIR", help="write every kernel's outputs to DIR")
    parser.add_argument("--steps", type=int, default=1, metavar="N", help="run N times, for acl.json's dump_step")
    parser.add_argument("--dump_format", choices=("npy", "cann"), default="npy", help="cann is a real device's format")


def _add_whatif_arguments(parser: Parser) -> None:
    _add_model_argument(parser)
    parser.add_argument(
        "--try",
        dest="changes",
        action="append",
        required=True,
        metavar="NAME=VALUE",
        help="a compile option to change, such as optimization_switch=ConvBatchnormFusionPass:off; repeatable",
    )
    parser.add_argument("--export", type=Path, metavar="DIR", help="write the atc command and its files to DIR")
    _add_inputs_argument(parser)


def _add_accuracy_arguments(parser: Parser) -> None:
    _add_model_argument(parser)
    _add_inputs_argument(parser)
    _add_run_shape_argument(parser)
    _add_image_and_tolerance_arguments(parser)
    parser.add_argument(
        "--fix",
        type=Path,
        metavar="KEEP_DTYPE.cfg",
        help="find a small set of nodes to keep in float32, and write it as a file for --keep_dtype",
    )
    parser.add_argument("--cut", type=Path, metavar="DIR", help="write the culprit to DIR as a model, with its inputs")
    parser.add_argument(
        "--device_dump", type=Path, metavar="DIR", help="compare a real device's tensor dumps instead of the emulator's"
    )


def _add_execute_arguments(parser: Parser) -> None:
    _add_model_argument(parser)
    parser.add_argument("others", nargs="*", metavar="OTHER", help="models that share the device, or the other ranks")
    for name, setting in WORKLOAD_SETTINGS.items():
        parser.add_argument(f"--{name}", metavar="|".join(setting.choices) or "N", help=setting.help)
    parser.add_argument("--outputs", type=Path, metavar="Y.npz", help="write the first model's last outputs")
    parser.add_argument("--profile", type=Path, metavar="TRACE.json", help="write one Chrome trace for all models")
    _add_inputs_argument(parser)
    _add_image_and_tolerance_arguments(parser)
    parser.set_defaults(run_shape=None)


def _add_inspect_arguments(parser: Parser) -> None:
    parser.add_argument("path", metavar="PATH", help=_CANN_HELP)
    parser.add_argument("--part", default="", help="the label of one graph, model or profile in PATH")
    parser.add_argument(
        "--recompile", action="store_true", help="compile the first graph dump, and compare the result with the last"
    )


def _add_diff_arguments(parser: Parser) -> None:
    parser.add_argument("a", metavar="A", help=f"{_MODEL_HELP}; or {_CANN_HELP}")
    parser.add_argument("b", metavar="B", help="the other side, which may be the same as A")
    parser.add_argument("--stage", help="the stage to compare (default: import, or the last if options are given)")
    for side in "ab":
        parser.add_argument(
            f"--{side}",
            dest=f"{side}_settings",
            action="append",
            metavar="NAME=VALUE",
            help=f"a compile option, the stage or the part, for {side.upper()} only",
        )


def _add_calibrate_arguments(parser: Parser) -> None:
    parser.add_argument(
        "profiles",
        nargs="+",
        type=Path,
        metavar="PROFILE.csv",
        help="msprof's op_summary or PyTorch's kernel_details, measured on --soc_version",
    )
    parser.add_argument("--test", type=Path, metavar="OTHER.csv", help="predict these kernels, and report the error")
    parser.add_argument("--output", type=Path, metavar="FILE.json", help="write the fit, for the option --calibration")


class Command(NamedTuple):
    summary: str
    add_arguments: Callable[[Parser], None]
    examples: tuple[str, ...]
    operands: str = "MODEL"  # as shown in the usage line
    prints_json: bool = True
    lists_compile_options: bool = True  # if False, --help lists only soc_version
    redefined_atc_flags: tuple[str, ...] = ()  # those of HIDDEN_ATC_FLAGS that this command does not ignore


_ATC_OUTPUT_FLAGS = ("output", "export_compile_stat")
COMMANDS = {
    "view": Command(
        "open the workbench in a browser",
        _add_view_arguments,
        ("residual_cnn", "model.onnx --soc_version=Ascend910B4", "net.om PROF_000001/"),
        operands="[PATH ...]",
        prints_json=False,
    ),
    "compile": Command(
        "compile a model; print its stages and summary",
        _add_compile_arguments,
        ("residual_cnn", 'model.onnx --input_shape="ids:1,128" --output=out/net'),
        redefined_atc_flags=_ATC_OUTPUT_FLAGS,
    ),
    "run": Command(
        "run a model on the emulator; print the verdict and the modelled time",
        _add_run_arguments,
        ("residual_cnn --advice", "model.onnx --inputs x.npz --outputs y.npz --profile trace.json"),
    ),
    "whatif": Command(
        "compile a model with and without option changes; print the differences",
        _add_whatif_arguments,
        ("decoder_block --try extra_rules=true",),
    ),
    "accuracy": Command(
        "compare every tensor with the source model; find the cause of an error, and a fix",
        _add_accuracy_arguments,
        ("transformer_block", "model.onnx --inputs x.npz --fix keep_dtype.cfg"),
    ),
    "execute": Command(
        "run a stream of requests; print the load stages, throughput and latency",
        _add_execute_arguments,
        ("residual_cnn --execution queue --requests 20", "parallel_mlp_rank0"),
        operands="MODEL [OTHER ...]",
    ),
    "inspect": Command(
        "summarize a file or a directory that CANN wrote",
        _add_inspect_arguments,
        ("net.om", "graph_dumps/ --recompile"),
        operands="PATH",
        lists_compile_options=False,
    ),
    "diff": Command(
        "compare two models, compilations, stages or CANN files",
        _add_diff_arguments,
        ("old.onnx new.onnx", "residual_cnn residual_cnn --b soc_version=Ascend910B4"),
        operands="A B",
    ),
    "calibrate": Command(
        "fit the cost model to measured kernels; print its error",
        _add_calibrate_arguments,
        ("op_summary.csv --soc_version=Ascend910B4 --output fit.json",),
        operands="PROFILE.csv ...",
        lists_compile_options=False,
        redefined_atc_flags=_ATC_OUTPUT_FLAGS,
    ),
}


def build_parsers() -> tuple[Parser, dict[str, Parser]]:
    """Return the top-level parser, and the parser of each command by name."""
    parser = Parser(prog="stagescope", description="Step through an Ascend graph compilation, and run the result.")
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, command in COMMANDS.items():
        examples = "".join(f"\n  stagescope {name} {example}" for example in command.examples)
        command_parser = subparsers.add_parser(
            name,
            help=command.summary,
            description=f"{command.summary[0].upper()}{command.summary[1:]}.\n\nexamples:{examples}",
            allow_abbrev=False,
            formatter_class=argparse.RawDescriptionHelpFormatter,
            usage=f"%(prog)s {command.operands} [options]",
        )
        _add_compile_options(command_parser, command)
        _add_hidden_atc_flags(command_parser, command)
        command_parser.add_argument(
            "--plugin",
            type=Path,
            action="append",
            default=[],
            metavar="FILE.py",
            help="run this Python file, which declares custom ops and rules",
        )
        if command.prints_json:
            command_parser.add_argument("--json", action="store_true", help="print one JSON object and nothing else")
        command.add_arguments(command_parser)
    return parser, subparsers.choices


def _add_compile_options(parser: Parser, command: Command) -> None:
    atc_group = parser.add_argument_group("compile options, with ATC's names and syntax")
    extension_group = parser.add_argument_group("compile options that ATC's command line lacks")
    for name, spec in FLAGS.items():
        metavar = "|".join(spec.choices) or "TEXT"
        help_text = spec.help
        if len("".join(spec.choices)) > _MAX_INLINE_CHOICES_LENGTH:
            metavar = "NAME"
            help_text += f" ({', '.join(spec.choices)})"
        if spec.is_file:
            metavar = "FILE"
        if not command.lists_compile_options and name != "soc_version":
            help_text = argparse.SUPPRESS
        group = atc_group if spec.is_atc else extension_group
        group.add_argument(f"--{name}", metavar=metavar, help=help_text)


def _add_hidden_atc_flags(parser: Parser, command: Command) -> None:
    """Define `atc_NAME` in the namespace of every command, even where the command has its own `--NAME`."""
    for name in (*HIDDEN_ATC_FLAGS, "mode", "model"):
        if name == "json" or name in command.redefined_atc_flags:
            parser.set_defaults(**{f"atc_{name}": None})
        else:
            parser.add_argument(f"--{name}", dest=f"atc_{name}", help=argparse.SUPPRESS)
