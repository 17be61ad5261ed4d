"""Run folders: resumable, never overwritten, and never shared between settings, data or code.

run.json        what the run is: format, config, data, code. Written first
progress/       one checkpoint a phase, while the run is unfinished
checkpoint.pt   the trained weights
result.json     written last: a run is finished if and only if this exists
"""

import json
import math
import shutil
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout
from torch import Tensor, nn

from harness.device import Compute, choose_compute, describe, peak_megabytes
from harness.files import read_json, read_tensors, write_json, write_tensors
from harness.fingerprint import fingerprint
from harness.formats import FORMAT, config_to_match, read_record, upgrade_progress, upgraded_weights
from harness.messages import UserError, progress, say
from harness.settings import RunSettings, config_of, folder_name
from harness.speedups import accelerate

Record = dict[str, Any]  # the content of run.json or result.json

SAVE_EVERY = 30.0  # seconds, for a checkpoint up to SAVE_BYTES. A larger one waits in proportion
SAVE_BYTES = 250e6
SHOW_EVERY = 0.5  # seconds. Reading a loss makes the host wait for the GPU
OTHER_FOLDER = "choose another --out, or delete it"


class Run:
    """The device, the progress bars and the checkpoints of an experiment.

    `Run()` has no folder: it shows progress and stores nothing, which suits a notebook.
    """

    def __init__(self, compute: Compute | None = None, folder: Path | None = None) -> None:
        self.compute = compute or choose_compute()
        self.device = self.compute.device
        self.home = folder
        self.identity: Record = {}  # what run.json holds
        self.environments = [describe(self.compute)]  # more than one if the run changes machines
        self.seconds: dict[str, float] = {}
        self.megabytes: dict[str, int | None] = {}  # the peak at the end of each phase
        self.time_in_phases = 0.0  # a phase may run inside another, and must not count twice
        self.losses: list[Tensor] = []
        self.notes: Record = {}  # for the result, from the parts that know them

    @property
    def folder(self) -> Path:
        assert self.home, "this run has no folder"
        return self.home

    def accelerate[M: nn.Module](self, model: M, heavy: Iterable[nn.Module] = ()) -> M:
        """Move a model to the device, and give its layers their fastest form there."""
        return accelerate(model, self.compute, heavy)

    def resumable(self, phase: str, total: int, /, **state: Any) -> Iterator[int]:
        """`range(total)` with a progress bar, from where a killed run had got to.

        `state` is all that the loop changes: modules, optimisers, tensors, lists and dicts. It is
        saved between steps and restored in place. The loop must seed its randomness by the step.
        """
        first = self.restore(phase, total, state)
        if first >= total:
            return
        spent = self.seconds.get(phase, 0.0)
        other_phases = self.time_in_phases
        began = shown = time.monotonic()
        next_save = began + SAVE_EVERY
        warned = False
        with progress(total=total, initial=first, desc=phase, smoothing=0.05, leave=None) as bar:
            for step in range(first, total):
                yield step
                now = time.monotonic()
                done = step + 1
                save = done == total or now >= next_save
                if save or now - shown >= SHOW_EVERY:
                    shown = now
                    bar.set_postfix_str(self.recent_loss(phase, done), refresh=False)
                    bar.update(done - bar.n)
                    hours = (now - began) / (done - first) * (total - done) / 3600
                    if not warned and now - began > 10 and hours > 1:
                        warned = True
                        say(f"{phase} will take about {hours:.1f} hours. {self.patience()}")
                if save:
                    nested = self.time_in_phases - other_phases
                    self.seconds[phase] = spent + now - began - nested
                    size = self.save(phase, done, state)
                    next_save = now + SAVE_EVERY * max(1, size / SAVE_BYTES)
        self.time_in_phases = other_phases + time.monotonic() - began
        self.megabytes[phase] = peak_megabytes(self.device)

    def patience(self) -> str:
        """What to add when a run turns out to be long."""
        could_be_quick = self.identity.get("config", {}).get("quick") is False
        resumes = "It resumes if stopped." if self.home else ""
        return f"{resumes} --quick takes minutes." if could_be_quick else resumes

    def save(self, phase: str, done: int, state: dict[str, Any]) -> int:
        """Write a phase's checkpoint, and return its size."""
        if not self.home:
            return 0
        content = {name: storable(part) for name, part in state.items()}
        path = self.folder / "progress" / f"{phase}.pt"
        write_tensors(path, {"step": done, "seconds": self.seconds, "state": content})
        return path.stat().st_size

    def restore(self, phase: str, total: int, state: dict[str, Any]) -> int:
        """Read a phase's checkpoint, if it has one, into `state`. Returns the next step."""
        path = self.home and self.folder / "progress" / f"{phase}.pt"
        if not path or not path.exists():
            return 0
        saved = read_tensors(path)
        self.seconds = saved["seconds"] | self.seconds
        for name, part in state.items():
            try:
                restore_part(part, saved["state"][name])
            except RuntimeError as error:  # other code made it, and --accept-new-code was given
                raise UserError(f"{path} has a {name} of another shape: {OTHER_FOLDER}") from error
        if saved["step"] < total:
            say(f"Resuming {phase} at step {saved['step']:,} of {total:,}")
        return saved["step"]

    def log(self, loss: Tensor) -> None:
        """Hand over this step's loss, to be shown and checked."""
        self.losses.append(loss.detach())

    def recent_loss(self, phase: str, done: int) -> str:
        if not self.losses:
            return ""
        losses = torch.stack(self.losses).tolist()
        self.losses.clear()
        for step, loss in enumerate(losses, done - len(losses) + 1):
            if not math.isfinite(loss):
                where = f"{self.home}: {phase}" if self.home else phase
                cure = "a lower learning rate" + " or --precision fp32" * self.compute.bf16
                raise UserError(f"{where} diverged: its loss is {loss} at step {step}. Try {cure}")
        return f"loss {sum(losses) / len(losses):.3f}"

    def pin(self, what: str, value: str) -> None:
        """Refuse to resume if something that the run takes from elsewhere has changed."""
        if not self.home:
            return
        path = self.folder / "progress" / f"{what}.json"
        if not path.exists():
            write_json(path, {what: value})
        elif read_json(path) != {what: value}:
            raise UserError(f"{self.folder} began with other {what}: {OTHER_FOLDER}")

    def finish(self, metrics: dict[str, float], checkpoint: object = None, **more: Any) -> Record:
        """Write the weights and then the result. `more` is what the metrics were computed from."""
        peak = peak_megabytes(self.device)
        result = self.identity | {
            "environment": self.environments[-1] | {"peak_megabytes": peak},
            "seconds": {phase: round(seconds, 1) for phase, seconds in self.seconds.items()},
            "megabytes": self.megabytes,
            "metrics": metrics,
            **self.notes,
            **more,
        }
        if len(self.environments) > 1:
            result["earlier_environments"] = self.environments[:-1]
        if self.home:
            if checkpoint is not None:
                write_tensors(self.folder / "checkpoint.pt", checkpoint)
            write_json(self.folder / "result.json", result)
            shutil.rmtree(self.folder / "progress", ignore_errors=True)
        return result


def storable(part: Any) -> Any:
    """As tensors and plain containers, which are all that a checkpoint may hold."""
    if hasattr(part, "state_dict"):
        return part.state_dict()
    return dict(part) if isinstance(part, dict) else part


def restore_part(target: Any, saved: Any) -> None:
    if isinstance(target, list):
        target[:] = saved
    elif isinstance(target, Tensor):
        target.copy_(saved)
    elif isinstance(target, dict):
        target.clear()
        target.update(saved)
    elif isinstance(target, torch.optim.Optimizer):
        restore_optimiser(target, saved)
    elif isinstance(target, nn.Module):
        target.load_state_dict(upgraded_weights(saved, target))
    else:
        target.load_state_dict(saved)


def restore_optimiser(optimiser: torch.optim.Optimizer, saved: dict[str, Any]) -> None:
    """Keep the options that suit this device, and lay each moment out as its weight is laid out."""
    optimiser.load_state_dict(saved | {"param_groups": optimiser.state_dict()["param_groups"]})
    for weight, moments in optimiser.state.items():
        for name, moment in moments.items():
            if moment.shape == weight.shape:  # a fused kernel reads them all in memory order
                moments[name] = torch.empty_like(weight).copy_(moment)


def run_once(
    settings: RunSettings, data: dict[str, Any], script: str, experiment: Callable[[Run], Record]
) -> Record:
    """Call `experiment` with its run folder, or return the result that the folder already holds.

    `data` describes the dataset, and `script` is the file whose code the record names.
    """
    compute = choose_compute(settings.device, settings.precision)
    run = Run(compute, settings.out or Path("runs", folder_name(settings)))
    config = config_of(settings)
    typed = sorted(settings.typed & config.keys())
    identity = {"config": config, "data": data, "code": fingerprint(script), "typed": typed}
    finished = (run.folder / "result.json").exists()
    result = complete(run, identity, experiment, accept_new_code=settings.accept_new_code)
    if finished:
        say(f"{run.folder} is finished: this is its stored result.")
    else:
        say(f"Saved in {run.folder}")
    return result


def complete(
    run: Run,
    identity: Record,
    experiment: Callable[[Run], Record],
    *,
    accept_new_code: bool = False,
    shared: bool = False,
) -> Record:
    """Bring a run folder to its end. A `shared` one is waited for while another process has it."""
    record = run.folder / "run.json"
    result = run.folder / "result.json"
    if not record.exists() and any(run.folder.glob("[!.]*")):
        raise UserError(f"{run.folder} holds other files and is not a run: choose another --out")
    run.identity = json.loads(json.dumps({"format": FORMAT, **identity}, default=str))
    lock = FileLock(run.folder / ".lock")
    new = not run.folder.exists()
    try:
        if not result.exists():
            take(lock, run.folder, wait=shared)
        if record.exists():
            adopt(run, read_record(record), accept_new_code=accept_new_code)
        if result.exists():
            return read_record(result)
        write_json(record, run.identity | {"environments": run.environments})
        return experiment(run)
    except UserError:
        if new and lock.is_locked and not any(run.folder.glob("progress/*.pt")):
            lock.release()
            shutil.rmtree(run.folder)  # it holds no work, and would stop the mended command
        raise
    finally:
        lock.release()


def take(lock: FileLock, folder: Path, *, wait: bool) -> None:
    try:
        lock.acquire(timeout=0)
    except Timeout:
        if not wait:
            raise UserError(f"{folder} is in use by another process") from None
        say(f"Waiting for the process that is making {folder}")
        lock.acquire()


def adopt(run: Run, stored: Record, *, accept_new_code: bool) -> None:
    """Take over a folder's history, unless other settings, data or code have made it."""
    parts = {
        "settings": (config_to_match(stored, run.identity), run.identity["config"]),
        "data": (stored.get("data", {}), run.identity["data"]),
    }
    for what, (old, new) in parts.items():
        for key in differences(old, new):
            change = f"{key} was {old.get(key)}, and is now {new.get(key)}"
            raise UserError(f"{run.folder} was made with other {what} ({change}): {OTHER_FOLDER}")
    earlier = stored.get("earlier_code", [])
    if files := differences(stored.get("code", {}), run.identity["code"]):
        named = ", ".join(files[:5]) + " and more" * (len(files) > 5)
        news = f"{run.folder} was made by other code ({named} changed since)"
        if not accept_new_code:
            raise UserError(f"{news}: {OTHER_FOLDER}, or pass --accept-new-code to use it as it is")
        say(f"{news}.")
        earlier.append(stored["code"])
    if earlier:
        run.identity["earlier_code"] = earlier
    others = [other for other in stored.get("environments", []) if other not in run.environments]
    run.environments = others + run.environments
    upgrade_progress(run.folder, stored)


def differences(old: dict[str, Any], new: dict[str, Any]) -> list[str]:
    return sorted(key for key in old | new if old.get(key) != new.get(key))


def read_result(folder: Path, methods: tuple[str, ...] = ()) -> Record:
    """The result of a finished run, which must be of one of `methods` if any are given."""
    if not (folder / "run.json").exists() and not (folder / "result.json").exists():
        raise UserError(f"{folder} is not a run folder")
    if not (folder / "result.json").exists():
        raise UserError(f"{folder} is unfinished: its command resumes it")
    result = read_record(folder / "result.json")
    method = result["config"].get("method")
    if methods and method not in methods:
        wanted = " or ".join(methods)
        raise UserError(f"{folder} is a run of {method}, and this command needs one of {wanted}")
    return result
