"""Frozen settings, the command-line flags that are made of them, and those that all runs share."""

import argparse
import dataclasses
import inspect
import math
import os
import re
import types
import typing
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NoReturn

from harness.files import digest
from harness.messages import UserError

CACHE = Path("runs/cache")


@dataclass(frozen=True)
class Flag:
    """How a setting is typed on the command line."""

    help: str
    parse: Callable[[str], Any] | None = None
    choices: Iterable[Any] | None = None
    least: int | None = None  # without it, a number must be above 0
    positional: bool = False
    recorded: bool = True  # False for where and how a run is made, as against what it is


def flag(default: Any, help: str, **options: Any) -> Any:
    """A setting that has a flag of its name. A callable `default` is called each time."""
    metadata = {"flag": Flag(help, **options)}
    if callable(default):
        return dataclasses.field(default_factory=default, metadata=metadata)
    return dataclasses.field(default=default, metadata=metadata)


def data_folder() -> Path:
    return Path(os.environ.get("DATA_DIR") or "data")


@dataclass(frozen=True)
class RunSettings:
    """Any run"""

    method: str = ""  # as the record and the run folder name it
    typed: frozenset[str] = frozenset()  # the settings that came from the command line
    seed: int = flag(0, "of every random choice", least=0)
    device: str | None = flag(None, "cpu, cuda or cuda:N (default: CUDA if any)", recorded=False)
    precision: Literal["auto", "fp32", "bf16"] = flag("auto", "auto is bf16 where that is native")
    data_dir: Path = flag(data_folder, "(default: $DATA_DIR, or data)", recorded=False)
    cache_dir: Path = flag(CACHE, "for work that runs share", recorded=False)
    out: Path | None = flag(None, "the run folder (default: under runs/)", recorded=False)
    accept_new_code: bool = flag(False, "use a run folder that other code made", recorded=False)


class BriefParser(argparse.ArgumentParser):
    """Reports a mistake in one line."""

    def __init__(self, **options: Any) -> None:
        formatter = argparse.RawDescriptionHelpFormatter
        super().__init__(formatter_class=formatter, allow_abbrev=False, **options)

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message} (see --help)")


def read_flags[AnySettings](
    kind: type[AnySettings],
    argv: list[str],
    description: str | None,
    presets: Callable[[AnySettings], Mapping[str, Any]] | None = None,
) -> AnySettings:
    """The class's defaults, then what `presets` changes in them, and last the flags in `argv`.

    `presets` is shown the defaults and the flags, and may raise `UserError` to refuse them.
    """
    parsed = vars(build_parser(kind, description).parse_args(argv))
    typed = {name: frozen(value) for name, value in parsed.items()}
    typed["typed"] = frozenset(typed)
    settings = kind(**typed)
    return kind(**{**presets(settings), **typed}) if presets else settings


def build_parser(kind: type, description: str | None) -> BriefParser:
    """A flag for each setting, in a group for each class that declares some."""
    parser = BriefParser(description=description, argument_default=argparse.SUPPRESS)
    waiting = {field.name: field for field in dataclasses.fields(kind) if field.metadata}
    hints = typing.get_type_hints(kind)
    for owner in kind.__mro__[:-1]:
        group = parser.add_argument_group((owner.__doc__ or "").partition("\n")[0].rstrip("."))
        for name in inspect.get_annotations(owner):
            if name in waiting:
                field = waiting.pop(name)
                word = name if field.metadata["flag"].positional else dashed(name)
                group.add_argument(word, **argument_options(field, hints[name]))
    return parser


def argument_options(field: dataclasses.Field, hint: Any) -> dict[str, Any]:
    """What argparse needs to read a bool, a value, a `Literal`, or a tuple of values."""
    about: Flag = field.metadata["flag"]
    options: dict[str, Any] = {"help": about.help}
    if hint is bool:
        return options | {"action": "store_true"}
    if field.default not in (None, (), "", dataclasses.MISSING) and not about.positional:
        shown = " ".join(field.default) if isinstance(field.default, tuple) else field.default
        options["help"] += f" (default: {shown})"
    if typing.get_origin(hint) in (types.UnionType, typing.Union):  # X | None
        hint = typing.get_args(hint)[0]
    if typing.get_origin(hint) is tuple:
        hint = typing.get_args(hint)[0]
        options["nargs"] = "+"
    options["choices"] = about.choices
    if typing.get_origin(hint) is Literal:
        options["choices"] = typing.get_args(hint)
        hint = type(options["choices"][0])
    if not options["choices"]:
        options["metavar"] = {int: "N", float: "X", Path: "PATH"}.get(hint, "NAME")
    options["type"] = about.parse or (number(hint, about.least) if hint in (int, float) else hint)
    return options


def number(kind: type, least: int | None = None) -> Callable[[str], Any]:
    """Reads a finite int or float that is at least `least`, or else above 0."""

    def read(text: str) -> Any:
        value = kind(text)
        if not math.isfinite(value) or (value <= 0 if least is None else value < least):
            bound = "above 0" if least is None else f"at least {least}"
            raise argparse.ArgumentTypeError(f"must be {bound}, not {text}")
        return value

    read.__name__ = kind.__name__  # argparse says "invalid int value"
    return read


def frozen(value: Any) -> Any:
    return tuple(value) if isinstance(value, list) else value


def dashed(name: str) -> str:
    return "--" + name.replace("_", "-")


def refuse(settings: Any, names: Iterable[str], reason: str) -> None:
    """Stop if any of these flags was typed. `reason` ends the sentence '--flag has no effect'."""
    for name in names:
        if name in settings.typed:
            raise UserError(f"{dashed(name)} has no effect {reason}")


def config_of(settings: Any) -> dict[str, Any]:
    """The settings that say what a run is: the `config` of its record."""
    config = {}
    for field in dataclasses.fields(settings):
        if field.name != "typed" and (not field.metadata or field.metadata["flag"].recorded):
            config[field.name] = getattr(settings, field.name)
    return dict(sorted(config.items()))


def from_config[AnySettings](kind: type[AnySettings], config: Mapping[str, Any]) -> AnySettings:
    """The settings of a stored run. One that it left empty takes its default."""
    known = config.keys() & typing.get_type_hints(kind).keys()
    return kind(**{name: frozen(config[name]) for name in known if config[name] is not None})


def folder_name(settings: RunSettings) -> str:
    """The method, and then the flags that were typed."""
    words = [settings.method]
    for name, value in config_of(settings).items():
        goes_without_saying = (name, value) in (("seed", 0), ("dataset", "omniglot"))
        if name in settings.typed and name != "method" and not goes_without_saying:
            words.append(folder_word(name, value))
    name = "-".join(words)
    return name if len(name) <= 120 else f"{name[:107]}-{digest(name)}"


def folder_word(name: str, value: Any) -> str:
    if value is True:
        return name
    items = value if isinstance(value, tuple) else [value]
    text = "+".join(Path(str(item)).resolve().name for item in items)
    speaks_for_itself = name in ("ablation", "dataset")
    return re.sub(r"[^\w.+=-]", "_", text if speaks_for_itself else f"{name}={text}")
