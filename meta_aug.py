"""Meta-Aug: learn text classification tasks one after another, each from a few labels and much unlabelled text.

"Semi-supervised Continual Learning with Meta Self-training and Consistency Regularization" (anonymous ACL
submission). Equation and line numbers are the paper's. On our short streams, Algorithm 1 as printed does not beat no
training, so the default makes four deviations. Each is marked below, and docs/meta-aug.md has what each is worth.

    python meta_aug.py --order 1 --labels 5                    # Table 2: BERT-base, for a GPU
    python meta_aug.py --order 1 --labels 5 --quick            # about five minutes on a CPU
    python meta_aug.py --order 1 --quick --literal             # Algorithm 1 as it is printed
    python meta_aug.py --tasks jan.csv feb.csv --test test.csv # columns text,label; a blank label is unlabelled
"""

import copy
from argparse import Namespace
from collections.abc import Callable, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.random import default_rng
from torch import Tensor, nn

import common
from common import Examples, Stream, TextTask
from harness import flags, text_results, text_sets
from harness.ahead import Ahead
from harness.device import adam, choose_compute, send, usable_cores
from harness.encoder import Encoder
from harness.messages import UserError, run_command, say
from harness.runs import Run, open_run, read_result
from harness.wordnet import require_wordnet

BATCH, BATCHES = 16, 5  # an episode is m = 5 batches of 16
DEVIATIONS = ("fresh-prototypes", "own-classes", "running-mean", "prototype-head")

Layer = Callable[[Tensor], Tensor]
Augment = Callable[[Sequence[str], str], list[str]]  # texts, and "none", "weak" or "strong"


class Episode(NamedTuple):
    texts: list[str]
    labels: list[int] | None
    classes: list[int]  # those of its task. Training knows the task; a test never does
    task: int  # tells the loop when to test


# The model (section 4.1)


class Model(nn.Module):
    """The prototypical network h (encoder and projection), the linear head g, the prototypes and the memory M.

    The paper leaves open the pooling (here the mean), the activation, D, dropout (off) and the layer norm.
    """

    def __init__(self, encoder: Encoder, classes: int) -> None:
        super().__init__()
        wide, size = encoder.size, encoder.size - max(1, encoder.size // 16)  # N and D < N
        first, second = nn.Linear(wide, wide, bias=False), nn.Linear(wide, size, bias=False)
        # Start close to a rotation (tanh is nearly linear at this gain), to keep the pretrained encoder's distances.
        nn.init.orthogonal_(first.weight, gain=0.5)
        nn.init.orthogonal_(second.weight)
        self.encoder, self.projection = encoder, nn.Sequential(first, nn.Tanh(), second, nn.LayerNorm(size))
        self.head = nn.Linear(size, classes)
        self.prototypes = nn.Buffer(torch.zeros(classes, size))
        self.anchors = nn.Buffer(torch.zeros(classes, size))  # the mean of each class's memory, when last embedded
        self.counts = nn.Buffer(torch.zeros(classes))  # how many texts have been given each class
        self.memory: dict[int, list[str]] = {}

    def embed(self, texts: Sequence[str]) -> Tensor:
        return self.projection(self.encoder(texts))

    def logits(self, features: Tensor, head: nn.Module) -> Tensor:
        return head(features).masked_fill(self.counts == 0, -torch.inf)  # classes that have not come yet take no part

    def remembered(self, classes: Sequence[int] | None = None) -> tuple[list[str], Tensor]:
        """The memory's texts and labels, of these classes or of all."""
        rows = [(text, k) for k in sorted(self.memory) if classes is None or k in classes for text in self.memory[k]]
        return [text for text, _ in rows], send(np.array([k for _, k in rows], np.int64), self.counts.device)


# Prototypes and memory (section 4.2)


def class_means(features: Tensor, labels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The classes that occur (K,), the mean of each (K, D), and their sizes (K,)."""
    classes, rows, sizes = labels.unique(return_inverse=True, return_counts=True)
    members = (rows == torch.arange(len(classes), device=rows.device)[:, None]).to(features)  # (K, N)
    return classes, members @ features / sizes[:, None], sizes


def drift(model: Model, stored: Tensor, labels: Tensor) -> Tensor:
    """How far each class has moved (classes, D) since its memory was last embedded. `stored` are the new embeddings."""
    classes, means, _ = class_means(stored, labels)
    return torch.zeros_like(model.anchors).index_put((classes,), means - model.anchors[classes])


def pseudo_labels(model: Model, features: Tensor, classes: list[int], *, by_prototype: bool) -> Tensor:
    """Line 8: the nearest prototype among `classes`. The ablation of Table 4 asks the head instead."""
    scores = -torch.cdist(features, model.prototypes) if by_prototype else model.head(features)
    allowed = send(np.array(classes), features.device)
    return allowed[scores[:, allowed].argmax(dim=1)]


def select_memory(model: Model, texts: list[str], features: Tensor, labels: Tensor, size: int) -> None:
    """Lines 12 and 14: of the texts with each label, keep the `size` nearest to its prototype. Note their mean."""
    label_of, nearest_first = labels.tolist(), (features - model.prototypes[labels]).norm(dim=1).argsort(stable=True)
    kept: dict[int, dict[str, int]] = {label: {} for label in label_of}
    for row in nearest_first.tolist():
        if len(kept[label_of[row]]) < size:
            kept[label_of[row]].setdefault(texts[row], row)  # a text that comes twice takes one place
    model.memory.update({label: list(rows) for label, rows in kept.items()})
    chosen = [row for rows in kept.values() for row in rows.values()]
    classes, means, _ = class_means(features[chosen], labels[chosen])
    model.anchors[classes] = means


def set_rows(head: nn.Linear, prototypes: Tensor, classes: list[int]) -> None:
    """Set these classes' rows so that the head answers the nearest prototype (as in Triantafillou et al. 2020)."""
    sharpness = 64 / head.in_features  # a feature's squared length is D, so a logit is about 64 times a cosine
    head.weight.data[classes] = sharpness * prototypes[classes]
    head.bias.data[classes] = -sharpness * prototypes[classes].square().sum(dim=1) / 2


# The two loops (section 4.4)


def inner_loss(
    logits: Layer, y: Tensor, plain: Tensor, weak: Tensor | None = None, strong: Tensor | None = None
) -> Tensor:
    """The loss of one batch, from the features of its texts and of their augmented views."""
    loss = F.cross_entropy(logits(plain), y)
    if weak is None:
        return loss  # Eq. 11, and Eq. 4 or 6 without augmentation
    if strong is None:
        return loss + F.cross_entropy(logits(weak), y)  # Eq. 4, labelled
    return loss + F.cross_entropy(logits(strong), logits(weak).argmax(dim=1))  # Eq. 6, unlabelled


@torch.enable_grad()
def inner_loop(model: Model, head: nn.Linear, labels: Tensor, views: Sequence[Tensor], inner_lr: float) -> nn.Linear:
    """Eq. 7: a copy of `head` after one SGD step on each batch. The features carry no graph, so h stays as it is."""
    head = copy.deepcopy(head)
    for batch in zip(*(tensor.split(BATCH) for tensor in (labels, *views)), strict=True):
        grads = torch.autograd.grad(inner_loss(partial(model.logits, head=head), *batch), list(head.parameters()))
        for parameter, grad in zip(head.parameters(), grads, strict=True):
            parameter.data -= inner_lr * grad
    return head


def outer_gradient(model: Model, adapted: nn.Linear, texts: list[str], labels: Tensor) -> Tensor:
    """Eq. 9's loss, leaving its first-order gradient (Eq. 10) in the model. It is summed in pieces, to save memory."""
    model.zero_grad()
    adapted.zero_grad()
    total = model.counts.new_zeros(())
    for rows, vectors in model.encoder.pieces(texts):
        logits = model.logits(model.projection(vectors), adapted)
        loss = F.cross_entropy(logits, labels[send(rows, labels.device)], reduction="sum") / len(texts)
        loss.backward()
        total += loss.detach()
    model.head.weight.grad, model.head.bias.grad = adapted.weight.grad, adapted.bias.grad
    return total


@torch.no_grad()
def learn_from(model: Model, episode: Episode, augment: Augment, args: Namespace) -> tuple[nn.Linear, Tensor]:
    """Lines 3 to 14 of Algorithm 1. Returns the adapted head, and the labels that the episode's texts were given."""
    # Deviation (own-classes): the paper labels among all prototypes, and old classes then swallow a new task's texts.
    if "own-classes" in args.deviations and episode.classes:  # a task without labels has no classes of its own
        classes = episode.classes
    else:
        classes = sorted({*model.memory, *episode.classes})
    stored_texts, stored_labels = model.remembered(classes)
    kinds = [] if args.no_augmentation else ["weak"] if episode.labels else ["weak", "strong"]
    texts = episode.texts + [text for kind in kinds for text in augment(episode.texts, kind)]
    embedded, stored = model.embed(texts + stored_texts).split([len(texts), len(stored_texts)])
    views = embedded.chunk(1 + len(kinds))

    if "fresh-prototypes" in args.deviations:  # Deviation: a prototype made before an outer step is stale after it.
        model.prototypes.add_(drift(model, stored, stored_labels))
    if episode.labels:
        labels = send(np.array(episode.labels), stored.device)
    else:
        labels = pseudo_labels(model, views[0], classes, by_prototype=not args.no_prototype_labels)

    given, means, sizes = class_means(views[0], labels)
    model.counts[given] += sizes
    if "running-mean" in args.deviations:
        # Deviation: a prototype is the mean of every text given its label, truly or not. The paper's is of five.
        model.prototypes[given] += (means - model.prototypes[given]) * (sizes / model.counts[given])[:, None]
    elif episode.labels:
        model.prototypes[given] = means  # line 6
    if "prototype-head" in args.deviations:
        # Deviation: these classes' rows of the head are overwritten. At the paper's rates a head learns too slowly.
        set_rows(model.head, model.prototypes, classes)
    adapted = inner_loop(model, model.head, labels, views, args.inner_lr)  # lines 5 and 9

    candidates = episode.texts + stored_texts, torch.cat([views[0], stored]), torch.cat([labels, stored_labels])
    select_memory(model, *candidates, args.memory)
    if "running-mean" not in args.deviations:
        model.prototypes.copy_(model.anchors)  # line 13: the mean of the texts just selected
    return adapted, labels


def outer_step(model: Model, adapted: nn.Linear, optimiser: Any, augment: Augment, args: Namespace) -> Tensor:
    """Lines 16 and 17: one Adam step on the whole memory, augmented."""
    texts, labels = model.remembered()
    loss = outer_gradient(model, adapted, augment(texts, args.meta_augmentation), labels)
    optimiser.step()
    return loss


# Meta-inference (section 4.5)


@torch.no_grad()
def classifier(model: Model, args: Namespace) -> Callable[[Sequence[str]], Tensor]:
    """Eq. 11: tune a copy of the head on m batches of the memory. Returns a function from texts alone to logits."""
    texts, labels = model.remembered()
    stored, head = model.embed(texts), copy.deepcopy(model.head)
    if "prototype-head" in args.deviations:  # Deviation: Eq. 11 starts from the prototypes, not from the trained head.
        moved = drift(model, stored, labels) if "fresh-prototypes" in args.deviations else 0
        set_rows(head, model.prototypes + moved, sorted(model.memory))
    order = default_rng(args.seed).permutation(len(texts))
    rows = send(np.resize(order, BATCH * BATCHES), labels.device)  # a small memory is gone through more than once
    head = inner_loop(model, head, labels[rows], [stored[rows]], args.inner_lr)
    return torch.no_grad()(lambda texts: model.logits(model.embed(texts), head))


# Training and evaluation


def episodes_of(task: TextTask, number: int) -> list[Episode]:
    """A task opens with its labelled texts, and the unlabelled ones follow. Each is seen once."""
    size, episodes, classes = BATCH * BATCHES, [], sorted({label for _, label in task.labelled})
    for start in range(0, len(task.labelled), size):
        texts, labels = zip(*task.labelled[start : start + size], strict=True)
        episodes.append(Episode(list(texts), list(labels), sorted(set(labels)), number))
    starts = range(0, len(task.unlabelled), size)
    return episodes + [Episode(task.unlabelled[start : start + size], None, classes, number) for start in starts]


def all_episodes(stream: Stream) -> list[Episode]:
    return [episode for number, task in enumerate(stream.tasks) for episode in episodes_of(task, number)]


class Augmenter:
    """The augmentations of step `step`. With workers, the next step's are made while the GPU is busy with this one."""

    def __init__(self, args: Namespace) -> None:
        strong = ("swap", "delete") if args.no_synonyms else ("synonym", "swap", "delete")
        self.actions, self.args, self.step = {"none": (), "weak": ("swap",), "strong": strong}, args, 0
        self.ahead = Ahead(common.augment_text, args.workers)

    def calls(self, texts: Sequence[str], kind: str, step: int) -> list[tuple[str, tuple[str, ...], Any]]:
        words = self.args.max_tokens  # the encoder reads no more than this, and edits past it would be wasted
        short = [" ".join(text.split(maxsplit=words)[:words]) for text in texts]
        return [(text, self.actions[kind], (step, self.args.seed, kind)) for text in short]

    def __call__(self, texts: Sequence[str], kind: str) -> list[str]:
        return [self.ahead(*call) for call in self.calls(texts, kind, self.step)]

    def prepare(self, upcoming: Episode, memory: list[str]) -> None:
        self.ahead.keep_only(lambda text, actions, seed: seed[0] >= self.step)
        if not self.args.no_augmentation:
            # Any upcoming text may enter the memory, and would need the outer loop's augmentation at once.
            for kind in {"weak", "weak" if upcoming.labels else "strong", self.args.meta_augmentation}:
                self.ahead.announce(self.calls(upcoming.texts, kind, self.step + 1))
            self.ahead.announce(self.calls(memory, self.args.meta_augmentation, self.step + 1))


def train(model: Model, episodes: list[Episode], stream: Stream, args: Namespace, run: Run) -> list[dict[str, Any]]:
    """Algorithm 1, with a test after each task. Returns the log of each task."""
    optimiser, augment = adam(model.parameters(), args.outer_lr), Augmenter(args)
    history: list[dict[str, Any]] = []
    right: list[bool] = []  # of the current task's pseudo-labels
    state = {"model": model, "memory": model.memory, "optimiser": optimiser, "history": history, "right": right}
    with closing(augment.ahead):
        for step in run.steps("train", len(episodes), **state):
            augment.step, episode, upcoming = step, episodes[step], episodes[step + 1 : step + 2]
            adapted, labels = learn_from(model, episode, augment, args)
            if upcoming:
                augment.prepare(upcoming[0], model.remembered()[0])
            run.log(outer_step(model, adapted, optimiser, augment, args))

            if not episode.labels:
                right += against_truth(episode.texts, labels, stream)
            if not upcoming or upcoming[0].task != episode.task:
                shares = {"pseudo-labels": right, "memory": against_truth(*model.remembered(), stream)}
                history.append(test_after(episode.task, classifier(model, args), stream, run, shares))
                right.clear()
    return history


def against_truth(texts: list[str], labels: Tensor, stream: Stream) -> list[bool]:
    """Which labels are right. Nothing but the log reads the hidden labels."""
    pairs = zip(texts, labels.tolist(), strict=True)
    return [stream.truth[text] == label for text, label in pairs if text in stream.truth]


def evaluate(classify: Callable[[Sequence[str]], Tensor], tests: dict[str, Examples], run: Run, phase: str) -> dict:
    """The accuracy on each test set. Their texts are pooled, so the classifier cannot know a text's task."""
    texts = sorted({text for rows in tests.values() for text, _ in rows}, key=lambda text: (len(text), text))
    answers: list[int] = []
    for chunk in run.steps(phase, -(-len(texts) // 128), answers=answers):
        answers += classify(texts[128 * chunk : 128 * (chunk + 1)]).argmax(dim=1).tolist()
    answer = dict(zip(texts, answers, strict=True))
    return {
        name: round(common.macro_accuracy([answer[text] for text, _ in rows], [label for _, label in rows]), 2)
        for name, rows in tests.items()
    }


def test_after(task: int, classify: Callable, stream: Stream, run: Run, shares: dict[str, list[bool]]) -> dict:
    """One task's entry in the log: the `shares` that were right, and the accuracy on every task so far."""
    tests = list(stream.tests.items())[: task + 1 if len(stream.tests) == len(stream.tasks) else None]
    accuracy = evaluate(classify, dict(tests), run, f"test {task + 1}")
    right = {what: round(100 * float(np.mean(values)), 1) for what, values in shares.items() if values}
    notes = [f"{what} {share}% right" for what, share in right.items()]
    notes += [f"accuracy so far {common.average_accuracy(accuracy):.1f}"] if accuracy else []
    say(f"After {stream.tasks[task].name}: {', '.join(notes) or 'nothing to test on'}")
    return {"task": stream.tasks[task].name, "right": right, "accuracy": accuracy}


# The experiment, which baselines.py shares

BERT, SMALL_ENCODER = "google-bert/bert-base-uncased", "sentence-transformers/paraphrase-MiniLM-L3-v2"


def add_data_flags(parser: flags.Parser, encoder: str = f"paper: {BERT}") -> None:
    group = parser.add_argument_group("data and encoder")
    source, add = group.add_mutually_exclusive_group().add_argument, group.add_argument
    source("--order", type=int, choices=common.ORDERS, help="of the five datasets (Table 1; default: 1)")
    source("--only", choices=text_sets.DATASETS, help="a single task, for A_single of Eq. 13")
    source("--docstrings", action="store_true", help="three built-in tasks, made of installed libraries' docstrings")
    source("--tasks", type=Path, nargs="+", metavar="CSV", help="your own tasks, in order")
    add(
        "--test", type=Path, nargs="+", metavar="CSV", help="for --tasks. With one a task, each counts from its task on"
    )
    add("--text-columns", nargs="+", default=["text"], metavar="NAME", help="of your files, joined (default: text)")
    add("--label-column", default="label", metavar="NAME", help="of your files (default: label)")
    add("--labels", type=flags.at_least(1), help="labelled texts a class (paper: 1 and 5; default: 5)")
    add("--train-size", type=flags.at_least(1), help="texts a task, labelled and not (paper: 11500; Fig. 2)")
    add("--test-size", type=flags.at_least(1), help="test texts a task (paper: 7600)")
    add("--split", choices=["test", "validation"], default="test", help="use validation while you choose settings")
    add("--encoder", help=f"a Hugging Face name or a folder ({encoder})")
    add("--max-tokens", type=flags.at_least(4), help="read of each text (paper: 200)")
    add("--quick", action="store_true", help="a 3-layer encoder, 32 tokens, and both sizes 1000")
    add("--singles", type=Path, nargs="+", metavar="RUN", help="a finished --only run for each task: print forgetting")


def add_training_flags(parser: flags.Parser) -> None:
    add = parser.add_argument_group("training").add_argument
    add("--inner-lr", type=flags.positive, default=1e-3, help="alpha (paper: 1e-3)")
    add("--outer-lr", type=flags.not_negative, default=3e-5, help="beta (paper: 3e-5)")
    add("--memory", type=flags.at_least(1), default=5, help="N_select, texts kept a class (paper: 5; Fig. 3)")
    add("--literal", action="store_true", help="Algorithm 1 with none of our deviations")
    add("--without", choices=DEVIATIONS, nargs="+", default=[], metavar="NAME", help=", ".join(DEVIATIONS))
    add("--separate-classes", action="store_true", help="each of --tasks holds only the classes that it has labels for")
    add("--no-augmentation", action="store_true", help="in neither loop (Table 4)")
    add("--no-prototype-labels", action="store_true", help="pseudo-labels from the head (Table 4)")
    add("--meta-augmentation", choices=["none", "weak", "strong"], help="in Eq. 9 (Table 5; default: strong)")
    add("--no-synonyms", action="store_true", help="strong augmentation without WordNet")
    add("--no-model", action="store_true", default=None, help="keep the scores alone: BERT-base takes 440 MB")
    add("--workers", type=flags.at_least(0), help="processes that augment ahead (default: up to 8 with a GPU, else 0)")


def load_stream(args: Namespace) -> Stream:
    if args.quick:
        flags.fill(args, encoder=SMALL_ENCODER, max_tokens=32)
    flags.fill(args, encoder=BERT, max_tokens=200)
    if args.tasks:
        flags.refuse(args, ["labels", "train_size", "test_size", "split"], "with --tasks")
        return common.load_files(args.tasks, args.test or [], args.text_columns, args.label_column, args.seed)
    flags.refuse(args, ["test", "text_columns", "label_column"], "without --tasks")
    if args.quick:
        flags.fill(args, train_size=1000, test_size=1000)
    flags.fill(args, train_size=common.TRAIN_ROWS, test_size=common.TEST_ROWS)
    if args.method != "fscl":
        flags.fill(args, labels=5)
    if args.docstrings:
        flags.refuse(args, ["split"], "with --docstrings")
        return common.load_benchmark(list(text_sets.DOCSTRINGS), args)
    if not args.only:
        flags.fill(args, order=1)
    return common.load_benchmark([args.only] if args.only else common.ORDERS[args.order], args)


def settle_training_flags(args: Namespace) -> None:
    if args.literal:
        flags.refuse(args, ["without", "separate_classes"], "with --literal")
    if not args.tasks:
        flags.refuse(args, ["separate_classes"], "without --tasks")
    elif "own-classes" in args.without:
        flags.refuse(args, ["without"], "on own-classes with --tasks, where only --separate-classes turns it on")
    # In a user's files old classes come back without new labels, so there a text may belong to any known class.
    mixed = ["own-classes"] if args.tasks and not args.separate_classes else []
    left_out = DEVIATIONS if args.literal else [*args.without, *mixed]
    args.deviations = [name for name in DEVIATIONS if name not in left_out]
    if args.no_augmentation:
        flags.refuse(args, ["meta_augmentation", "no_synonyms", "workers"], "with --no-augmentation")
    flags.fill(args, meta_augmentation="none" if args.no_augmentation else "strong")
    if args.no_synonyms:
        say("--no-synonyms: strong augmentation only swaps and deletes words.")
    elif not args.no_augmentation:
        require_wordnet()


def single_task_accuracies(args: Namespace, stream: Stream) -> dict[str, float]:
    """A_single of Eq. 13 for each task, from the runs named by --singles."""
    single = {}
    for folder in args.singles or []:
        result = read_result(folder, ("meta-aug",))
        for key in ("encoder", "max_tokens", "labels", "train_size", "test_size", "split"):
            if getattr(args, key) not in (None, result["config"][key]):
                raise UserError(f"{folder} has another --{key.replace('_', '-')}, so it cannot measure forgetting")
        if not result["config"]["only"] or text_results.ablations(result["config"]):
            raise UserError(f"{folder} is not a run of Meta-Aug with --only and no ablation")
        single[result["config"]["only"]] = result["metrics"]["accuracy"]
    if args.singles and (missing := sorted(set(stream.tests) - set(single))):
        raise UserError(f"--singles lacks a run of {missing[0]}")
    return single


Learn = Callable[[Encoder, Stream, Run], tuple[list[dict[str, Any]], object]]  # returns the log and a checkpoint


def experiment(args: Namespace, script: str, learn: Learn) -> dict[str, Any]:
    compute, stream = choose_compute(args.device, args.precision), load_stream(args)
    single, encoder = single_task_accuracies(args, stream), Encoder(args.encoder, args.max_tokens, compute)
    with open_run(args, script, stream.about | {"encoder": encoder.digest()}, compute) as run:
        if not (result := run.result):
            history, checkpoint = learn(encoder, stream, run)
            text_results.draw(run.identity | {"history": history}, run.folder)
            final = history[-1]["accuracy"]
            metrics = {"accuracy": round(common.average_accuracy(final), 2)} if final else {}
            result = run.finish(metrics, checkpoint, history=history)
    print(text_results.table(result))
    if single:
        lost = common.forgetting(single, result["history"][-1]["accuracy"])
        print(f"forgetting {lost:.1f} (Eq. 13), or {lost / len(stream.tests):.1f} a task (Table 3)")
    return result


def meta_learn(args: Namespace, script: str, plan: Callable[[Stream], list[Episode]]) -> dict[str, Any]:
    """Run Algorithm 1 on the episodes that `plan` makes of the stream."""
    settle_training_flags(args)

    def learn(encoder: Encoder, stream: Stream, run: Run) -> tuple[list[dict[str, Any]], object]:
        flags.fill(args, workers=0 if run.compute.device.type == "cpu" else min(8, usable_cores() - 1))
        torch.manual_seed(args.seed)
        model = Model(encoder, len(stream.classes)).to(run.compute.device)
        history = train(model, plan(stream), stream, args, run)
        if args.no_model:
            return history, None
        encoder.save(run.folder / "encoder")
        weights = {key: value for key, value in model.state_dict().items() if not key.startswith("encoder.")}
        return history, {"model": weights, "memory": model.memory, "classes": stream.classes}

    return experiment(args, script, learn)


def main(argv: list[str]) -> dict[str, Any]:
    parser = flags.Parser("meta-aug", __doc__)
    add_data_flags(parser)
    add_training_flags(parser)
    args = parser.read(argv)
    args.method = "meta-aug"
    return meta_learn(args, __file__, all_episodes)


if __name__ == "__main__":
    run_command(main)
