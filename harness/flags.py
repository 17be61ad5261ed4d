"""The flags that every command shares, and the rule that a flag which would be ignored is refused."""

import argparse
import math
import os
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NoReturn

from harness.files import digest
from harness.messages import UserError

# These say where and how a run is made. The other flags say what it is: they are its `config`.
NOT_SETTINGS = {"out", "data_dir", "cache_dir", "device", "accept_new_code", "workers", "singles", "given", "name"}
CACHE = Path("runs/cache")
NAMES = ("method", "ablation", "dataset")  # their values speak for themselves in a folder's name


class BriefParser(argparse.ArgumentParser):
    """Reports a mistake in one line."""

    def __init__(self, **options: Any) -> None:
        super().__init__(formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False, **options)

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message} (see --help)")


class Parser(BriefParser):
    """Adds `args.given`, the flags that the user typed, and `args.name`, a folder name made of them."""

    def __init__(self, command: str, description: str | None) -> None:
        super().__init__(description=description)
        self.command = command
        add = self.add_argument_group("any command").add_argument
        add("--seed", type=at_least(0), default=0, help="of every random draw (default: 0)")
        add("--device", help="cpu, cuda or cuda:N (default: CUDA if present)")
        add("--precision", choices=["auto", "fp32", "bf16"], default="auto", help="auto: bf16 where it is native")
        add("--data-dir", type=Path, default=data_folder(), help="default: $DATA_DIR, or data")
        add("--cache-dir", type=Path, default=CACHE, help=f"for work that runs share (default: {CACHE})")
        add("--out", type=Path, help="the run folder (default: under runs/, named after the flags)")
        add("--accept-new-code", action="store_true", help="use the run folder although the code has changed")

    def read(self, argv: list[str]) -> argparse.Namespace:
        args = self.parse_args(argv)
        given = {word[2:].split("=")[0].replace("-", "_") for word in argv if word.startswith("--")}
        changed = {key: value for key, value in settings(args).items() if key in given or key in NAMES}
        words = [folder_word(key, value) for key, value in changed.items() if value != self.get_default(key)]
        name = "-".join([self.command, *words])
        args.given, args.name = given, name if len(name) <= 120 else f"{name[:107]}-{digest(name)}"
        return args


def data_folder() -> Path:
    return Path(os.environ.get("DATA_DIR") or "data")


def folder_word(key: str, value: Any) -> str:
    if value is True:
        return key
    text = "+".join(Path(str(item)).resolve().name for item in (value if isinstance(value, list) else [value]))
    return re.sub(r"[^\w.+=-]", "_", text if key in NAMES else f"{key}={text}")


def settings(args: argparse.Namespace) -> dict[str, Any]:
    return {key: value for key, value in sorted(vars(args).items()) if key not in NOT_SETTINGS}


def fill(args: argparse.Namespace, **defaults: Any) -> None:
    """Give a value to each of these flags that has none yet."""
    for key, value in defaults.items():
        if getattr(args, key, None) is None:
            setattr(args, key, value)


def refuse(args: argparse.Namespace, keys: Iterable[str], reason: str) -> None:
    """Stop if the user typed any of these flags. `reason` ends the sentence '--flag has no effect'."""
    for key in keys:
        if key in args.given:
            raise UserError(f"--{key.replace('_', '-')} has no effect {reason}")


def at_least(lowest: int) -> Callable[[str], int]:
    def integer(text: str) -> int:
        if int(text) < lowest:
            raise argparse.ArgumentTypeError(f"must be at least {lowest}, not {text}")
        return int(text)

    return integer


def positive(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"must be above 0, not {text}")
    return float(text)


def not_negative(text: str) -> float:
    return positive(text) if float(text) else 0.0


def share(text: str) -> float:
    if not 0 <= float(text) <= 1:
        raise argparse.ArgumentTypeError(f"must be from 0 to 1, not {text}")
    return float(text)
