"""What surrounds a text method's loop: the run, its log and report, and work done ahead of it."""

import math
import multiprocessing
import os
import threading
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from statistics import fmean
from typing import Any

from torch import Tensor

from harness import plots, published
from harness.device import choose_compute, usable_cores
from harness.encoder import Encoder
from harness.messages import UserError, say
from harness.runs import Record, Run, read_result, run_once
from harness.settings import dashed, refuse
from harness.text_sets import TextSettings, require_wordnet, text_presets

NAMES = {"meta-aug": "Meta-Aug", "pscl": "PSCL", "ss-mtl": "SS-MTL", "fscl": "FSCL"}
TEST_BATCH = 128
TEXTS_AN_ORDER = 16  # for a worker. Sending each text alone would keep the main process busy


def run_on_texts(
    settings: TextSettings,
    data: dict[str, Any],
    script: str,
    experiment: Callable[[Encoder, Run], Record],
    forgetting: Callable[[dict[str, float], dict[str, float]], float],
) -> Record:
    """`run_once` for an experiment that needs the settings' encoder. It prints the result."""
    singles = single_task_accuracies(settings)
    compute = choose_compute(settings.device, settings.precision)
    encoder = Encoder(settings.encoder, settings.max_tokens, compute)
    data = data | {"encoder": encoder.digest()}
    result = run_once(settings, data, script, lambda run: experiment(encoder, run))
    print(table(result))
    if singles:
        final = result["history"][-1]["accuracy"]
        lost = forgetting(singles, final)
        print(f"forgetting {lost:.1f} (Eq. 13), or {lost / len(final):.1f} a task (Table 3)")
    return result


def meta_aug_presets(settings: Any) -> dict[str, Any]:
    """`text_presets`, and the refusal of Meta-Aug's flags where they would have no effect."""
    if settings.literal:
        refuse(settings, ["without", "separate_classes"], "with --literal")
    if not settings.tasks:
        refuse(settings, ["separate_classes"], "without --tasks")
    else:
        refuse_without(settings, ["own-classes"], "with --tasks: see --separate-classes")
    if settings.outer_lr == 0:
        refuse(settings, ["meta_augmentation"], "with --outer-lr 0")
        refuse_without(settings, ["sure-texts", "stay-near"], "with --outer-lr 0")
    if "prototype-head" in settings.without:
        refuse_without(settings, ["equal-lengths"], "without prototype-head, of which it is a part")
    presets = text_presets(settings)
    presets["outer_lr"] = usual_outer_lr(quick=settings.quick, literal=settings.literal)
    if settings.no_augmentation:
        refuse(settings, ["meta_augmentation", "no_synonyms", "workers"], "with --no-augmentation")
        presets["meta_augmentation"] = "none"
    return presets


def refuse_without(settings: Any, deviations: list[str], reason: str) -> None:
    for name in deviations:
        if name in settings.without:
            raise UserError(f"--without {name} has no effect {reason}")


def usual_outer_lr(*, quick: bool, literal: bool) -> float:
    """The paper's, but for the short stream of --quick, which has a tenth of the steps."""
    return 1e-4 if quick and not literal else 3e-5


def prepare_synonyms(settings: Any) -> None:
    """Fetch WordNet if Meta-Aug will need it, so that a failure leaves no run folder."""
    if settings.no_synonyms:
        say("--no-synonyms: strong augmentation only swaps and deletes words.")
    elif not settings.no_augmentation:
        require_wordnet()


def single_task_accuracies(settings: TextSettings) -> dict[str, float]:
    """A_single of Eq. 13 for each task, from the runs named by --singles."""
    singles = {}
    for folder in settings.singles:
        result = read_result(folder, ("meta-aug",))
        config = result["config"]
        for key in ("encoder", "max_tokens", "labels", "train_size", "test_size", "split"):
            if getattr(settings, key) not in (None, config[key]):
                other = f"another {dashed(key)}"
                raise UserError(f"{folder} has {other}, so it cannot measure forgetting")
        if not config["only"] or ablations(config):
            raise UserError(f"{folder} is not a run of Meta-Aug with --only and no ablation")
        singles[config["only"]] = result["metrics"]["accuracy"]
    missing = sorted(set(settings.task_names()) - set(singles))
    if singles and missing:
        raise UserError(f"--singles lacks a run of {missing[0]}")
    return singles


def predict_texts(
    classify: Callable[[Sequence[str]], Tensor], texts: set[str], run: Run, phase: str
) -> dict[str, int]:
    """`classify(texts).argmax(dim=1)` for each text, in resumable batches of like length."""
    by_length = sorted(texts, key=lambda text: (len(text), text))
    answers: list[int] = []
    for _ in run.resumable(phase, math.ceil(len(texts) / TEST_BATCH), answers=answers):
        batch = by_length[len(answers) : len(answers) + TEST_BATCH]
        answers += classify(batch).argmax(dim=1).tolist()
    return dict(zip(by_length, answers, strict=True))


class TaskLog:
    """A run's `history`, with an entry for each task. Nothing else reads the hidden labels."""

    def __init__(self, truth: dict[str, int]) -> None:
        self.truth = truth
        self.history: list[Record] = []
        self.right: list[bool] = []  # which of the current task's pseudo-labels are
        self.memory_right: list[bool] = []
        self.state = {"history": self.history, "right": self.right}  # for `Run.resumable`

    def note_pseudo_labels(self, texts: list[str], labels: Tensor) -> None:
        self.right += self.against_truth(texts, labels)

    def note_memory(self, texts: list[str], labels: Tensor) -> None:
        self.memory_right = self.against_truth(texts, labels)

    def against_truth(self, texts: list[str], labels: Tensor) -> list[bool]:
        pairs = zip(texts, labels.tolist(), strict=True)
        return [self.truth[text] == label for text, label in pairs if text in self.truth]

    def end_task(self, name: str, accuracy: dict[str, float]) -> None:
        checks = {"pseudo-labels": self.right, "memory": self.memory_right}
        right = {what: round(100 * fmean(each), 1) for what, each in checks.items() if each}
        self.right.clear()
        self.history.append({"task": name, "right": right, "accuracy": accuracy})
        notes = [f"{what} {share}% right" for what, share in right.items()]
        if accuracy:
            notes.append(f"accuracy so far {fmean(accuracy.values()):.1f}")
        say(f"After {name}: {', '.join(notes) or 'nothing to test on'}")

    def finish(self, run: Run, checkpoint: object = None) -> Record:
        """Draw every task's accuracy over time, and write the result."""
        if run.home:
            curves = {number: entry["accuracy"] for number, entry in enumerate(self.history, 1)}
            plots.task_curves(run.folder / "accuracy.png", caption(run.identity), curves)
        final = self.history[-1]["accuracy"]
        metrics = {"accuracy": round(fmean(final.values()), 2)} if final else {}  # Eq. 12
        return run.finish(metrics, checkpoint, history=self.history)


def text_checkpoint(model: Any, classes: list[str], run: Run) -> dict[str, Any]:
    """Save Meta-Aug's encoder in a folder of its own, and return the rest of the model."""
    if run.home:
        model.encoder.save(run.folder / "encoder")
    weights = model.state_dict()
    rest = {name: weights[name] for name in weights if not name.startswith("encoder.")}
    return {"model": rest, "memory": model.memory, "classes": classes}


# The report


def ablations(config: dict[str, Any]) -> list[str]:
    """The flags that make this run something else than the method that it is named after."""
    switches = ("literal", "equal_steps", "no_augmentation", "no_prototype_labels", "augment")
    words = [dashed(key) for key in switches if config.get(key)]
    words += [f"--without {name}" for name in config.get("without", [])]
    strength = "none" if config.get("no_augmentation") else "strong"
    lr = usual_outer_lr(quick=config.get("quick", False), literal=config.get("literal", False))
    defaults = {"meta_augmentation": strength, "memory": 5, "inner_lr": 1e-3, "outer_lr": lr}
    for key, default in defaults.items():
        if config.get(key, default) != default:
            words.append(f"{dashed(key)} {config[key]}")
    return words


def caption(result: Record) -> str:
    """The method, with the budget and the data that its figures stand on."""
    config = result["config"]
    data = result["data"]
    method = " ".join([NAMES.get(config["method"], config["method"]), *ablations(config)])
    texts = f"{sum(data['labelled']):,} labelled"
    if config["method"] not in ("frozen", "pscl", "fscl"):
        read = sum(min(count, config.get("unlabelled", count)) for count in data["unlabelled"])
        texts += f" and {read:,} unlabelled"
    parts = [f"{method}, {config['encoder']}, {config['max_tokens']} tokens"]
    parts.append(f"{texts} texts of {data['copy']}")
    if config.get("no_synonyms"):
        parts.append("no synonyms")
    parts.append(f"{sum(data['test']):,} {config['split']} texts" if data["test"] else "not tested")
    return "; ".join(parts)


def table(result: Record) -> str:
    if not result["metrics"]:
        return caption(result)
    config = result["config"]
    rows = list(result["history"][-1]["accuracy"].items())
    rows.append(("accuracy", result["metrics"]["accuracy"]))
    suffix = f"-labels{config['labels']}" if config["labels"] else ""
    paper = published.META_AUG.get(config["method"] + suffix)
    comparable = config["split"] == "test" and ablations(config) in ([], ["--literal"])
    if paper and config["order"] and comparable:
        rows.append(("paper (BERT-base, full size)", paper[config["order"] - 1]))
    width = max(len(name) for name, _ in rows)
    return "\n".join([caption(result), *(f"{name:<{width}} {value:5.1f}" for name, value in rows)])


# Augmenting ahead


class Prefetched:
    """`augment(texts, strength, step)` with the same results, made a step early by other cores.

    Whatever is asked for at one step is ordered for the next: for that step's episode, and for
    the texts that come from the memory. `augment` must treat each text on its own.
    """

    def __init__(
        self,
        augment: Callable[[list[str], str, int], list[str]],
        episodes: Sequence[Any],
        run: Run,
        workers: int | None,
    ) -> None:
        self.augment = augment
        self.episodes = episodes
        self.ordered: dict[tuple[str, str, int], tuple[Future, int]] = {}
        self.pool = None
        if workers is None:
            workers = 0 if run.device.type == "cpu" else min(8, usable_cores() - 1)
        if workers:
            spawn = multiprocessing.get_context("spawn")
            self.pool = ProcessPoolExecutor(workers, spawn, end_with_parent)
            weakref.finalize(self, self.pool.shutdown, cancel_futures=True)

    def __call__(self, texts: list[str], strength: str, step: int) -> list[str]:
        self.ordered = {key: place for key, place in self.ordered.items() if key[2] >= step}
        self.order(texts, strength, step)
        if self.pool and step + 1 < len(self.episodes):
            self.order(self.episodes[step + 1].texts, strength, step + 1)
            if texts is not self.episodes[step].texts:
                self.order(texts, strength, step + 1)
        places = (self.ordered[text, strength, step] for text in texts)
        return [future.result()[row] for future, row in places]

    def order(self, texts: list[str], strength: str, step: int) -> None:
        new = [text for text in dict.fromkeys(texts) if (text, strength, step) not in self.ordered]
        for start in range(0, len(new), TEXTS_AN_ORDER):
            some = new[start : start + TEXTS_AN_ORDER]
            if self.pool:
                future = self.pool.submit(self.augment, some, strength, step)
            else:
                future = Future()
                future.set_result(self.augment(some, strength, step))
            for row, text in enumerate(some):
                self.ordered[text, strength, step] = future, row


def end_with_parent() -> None:
    """Without this, a worker would wait for work for ever after its run was killed."""

    def watch() -> None:
        parent = multiprocessing.parent_process()
        if parent:
            parent.join()
            os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
