"""The commands that pip installs. Unlike `python -m`, they never import from the current folder."""

import importlib
import sys


def start(module: str) -> None:
    try:  # this takes seconds, which is long enough to press Ctrl-C
        main = importlib.import_module(module).main
        from harness import run_command
    except KeyboardInterrupt:
        print("Stopped.", file=sys.stderr)
        sys.exit(130)
    run_command(main)


def meml() -> None:
    start("meml")


def meta_aug() -> None:
    start("meta_aug")


def beyond() -> None:
    start("beyond.commands")
