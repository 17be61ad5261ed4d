"""Run folders: resumable, never overwritten, and never shared between settings, data or versions of the code.

run.json        what the run is: format, config, data, code. Written first
progress/       one checkpoint a phase, while the run is unfinished
checkpoint.pt   the trained weights
result.json     written last: a run is finished if and only if this exists
"""

import json
import math
import shutil
import time
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self

import torch
from filelock import FileLock, Timeout
from torch import Tensor

from harness.device import Compute, describe, peak_megabytes
from harness.files import read_json, read_tensors, write_json, write_tensors
from harness.fingerprint import fingerprint
from harness.flags import settings
from harness.messages import UserError, progress, say

FORMAT = 1
SAVE_EVERY, SAVE_BYTES = 30.0, 250e6  # seconds, for a checkpoint up to this size. A larger one waits in proportion
SHOW_EVERY = 0.5  # seconds. Reading a loss makes the host wait for the GPU, so it is not done at every step


class Run:
    """A context that holds a run folder. `result` is None until the run has finished."""

    def __init__(self, folder: Path, identity: dict[str, Any], compute: Compute, *, shared: bool = False) -> None:
        """`identity` has `config`, `data` and `code`. A `shared` run is waited for while another process has it."""
        self.folder, self.compute, self.shared = folder, compute, shared
        self.identity = json.loads(json.dumps({"format": FORMAT, **identity}, default=str))
        self.accept_new_code = False
        self.patience = "It resumes if stopped."  # what to add when a run turns out to be long
        self.environments = [describe(compute)]  # more than one if the run moves between machines
        self.seconds: dict[str, float] = {}
        self.megabytes: dict[str, int | None] = {}  # the peak at the end of each phase that this process ended
        self.time_in_phases = 0.0  # a phase may run inside another, and must not count twice
        self.result: dict[str, Any] | None = None
        self.losses: list[Tensor] = []
        self.lock = FileLock(folder / ".lock")

    def __enter__(self) -> Self:
        record, result = self.folder / "run.json", self.folder / "result.json"
        if not record.exists() and any(not path.name.startswith(".") for path in self.folder.glob("*")):
            raise UserError(f"{self.folder} holds other files and is not a run folder: choose another --out")
        if not result.exists():
            self.take_lock()
        try:
            if record.exists():
                self.check(read_record(record))
            if result.exists():
                self.result = read_record(result)
            else:
                write_json(record, self.identity | {"environments": self.environments})
        except BaseException:
            self.lock.release()
            raise
        if self.result and not self.shared:
            say(f"{self.folder} is finished: this is its stored result.")
        return self

    def __exit__(self, *error: object) -> None:
        self.lock.release()

    def take_lock(self) -> None:
        try:
            self.lock.acquire(timeout=0)
        except Timeout:
            if not self.shared:
                raise UserError(f"{self.folder} is in use by another process") from None
            say(f"Waiting for the process that is making {self.folder}")
            self.lock.acquire()

    def check(self, stored: dict[str, Any]) -> None:
        """Refuse a folder that another command, other data or other code has made."""
        advice = "choose another --out, or delete it"
        for part, what in (("config", "settings"), ("data", "data")):
            old, new = stored.get(part, {}), self.identity[part]
            if keys := differences(old, new):
                change = f"{keys[0]} was {old.get(keys[0])}, and is now {new.get(keys[0])}"
                raise UserError(f"{self.folder} was made with other {what} ({change}): {advice}")
        earlier = stored.get("earlier_code", [])
        if files := differences(stored.get("code", {}), self.identity["code"]):
            news = f"{self.folder} was made by other code ({', '.join(files)} changed since)"
            if not self.accept_new_code:
                raise UserError(f"{news}: {advice}, or pass --accept-new-code to use it as it is")
            say(f"{news}.")
            earlier.append(stored["code"])
        if earlier:
            self.identity["earlier_code"] = earlier
        self.environments[:0] = [other for other in stored.get("environments", []) if other not in self.environments]

    def pin(self, what: str, value: str) -> None:
        """Refuse to resume if something that the run takes from elsewhere is not what it began with."""
        path = self.folder / "progress" / f"{what}.json"
        if not path.exists():
            write_json(path, {what: value})
        elif read_json(path) != {what: value}:
            raise UserError(f"{self.folder} began with other {what} than it gets now: choose another --out")

    def steps(self, phase: str, total: int, /, **state: Any) -> Iterator[int]:
        """Count from 0 to `total` with a progress bar, or from where a killed run had got to.

        `state` is all that the loop changes: modules, optimisers, lists and dicts. It is saved between steps and
        restored in place. The loop must draw its random numbers from the step's number.
        """
        path = self.folder / "progress" / f"{phase}.pt"
        first, spent = 0, 0.0
        if path.exists():
            saved = read_tensors(path)
            self.seconds = saved["seconds"] | self.seconds
            first, spent = saved["step"], saved["seconds"][phase]
            for key, value in state.items():
                restore(value, saved["state"][key])
            if first < total:
                say(f"Resuming {phase} at step {first:,} of {total:,}")
        self.seconds[phase] = spent
        if first >= total:
            return
        began = shown = saved_at = time.monotonic()
        other_phases = self.time_in_phases
        warned, wait = False, SAVE_EVERY
        with progress(total=total, initial=first, desc=phase, smoothing=0.05, leave=None) as bar:
            for step in range(first, total):
                yield step
                now, done = time.monotonic(), step + 1
                save = done == total or now - saved_at >= wait
                if save or now - shown >= SHOW_EVERY:
                    if self.losses:
                        bar.set_postfix_str(f"loss {self.mean_loss(phase, done):.3f}", refresh=False)
                    bar.update(done - bar.n)
                    shown, hours = now, (now - began) / (done - first) * (total - done) / 3600
                    if not warned and now - began > 10 and hours > 1:
                        warned = True
                        say(f"{phase} will take about {hours:.1f} hours. {self.patience}")
                if save:
                    self.seconds[phase], saved_at = spent + now - began - (self.time_in_phases - other_phases), now
                    content = {key: getattr(value, "state_dict", lambda v=value: v)() for key, value in state.items()}
                    write_tensors(path, {"step": done, "seconds": self.seconds, "state": content})
                    wait = SAVE_EVERY * max(1, path.stat().st_size / SAVE_BYTES)
        self.time_in_phases = other_phases + time.monotonic() - began
        self.megabytes[phase] = peak_megabytes(self.compute.device)

    def log(self, loss: Tensor) -> None:
        """Hand over this step's loss, to be shown and checked."""
        self.losses.append(loss.detach())

    def mean_loss(self, phase: str, done: int) -> float:
        losses = torch.stack(self.losses).tolist()
        self.losses.clear()
        for step, loss in enumerate(losses, done - len(losses) + 1):
            if not math.isfinite(loss):
                cures = "a lower learning rate" + (" or --precision fp32" if self.compute.bf16 else "")
                raise UserError(f"{self.folder}: {phase} diverged, with a loss of {loss} at step {step}. Try {cures}")
        return float(sum(losses) / len(losses))

    def finish(self, metrics: dict[str, float], checkpoint: object = None, **details: Any) -> dict[str, Any]:
        """Write the weights and then the result. `details` are what the metrics were computed from."""
        if checkpoint is not None:
            write_tensors(self.folder / "checkpoint.pt", checkpoint)
        self.result = self.identity | {
            "environment": self.environments[-1] | {"peak_megabytes": peak_megabytes(self.compute.device)},
            "seconds": {phase: round(seconds, 1) for phase, seconds in self.seconds.items()},
            "megabytes": self.megabytes,
            "metrics": metrics,
            **details,
        }
        if len(self.environments) > 1:
            self.result["earlier_environments"] = self.environments[:-1]
        write_json(self.folder / "result.json", self.result)
        shutil.rmtree(self.folder / "progress", ignore_errors=True)
        if not self.shared:
            say(f"Saved in {self.folder}")
        return self.result


def open_run(args: Namespace, script: str, data: dict[str, Any], compute: Compute) -> Run:
    """The run folder of a command, whose file is `script`."""
    identity: dict[str, Any] = {"config": settings(args), "data": data, "code": fingerprint(script)}
    identity["typed"] = sorted(args.given & identity["config"].keys())  # the other settings are defaults
    run = Run(args.out or Path("runs", args.name), identity, compute)
    run.accept_new_code = args.accept_new_code
    if not getattr(args, "quick", True):
        run.patience += " --quick takes minutes."
    return run


def read_result(folder: Path, methods: tuple[str, ...] = ()) -> dict[str, Any]:
    """The result of a finished run, which must be of one of `methods` if any are given."""
    if not (folder / "result.json").exists():
        state = "unfinished: its command resumes it" if (folder / "run.json").exists() else "not a run folder"
        raise UserError(f"{folder} is {state}")
    result = read_record(folder / "result.json")
    if methods and (method := result["config"].get("method")) not in methods:
        raise UserError(f"{folder} is a run of {method}, and this command needs one of {' or '.join(methods)}")
    return result


def read_record(path: Path) -> dict[str, Any]:
    record = read_json(path)
    if not isinstance(record.get("format"), int) or not isinstance(record.get("config"), dict):
        raise UserError(f"{path} is damaged: it lacks its format or its config")
    if record["format"] > FORMAT:
        raise UserError(f"{path} has format {record['format']}, and this version reads up to {FORMAT}: upgrade")
    return record


def differences(old: dict[str, Any], new: dict[str, Any]) -> list[str]:
    return sorted(key for key in old | new if old.get(key) != new.get(key))


def restore(target: Any, saved: Any) -> None:
    if isinstance(target, list):
        target[:] = saved
    elif isinstance(target, dict):
        target.clear()
        target.update(saved)
    elif isinstance(target, torch.optim.Optimizer):  # keep the options that suit this device
        target.load_state_dict(saved | {"param_groups": target.state_dict()["param_groups"]})
    else:
        target.load_state_dict(saved)
