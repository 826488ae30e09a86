"""Parsing and validation of a command line, which may contain a pasted atc command."""

import itertools
from argparse import Namespace
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from engine.errors import OptionError, format_unknown_name
from engine.options.atc_command import require_build_mode, split_atc_command
from engine.options.flags import FLAGS, IGNORED
from workbench.cli.parser import HIDDEN_ATC_FLAGS, Parser, build_parsers

type Flags = Mapping[str, str]  # compile options by name, as typed


def parse_arguments(argv: Sequence[str]) -> tuple[Namespace, Flags]:
    """Return the arguments of the command in `argv`, and its compile options. Raise OptionError for bad usage."""
    parser, command_parsers = build_parsers()
    args, unknown_arguments = parser.parse_known_args(_expand_atc_command(argv, command_parsers.values()))
    command_parser = command_parsers[args.command]
    _reject_unknown_arguments(args, unknown_arguments, command_parser)
    require_build_mode(args.atc_mode)
    _resolve_model(args, command_parser)
    if args.command == "run" and args.atc_output and not args.atc_model:
        raise OptionError("Only compile takes --output. Did you mean --outputs?")
    return args, _collect_flags(args)


def parse_assignment(text: str) -> tuple[str, str]:
    """Split `text` of the form NAME=VALUE. Dashes before NAME are ignored."""
    name, separator, value = text.partition("=")
    if not separator:
        raise OptionError(f"--a, --b and --try take NAME=VALUE, such as soc_version=Ascend910B4, but got {text}.")
    return name.strip("- "), value


def _expand_atc_command(argv: Sequence[str], command_parsers: Iterable[Parser]) -> list[str]:
    """Replace an atc command in `argv`, quoted or not, by its flags."""
    switches = {switch for parser in command_parsers for switch in parser.get_switches()}
    expanded = list(argv[:1])
    for previous, argument in itertools.pairwise(argv):
        is_option_value = previous.startswith("--") and "=" not in previous and previous not in switches
        if not is_option_value and _is_atc_command(argument):
            expanded += split_atc_command(argument)
        else:
            expanded.append(argument)
    # ATC's --json takes a path and has no effect here. stagescope's --json takes no value.
    return [f"--{IGNORED}=json" if argument.startswith("--json=") else argument for argument in expanded]


def _is_atc_command(argument: str) -> bool:
    tokens = argument.split()
    return bool(tokens) and Path(tokens[0]).name == "atc"


def _reject_unknown_arguments(args: Namespace, unknown_arguments: Sequence[str], parser: Parser) -> None:
    for argument in unknown_arguments:
        if argument.startswith("-"):
            raise OptionError(format_unknown_name("option", argument.partition("=")[0], parser.get_long_options()))
    if unknown_arguments:
        message = f"unexpected argument {unknown_arguments[0]}"
        if "--inputs" in parser.get_long_options() and args.inputs:
            message += "; each input file needs its own --inputs"
        parser.error(message)


def _resolve_model(args: Namespace, parser: Parser) -> None:
    """Merge ATC's --model into the positional arguments, and require exactly one model where the command takes one."""
    match args.command:
        case "view":
            if args.atc_model:
                args.paths.append(args.atc_model)
        case "compile" | "run":
            if sum(map(bool, (args.model, args.atc_model, args.singleop))) != 1:
                parser.error("give one model, as a positional argument or as --model, or give --singleop")
            args.model = args.model or args.atc_model
        case "whatif" | "accuracy" | "execute":
            if bool(args.model) == bool(args.atc_model):
                parser.error("give one model, as a positional argument or as --model")
            args.model = args.model or args.atc_model


def _collect_flags(args: Namespace) -> Flags:
    values = vars(args)
    flags = {name: values[name] for name in FLAGS} | {name: values[f"atc_{name}"] for name in HIDDEN_ATC_FLAGS}
    return {name: value for name, value in flags.items() if value is not None}
