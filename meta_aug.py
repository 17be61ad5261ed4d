"""Meta-Aug: learn text tasks one after another, each from a few labels and many unlabelled texts.

"Semi-supervised Continual Learning with Meta Self-training and Consistency Regularization"
(anonymous ACL submission). Equation numbers are the paper's, and line numbers Algorithm 1's.

Each class has a prototype, and an unlabelled text takes the label of the nearest one. An inner
loop fits a copy of the head to the new texts. An outer step then trains the whole network so that
this copy is still right on a small memory of every class, which is augmented against overfitting.
At the sizes that a CPU can run, the printed algorithm does not beat no training, so the default
deviates from it. To follow the paper's method, read every `settings.uses(...)` as False. The
deviations are defined below `train`, and docs/meta-aug.md has what each is worth.

    python meta_aug.py --order 1 --labels 5                    # Table 2's setting, for a GPU
    python meta_aug.py --order 1 --labels 5 --quick            # a few minutes on a CPU
    python meta_aug.py --order 1 --quick --literal             # Algorithm 1 as it is printed
    python meta_aug.py --tasks jan.csv feb.csv --test test.csv # text,label; a label may be blank
"""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.random import default_rng
from torch import Tensor, nn
from torch.optim import Optimizer

import common
import harness
from common import Classify, Examples, Stream, TextTask
from harness import Encoder, Record, Run, TaskLog, flag

BATCH_SIZE = 16
EPISODE_SIZE = 5 * BATCH_SIZE  # m = 5 batches. The paper gives no m, so this is OML-ER's
DEVIATIONS = (
    "own-classes",
    "fresh-prototypes",
    "running-mean",
    "prototype-head",
    "true-labels",
    "sure-texts",
    "stay-near",
    "equal-lengths",
)


@dataclass(frozen=True)
class Settings(harness.TextSettings):
    """Training. The default numbers are the paper's.

    So are the inherited ones: 5 `labels` a class, 11,500 texts a task, and BERT-base as the
    `encoder` of each text's first 200 tokens (`max_tokens`). `flag(default, help)` also makes a
    command-line flag: `least` is its lowest value, and `recorded` puts it in the run's record.
    """

    method: str = "meta-aug"
    inner_lr: float = flag(1e-3, "alpha of Eq. 7")
    outer_lr: float = flag(3e-5, "beta of Eq. 10; --quick has 1e-4", least=0)
    memory: int = flag(5, "N_select, the texts kept of each class (Fig. 3)")
    meta_augmentation: Literal["none", "weak", "strong"] = flag("strong", "in Eq. 9 (Table 5)")
    no_augmentation: bool = flag(False, "augment in neither loop (Table 4)")
    no_prototype_labels: bool = flag(False, "pseudo-label with the head (Table 4)")
    no_synonyms: bool = flag(False, "strong augmentation without WordNet")
    literal: bool = flag(False, "Algorithm 1 with none of our deviations")
    without: tuple[str, ...] = flag((), "leave out these deviations", choices=DEVIATIONS)
    separate_classes: bool = flag(False, "a --tasks file has only the classes labelled in it")
    no_model: bool = flag(False, "keep the scores alone: BERT-base takes 440 MB")
    workers: int | None = flag(
        None, "processes that augment ahead (default: up to 8 with a GPU)", least=0, recorded=False
    )

    def uses(self, deviation: str) -> bool:
        if deviation == "own-classes" and self.tasks and not self.separate_classes:
            return False  # in a user's files, old classes may come back without new labels
        return not self.literal and deviation not in self.without


# The model (section 4.1)


class Model(nn.Module):
    """The prototypical network h, the linear head g, a prototype for each class, and the memory M.

    The paper leaves open the pooling (here the mean), the activation, D and the layer norm.
    The encoder's dropout is always off.
    """

    def __init__(self, encoder: Encoder, classes: int) -> None:
        super().__init__()
        size = encoder.size - max(1, encoder.size // 16)  # D: section 4.2 only asks that it be less
        hidden = nn.Linear(encoder.size, encoder.size, bias=False)
        output = nn.Linear(encoder.size, size, bias=False)
        # Start near a rotation, to keep the encoder's distances. At this gain tanh is near linear,
        # and the layer norm restores the scale.
        nn.init.orthogonal_(hidden.weight, gain=0.5)
        nn.init.orthogonal_(output.weight)
        self.encoder = encoder
        self.projection = nn.Sequential(hidden, nn.Tanh(), output, nn.LayerNorm(size))
        self.head = nn.Linear(size, classes)
        self.prototypes = nn.Buffer(torch.zeros(classes, size))
        self.counts = nn.Buffer(torch.zeros(classes))  # how many texts have been given each label
        self.anchors = nn.Buffer(torch.zeros(classes, size))  # for a deviation: see `drift`
        self.memory: dict[int, list[str]] = {}  # the stored texts of each class

    def embed(self, texts: Sequence[str]) -> Tensor:
        """h: the features (N, D) of N texts."""
        return self.projection(self.encoder(texts))

    def weights_of_h(self) -> list[nn.Parameter]:
        return [*self.encoder.parameters(), *self.projection.parameters()]

    def logits(self, features: Tensor, head: nn.Module) -> Tensor:
        """g or a copy of it: (N, D) -> (N, classes)."""
        # The paper is silent on this: a class that has not come yet cannot win.
        return head(features).masked_fill(self.counts == 0, -torch.inf)

    def read_memory(self, classes: list[int] | None = None) -> tuple[list[str], Tensor]:
        """The stored texts and their labels, of these classes or of all."""
        chosen = [label for label in sorted(self.memory) if classes is None or label in classes]
        texts = [*self.memory[label] for label in chosen]
        labels = [label for label in chosen for _ in self.memory[label]]
        return texts, self.tensor(labels)

    def tensor(self, numbers: Sequence[int]) -> Tensor:
        return harness.to_device(np.array(numbers, np.int64), self.counts.device)


class Episode(NamedTuple):
    """D_train of line 2: m batches from one task, either all labelled or all unlabelled."""

    texts: list[str]
    labels: list[int] | None
    classes: list[int]  # those among its labels, or else its task's. A test is never told these
    task: int


class Embedded(NamedTuple):
    texts: list[str]
    features: Tensor  # (N, D)
    labels: Tensor  # (N,) true labels or pseudo-labels


# Prototypes and memory (section 4.2)


def class_means(examples: Embedded) -> tuple[Tensor, Tensor]:
    """The C classes that occur, and the mean of each one's features (C, D)."""
    classes = examples.labels.unique()
    members = (classes[:, None] == examples.labels).float()  # (C, N)
    return classes, members @ examples.features / members.sum(dim=1, keepdim=True)


def compute_prototypes(model: Model, examples: Embedded) -> None:
    classes, means = class_means(examples)
    model.prototypes[classes] = means


def pseudo_labels(model: Model, features: Tensor, classes: list[int], settings: Settings) -> Tensor:
    """For each text, the one of `classes` whose prototype is nearest."""
    if settings.no_prototype_labels:
        scores = model.head(features)  # under prototype-head, this just echoes the prototypes
    else:
        scores = -torch.cdist(features, model.prototypes)  # (N, all classes)
    allowed = model.tensor(classes)
    return allowed[scores[:, allowed].argmax(dim=1)]


def select_nearest(
    model: Model, new: Embedded, stored: Embedded, count: int, first: set[tuple[str, int]]
) -> Embedded:
    """Of the new and stored texts with each label, the `count` nearest to its prototype.

    The examples in `first` go ahead of all others. In the paper there are none.
    """
    texts = new.texts + stored.texts
    features = torch.cat([new.features, stored.features])
    labels = torch.cat([new.labels, stored.labels])
    distances = (features - model.prototypes[labels]).norm(dim=1)
    label_of = labels.tolist()
    ranking = distances.argsort(stable=True).tolist()
    ranking.sort(key=lambda row: (texts[row], label_of[row]) not in first)
    kept: dict[int, dict[str, int]] = {label: {} for label in label_of}  # label -> text -> row
    for row in ranking:
        of_class = kept[label_of[row]]
        if len(of_class) < count:
            of_class.setdefault(texts[row], row)  # a text that comes twice takes one place
    rows = [row for of_class in kept.values() for row in of_class.values()]
    return Embedded([texts[row] for row in rows], features[rows], labels[rows])


def update_memory(model: Model, selected: Embedded) -> None:
    """The selected texts replace the stored ones of their classes."""
    by_class: dict[int, list[str]] = {}
    for text, label in zip(selected.texts, selected.labels.tolist(), strict=True):
        by_class.setdefault(label, []).append(text)
    model.memory.update(by_class)


# Augmentation and the two loops (sections 4.3 and 4.4)

Augment = Callable[[list[str], str, int], list[str]]  # texts, a strength, and the step as a seed


def augmenter(settings: Settings) -> Augment:
    """Weak augmentation swaps words. Strong also puts in synonyms, and deletes words."""
    strong = ("swap", "delete") if settings.no_synonyms else ("synonym", "swap", "delete")
    edits = {"none": (), "weak": ("swap",), "strong": strong}
    if settings.no_augmentation:
        edits = dict.fromkeys(edits, ())
    return partial(common.augment_texts, edits=edits, words=settings.max_tokens, seed=settings.seed)


def views_of(episode: Episode, augment: Augment, step: int, settings: Settings) -> list[list[str]]:
    """The texts as they are, then weakly augmented, and if unlabelled also strongly."""
    if settings.no_augmentation:
        return [episode.texts]
    strengths = ["weak"] if episode.labels else ["weak", "strong"]
    return [episode.texts, *(augment(episode.texts, strength, step) for strength in strengths)]


@torch.no_grad()
def embed_lists(model: Model, lists: list[list[str]]) -> list[Tensor]:
    """The features of each list of texts, in one pass. The inner loop leaves h alone: no graph."""
    features = model.embed([*texts for texts in lists])
    return list(features.split([len(texts) for texts in lists]))


def inner_loss(
    labels: Tensor, plain: Tensor, weak: Tensor | None = None, strong: Tensor | None = None
) -> Tensor:
    """The loss of one batch, from the logits (16, classes) of each view of its texts."""
    loss = F.cross_entropy(plain, labels)
    if weak is None:
        return loss  # Eq. 11, and Eq. 4 or 6 without augmentation
    if strong is None:
        return loss + F.cross_entropy(weak, labels)  # Eq. 4
    return loss + F.cross_entropy(strong, weak.argmax(dim=1))  # Eq. 6, over all classes so far


@torch.enable_grad()
def inner_loop(
    model: Model, head: nn.Linear, views: list[Tensor], labels: Tensor, lr: float
) -> nn.Linear:
    """Eq. 7: a copy of `head` after one SGD step on each batch of the views' features."""
    adapted = copy.deepcopy(head)
    optimiser = torch.optim.SGD(adapted.parameters(), lr)
    for start in range(0, len(labels), BATCH_SIZE):
        batch = slice(start, start + BATCH_SIZE)
        logits = [model.logits(features[batch], adapted) for features in views]
        inner_loss(labels[batch], *logits).backward()
        optimiser.step()
        optimiser.zero_grad()  # last, so that `outer_step` gets a copy with no gradient
    return adapted


def outer_step(
    model: Model, adapted: nn.Linear, query: list[str], labels: Tensor, optimiser: Optimizer
) -> Tensor:
    """Eq. 10: one step of h and g, so that the adapted head does better on the query."""

    def query_loss(texts: list[str], labels: Tensor) -> Tensor:
        return F.cross_entropy(model.logits(model.embed(texts), adapted), labels)  # Eq. 9

    optimiser.zero_grad()
    # The same as query_loss(query, labels).backward(), a few texts at a time to save memory.
    loss = model.encoder.backward_in_pieces(query_loss, query, labels)
    for original, copied in zip(model.head.parameters(), adapted.parameters(), strict=True):
        original.grad = copied.grad  # first order: the head takes the gradient of its adapted copy
    optimiser.step()
    return loss


# Algorithm 1


def train(
    model: Model,
    episodes: list[Episode],
    settings: Settings,
    run: Run,
    after_step: Callable[[int, Tensor], None] = lambda step, labels: None,
    **saved: Any,
) -> None:
    """One pass over the episodes. `saved` is what `after_step` needs back if the run resumes."""
    optimiser = harness.adam(model.parameters(), settings.outer_lr)  # torch's, fused
    # Prefetched is only for speed: other cores augment the likely texts a step early.
    augment = harness.Prefetched(augmenter(settings), episodes, run, settings.workers)
    saved |= {"model": model, "optimiser": optimiser}
    saved["memory"] = model.memory  # texts are not in a state_dict
    protected = labelled_examples(episodes) if settings.uses("true-labels") else set()
    if settings.uses("stay-near"):
        first_weights = [weight.detach().clone() for weight in model.weights_of_h()]

    # This is range(len(episodes)). It also saves `saved`, and restores it in a resumed run.
    for step in run.resumable("train", len(episodes), **saved):  # lines 1 and 18-21
        episode = episodes[step]  # line 2
        classes = sorted({*model.memory, *episode.classes})  # those that this step refreshes
        if settings.uses("own-classes"):
            classes = own_classes(episode, classes)
        stored_texts, stored_labels = model.read_memory(classes)
        view_texts = views_of(episode, augment, step, settings)  # plain first, then augmented
        *views, stored_features = embed_lists(model, [*view_texts, stored_texts])  # each (N, D)
        plain = views[0]
        stored = Embedded(stored_texts, stored_features, stored_labels)
        if settings.uses("fresh-prototypes"):
            model.prototypes.add_(drift(model, stored))

        # The inner loop. Line 6 is moved ahead of line 5, which only prototype-head notices.
        if episode.labels:  # line 4
            labels = model.tensor(episode.labels)
        else:  # line 7
            labels = pseudo_labels(model, plain, classes, settings)  # line 8
        new = Embedded(episode.texts, plain, labels)
        # The counts unmask a new class in `logits`, and the running mean divides by them.
        model.counts.add_(labels.bincount(minlength=len(model.counts)))
        if settings.uses("running-mean"):
            add_to_running_means(model, new)
        elif episode.labels:
            compute_prototypes(model, new)  # line 6
        if settings.uses("prototype-head"):
            set_head(model.head, model.prototypes, SOFT)
        adapted = inner_loop(model, model.head, views, labels, settings.inner_lr)  # lines 5 and 9

        # Memory sample selection
        selected = select_nearest(model, new, stored, settings.memory, protected)  # line 12
        if not settings.uses("running-mean"):
            compute_prototypes(model, selected)  # line 13
        update_memory(model, selected)  # line 14
        if settings.uses("fresh-prototypes"):
            set_anchors(model, selected)

        # The outer loop
        query, query_labels = model.read_memory()  # line 16
        if settings.uses("sure-texts"):
            sure = surest(model, adapted, new)
            query += sure.texts
            query_labels = torch.cat([query_labels, sure.labels])
        if settings.outer_lr > 0:  # 0 gives our control, which has no outer step
            query = augment(query, settings.meta_augmentation, step)  # the A(x) of Eq. 9
            run.log(outer_step(model, adapted, query, query_labels, optimiser))  # line 17
            if settings.uses("stay-near"):
                pull_back(model, first_weights, settings.outer_lr)
        after_step(step, labels)


# Deviations from the paper. --without NAME leaves one out, and --literal all of them.

SHARP = 64  # what prototype-head multiplies its scores by in a test
SOFT = 16  # and in training, where SHARP would leave an outer loss near 0, which teaches nothing
REACH = 1e-3  # how far stay-near lets a weight go


def own_classes(episode: Episode, all_classes: list[int]) -> list[int]:
    """own-classes: label a text among its task's classes, or old classes swallow a new task.

    Only those classes' prototypes and memory are then refreshed in the step. `load_stream` sees
    to it that no two tasks share a class: Amazon's texts are far from Yelp's five prototypes.
    """
    return episode.classes or all_classes  # a task without labels has none of its own


def drift(model: Model, stored: Embedded) -> Tensor:
    """fresh-prototypes: how far to move each prototype (classes, D), as h has changed under it.

    That is as far as the mean of its stored texts has moved from where `set_anchors` left it.
    """
    classes, means = class_means(stored)
    moved = torch.zeros_like(model.prototypes)
    moved[classes] = means - model.anchors[classes]
    return moved


def set_anchors(model: Model, selected: Embedded) -> None:
    classes, means = class_means(selected)
    model.anchors[classes] = means


def add_to_running_means(model: Model, new: Embedded) -> None:
    """running-mean: a prototype is the mean of all texts given its label, not of the stored 5."""
    classes, means = class_means(new)
    new_share = new.labels.bincount()[classes] / model.counts[classes]  # (C,) of all so far
    model.prototypes[classes] += new_share[:, None] * (means - model.prototypes[classes])


@torch.no_grad()
def set_head(head: nn.Linear, prototypes: Tensor, sharpness: float) -> None:
    """prototype-head: make the head answer the nearest prototype. By SGD it learns too slowly.

    As in Triantafillou et al. 2020: x.c - |c|^2 / 2 is highest for the c that is nearest to x.
    This overwrites Adam's work on the head, so what the outer step teaches is kept in h.
    """
    scale = sharpness / head.in_features  # after the layer norm, |x|^2 is about D
    head.weight.copy_(scale * prototypes)
    head.bias.copy_(-scale * prototypes.square().sum(dim=1) / 2)


def labelled_examples(episodes: list[Episode]) -> set[tuple[str, int]]:
    """true-labels: these go first in the memory, or easy texts with guessed labels evict them."""
    examples: set[tuple[str, int]] = set()
    for episode in episodes:
        if episode.labels:
            examples.update(zip(episode.texts, episode.labels, strict=True))
    return examples


@torch.no_grad()
def surest(model: Model, adapted: nn.Linear, new: Embedded) -> Embedded:
    """sure-texts: the query also gets the quarter of the episode whose labels are the likeliest.

    The inner loop trains the head alone, so without this h would see no text but the stored ones.
    """
    losses = F.cross_entropy(model.logits(new.features, adapted), new.labels, reduction="none")
    rows = losses.argsort(stable=True)[: len(losses) // 4]
    return Embedded([new.texts[row] for row in rows.tolist()], new.features[rows], new.labels[rows])


@torch.no_grad()
def pull_back(model: Model, first_weights: list[Tensor], lr: float) -> None:
    """stay-near: pull h towards its first weights, or a long stream learns the memory by heart.

    Adam moves a weight by about `lr` a step, which this undoes at a distance of REACH.
    """
    for weight, first in zip(model.weights_of_h(), first_weights, strict=True):
        weight.lerp_(first, lr / (lr + REACH))


def equal_lengths(prototypes: Tensor) -> Tensor:
    """equal-lengths: in a test all prototypes get their mean length, so the nearest is by cosine.

    The mean of many texts is shorter than that of a few, so a common class would hide a rare one.
    """
    lengths = prototypes.norm(dim=1)  # 0 for a class that has not come yet
    return F.normalize(prototypes) * lengths.sum() / lengths.count_nonzero()


# Meta-inference (section 4.5) and evaluation


@torch.no_grad()
def classifier(model: Model, settings: Settings) -> Classify:
    """Eq. 11: adapt a copy of the head to m batches of the memory, and classify with that."""
    texts, labels = model.read_memory()
    features = model.embed(texts)
    head = copy.deepcopy(model.head)
    if settings.uses("prototype-head"):
        prototypes: Tensor = model.prototypes
        if settings.uses("fresh-prototypes"):
            prototypes = prototypes + drift(model, Embedded(texts, features, labels))
        if settings.uses("equal-lengths"):
            prototypes = equal_lengths(prototypes)
        set_head(head, prototypes, SHARP)
    shuffled = default_rng(settings.seed).permutation(len(texts))
    rows = np.resize(shuffled, EPISODE_SIZE).tolist()  # a small memory is repeated
    adapted = inner_loop(model, head, [features[rows]], labels[rows], settings.inner_lr)

    @torch.no_grad()
    def classify(texts: Sequence[str]) -> Tensor:
        return model.logits(model.embed(texts), adapted)

    return classify


def evaluate(
    classify: Classify, tests: dict[str, Examples], run: Run, phase: str = "test"
) -> dict[str, float]:
    """The accuracy on each test set. Their texts are pooled, so a text's task is not known."""
    texts = {text for examples in tests.values() for text, _ in examples}
    answers = harness.predict_texts(classify, texts, run, phase)  # text -> its best class
    accuracies = {}
    for name, examples in tests.items():
        predicted = [answers[text] for text, _ in examples]
        labels = [label for _, label in examples]
        accuracies[name] = round(common.macro_accuracy(predicted, labels), 2)
    return accuracies


def score_task(task: int, classify: Classify, stream: Stream, log: TaskLog, run: Run) -> None:
    """Log the accuracy on every task so far. Their mean is the ACC of Eq. 12."""
    accuracies = evaluate(classify, stream.tests_after(task), run, f"test {task + 1}")
    log.end_task(stream.tasks[task].name, accuracies)


# The experiment, which baselines.py shares


def load_stream(settings: Settings) -> Stream:
    stream = common.load_stream(settings)
    return common.split_shared_classes(stream) if settings.uses("own-classes") else stream


def episodes_of(task: TextTask, number: int) -> list[Episode]:
    """A task opens with its labelled texts, and the unlabelled ones follow."""
    episodes = []
    for start in range(0, len(task.labelled), EPISODE_SIZE):
        texts, labels = zip(*task.labelled[start : start + EPISODE_SIZE], strict=True)
        episodes.append(Episode(list(texts), list(labels), sorted(set(labels)), number))
    classes = sorted({label for _, label in task.labelled})
    for start in range(0, len(task.unlabelled), EPISODE_SIZE):
        unlabelled = task.unlabelled[start : start + EPISODE_SIZE]
        episodes.append(Episode(unlabelled, None, classes, number))
    return episodes


def all_episodes(stream: Stream) -> list[Episode]:
    tasks = enumerate(stream.tasks)
    return [episode for number, task in tasks for episode in episodes_of(task, number)]


def experiment(
    settings: Settings, stream: Stream, episodes: list[Episode], encoder: Encoder, run: Run
) -> Record:
    """Train, with a test after each task."""
    torch.manual_seed(settings.seed)
    model = Model(encoder, len(stream.classes)).to(run.device)
    log = TaskLog(stream.truth)  # reports how many pseudo-labels are right, and each task's scores
    last_steps = {episode.task: step for step, episode in enumerate(episodes)}

    def after_step(step: int, labels: Tensor) -> None:
        episode = episodes[step]
        if not episode.labels:
            log.note_pseudo_labels(episode.texts, labels)
        if step == last_steps[episode.task]:
            log.note_memory(*model.read_memory())
            classify = common.merging_classes(classifier(model, settings), stream.classes)
            score_task(episode.task, classify, stream, log, run)

    train(model, episodes, settings, run, after_step, **log.state)  # the log resumes with the run
    checkpoint = None if settings.no_model else harness.text_checkpoint(model, stream.classes, run)
    return log.finish(run, checkpoint)


def meta_learn(settings: Settings, stream: Stream, episodes: list[Episode], script: str) -> Record:
    """Run the experiment in its folder, and print the result."""
    harness.prepare_synonyms(settings)  # downloads WordNet, once
    this_experiment = partial(experiment, settings, stream, episodes)
    # This loads the encoder, opens a folder that records the code of `script`, and calls
    # this_experiment(encoder, run). If --singles names single-task runs, it also prints Eq. 13.
    return harness.run_on_texts(settings, stream.about, script, this_experiment, common.forgetting)


def main(argv: list[str]) -> Record:
    # The presets apply --quick, and refuse a flag that would have no effect.
    settings = harness.read_flags(Settings, argv, __doc__, harness.meta_aug_presets)
    stream = load_stream(settings)
    return meta_learn(settings, stream, all_episodes(stream), __file__)


if __name__ == "__main__":
    harness.run_command(main)
