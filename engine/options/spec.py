"""`OptionSpec`: the declaration of one compile flag, and the descriptor that reads its typed value."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, Self, overload

from engine.errors import OptionError, format_list

TRUE_TEXTS = ("true", "1")
_BOOLEAN_SYNONYMS = {"true": "1", "false": "0", "1": "true", "0": "false"}


if TYPE_CHECKING:
    from engine.target.chip import Chip


class FlagSource:
    """The strings from which every option value is derived."""

    flags: Mapping[str, str]  # the canonical text of each flag that differs from its default
    files: Mapping[str, str]  # by flag name, the contents of the file that the flag names


class ParsedOptions(Protocol):
    """The values that a check of one flag against the other options can read."""

    @property
    def precision_mode(self) -> str: ...

    @property
    def build_mode(self) -> str: ...

    @property
    def chip(self) -> Chip: ...

    @property
    def input_ranges(self) -> Mapping[str, object]: ...

    @property
    def gears(self) -> Sequence[object]: ...


class Syntax(NamedTuple):
    """A regular expression that a flag's text must match, and the hint to show if it does not."""

    pattern: str
    hint: str


@dataclass(eq=False)
class OptionSpec[T]:
    """Everything about one flag. As an attribute of an options instance, it evaluates to the parsed value."""

    help: str
    parse: Callable[[str, str], T]  # takes (text, flag name); for a file flag, (contents, path), both "" if unset
    _: KW_ONLY
    name: str = ""  # the flag's name, if it differs from the attribute's
    choices: tuple[str, ...] = ()  # the first is the default
    syntax: Syntax | None = None
    format_value: Callable[[str, object], str] | None = None  # (flag name, Python value) to canonical text
    key_separator: str = ":"  # between key and value when a Python mapping is converted to text
    is_file: bool = False
    file_suffix: str = ""  # a value with this suffix is a path, although the flag has choices
    is_atc: bool = True  # whether ATC's command line has the flag
    is_additive: bool = False  # whether a later value is appended to an earlier one, instead of replacing it
    alias_of: str = ""  # the flag under which the value is stored
    alias_values: Mapping[str, str] | None = None  # the value of `alias_of` for each of `choices`
    excludes: tuple[str, ...] = ()  # flags that cannot be passed together with this one
    check_flags: Callable[[str, Mapping[str, str]], None] | None = None  # takes (flag name, all passed flags)
    check_options: Callable[[ParsedOptions], None] | None = None  # runs after parsing, if the flag is set

    def __set_name__(self, owner: type, attribute: str) -> None:
        self.attribute = attribute
        self.name = self.name or attribute

    @overload
    def __get__(self, source: None, owner: type) -> Self: ...
    @overload
    def __get__(self, source: FlagSource, owner: type) -> T: ...
    def __get__(self, source: FlagSource | None, owner: type) -> Any:
        if source is None:
            return self
        # There is no __set__, so the instance attribute shadows the descriptor and later reads cost nothing.
        value = source.__dict__[self.attribute] = self.read_value(source)
        return value

    @property
    def default(self) -> str:
        return self.choices[0] if self.choices else ""

    def read_value(self, source: FlagSource) -> T:
        text = source.flags.get(self.name) or self.default
        if self.is_file:
            return self.parse(source.files.get(self.name, ""), text)
        return self.parse(text, self.name)

    def is_path(self, text: str) -> bool:
        return self.is_file or (bool(self.file_suffix) and text.lower().endswith(self.file_suffix))

    def canonicalize(self, value: object) -> str:
        """Return the canonical text of `value`, which is ATC's string or its Python equivalent."""
        if self.format_value:
            return self.format_value(self.name, value)
        text = self._join_items(value).strip().strip("\"'")
        if self.is_path(text):
            return os.path.expanduser(text)  # noqa: PTH111 (Path.expanduser raises on an unknown user)
        if self.syntax and not re.fullmatch(self.syntax.pattern, text):
            raise OptionError(f"{self.name} cannot be {text!r}. {self.syntax.hint}")
        return self.match_choice(text) if self.choices else text

    def match_choice(self, value: object) -> str:
        """Return the choice that equals `value`, ignoring case, and treating true/false as 1/0."""
        text = str(value).strip().lower()
        for choice in self.choices:
            if choice.lower() in (text, _BOOLEAN_SYNONYMS.get(text)):
                return choice
        allowed = list(self.choices)
        if self.file_suffix:
            allowed.append(f"a {self.file_suffix} file of your own")
        raise OptionError(f"{self.name} cannot be {str(value)!r}. Use {format_list(allowed, 12, 'or')}.")

    def _join_items(self, value: object) -> str:
        if isinstance(value, Mapping):
            states = {True: "on", False: "off"}
            return ";".join(f"{key}{self.key_separator}{states.get(item, item)}" for key, item in value.items())
        if isinstance(value, list | tuple):
            return ";".join(map(str, value))
        return str(value)


def declare_text(description: str, **settings: Any) -> OptionSpec[str]:
    """Declare a flag whose value is its canonical text."""
    return OptionSpec(description, lambda text, _: text, **settings)


def declare_choice(description: str, *choices: str, **settings: Any) -> OptionSpec[str]:
    """Declare a flag whose value is one of `choices`. The first is the default."""
    return declare_text(description, choices=choices, **settings)


def declare_boolean(description: str, default: str, **settings: Any) -> OptionSpec[bool]:
    """Declare a boolean flag. `default` ("true", "false", "1" or "0") also selects the canonical spelling."""
    opposite = {"true": "false", "false": "true", "1": "0", "0": "1"}[default]
    return OptionSpec(description, lambda text, _: text in TRUE_TEXTS, choices=(default, opposite), **settings)


def declare_integer(description: str, default: int, syntax: Syntax, **settings: Any) -> OptionSpec[int]:
    return OptionSpec(description, lambda text, _: int(text or default), syntax=syntax, **settings)


def declare_indexes(description: str, **settings: Any) -> OptionSpec[tuple[int, ...]]:
    """Declare a flag whose value is a list of non-negative integers."""
    syntax = Syntax(r"[0-9]{1,9}( *[,;] *[0-9]{1,9})*", 'Give numbers with commas, as in "0,3".')
    return OptionSpec(
        description, lambda text, _: tuple(map(int, re.findall("[0-9]+", text))), syntax=syntax, **settings
    )


def declare_file[T](description: str, parse: Callable[[str, str], T], default: Any, **settings: Any) -> OptionSpec[T]:
    """Declare a flag that names a file. Its value is `parse(contents, path)`, or `default` if it is unset."""
    return OptionSpec(
        description, lambda contents, path: parse(contents, path) if path else default, is_file=True, **settings
    )
