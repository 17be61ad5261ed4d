"""Talking to the user. Messages go to stderr, so that stdout holds results alone."""

import ctypes
import gc
import io
import os
import platform
import sys
from collections.abc import Callable, Iterable
from typing import Any

import torch
from tqdm import tqdm


class UserError(Exception):
    """A problem that the user can mend, in one line that names the file and the cause."""


def say(message: str) -> None:
    """Print a message without tearing a progress bar."""
    tqdm.write(message, file=sys.stderr)


def progress(items: Iterable[Any] | None = None, **options: Any) -> tqdm:
    """A progress bar, redrawn rarely when stderr is a log file."""
    interval = 0.1 if sys.stderr.isatty() else 5
    return tqdm(items, mininterval=interval, miniters=1, dynamic_ncols=True, **options)


def first_line(error: BaseException) -> str:
    """A library's account of an error, cut to fit into one of our one-line messages."""
    return (str(error).strip() or type(error).__name__).splitlines()[0]


def tune_process() -> None:
    """Settings for the whole process, so only a command makes them, and never an import."""
    torch.set_flush_denormal(True)  # Adam's moments decay into denormals, which can be very slow
    # The libraries' objects live for good. Walking through them took a fifth of the start-up.
    gc.freeze()
    gc.set_threshold(50_000)
    if platform.libc_ver()[0] == "glibc":  # it would give each step's tensors back to the system
        libc = ctypes.CDLL(None)
        libc.mallopt(-1, 1 << 30)  # M_TRIM_THRESHOLD
        libc.mallopt(-3, 32 << 20)  # M_MMAP_THRESHOLD, at its highest


def run_command(main: Callable[[list[str]], object]) -> None:
    """Call a script's `main`. What is no fault of the code becomes one line and a non-zero exit."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
    tune_process()
    try:
        main(sys.argv[1:])
    except BrokenPipeError:  # the reader, such as `head`, has had enough
        os._exit(141)
    except (UserError, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        say("Stopped.")
        sys.exit(130)
    finally:
        gc.unfreeze()  # or triton, which torch loads, reports its objects as leaks at the exit
