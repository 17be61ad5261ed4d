"""The model as a scikit-learn estimator, for lists of texts or of photos."""

import re
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils.validation import check_is_fitted

from beyond import classifier
from beyond.examples import NO_EXAMPLES, Examples, add_examples, renumber
from beyond.features import DEFAULTS, Features, RunFeatures, encode, load_features
from beyond.models import About, MeanScorer, read_model, write_model
from harness.device import Compute, choose_compute
from harness.image_files import SUFFIXES
from harness.messages import UserError, say
from harness.text_files import plain

MAX_CLASSES = 5_000


def exact(device: str | None, precision: str) -> Compute:
    """fp32 unless bf16 is asked for, in which an answer depends on the rest of its batch."""
    return choose_compute(device, "fp32" if precision == "auto" else precision)


def as_input(item: Any, kind: str) -> Any:
    """A text, a photo's path or an image, as the encoders take it."""
    if kind == "texts" and isinstance(item, str):
        return plain(item)
    if kind == "photos" and isinstance(item, str | Path):
        return Path(item)
    if kind == "photos" and isinstance(item, Image.Image):
        return item
    if kind == "photos" and isinstance(item, np.ndarray) and item.ndim > 1:
        return Image.fromarray(item)
    raise UserError(f"a model of {kind} cannot read an input of type {type(item).__name__}")


def as_list(inputs: Iterable[Any]) -> list[Any]:
    if isinstance(inputs, str | Path) or hasattr(inputs, "columns"):
        raise UserError("give a list of texts or of photos, or one column of a table")
    return list(inputs)


def kind_of(inputs: Sequence[Any]) -> str:
    texts = (item for item in inputs if isinstance(item, str))
    return "texts" if any(Path(text).suffix.lower() not in SUFFIXES for text in texts) else "photos"


def as_label(value: Any) -> Any:
    """A plain string or number, or None for a blank."""
    value = value.item() if isinstance(value, np.generic) else value
    is_label = isinstance(value, str | int | float) and value == value  # NaN is not itself
    return value if is_label and value != "" else None


def in_words(name: Any) -> str:
    """Names such as "card_lost" and "CardLost" as an encoder would have met them."""
    return re.sub(r"_|(?<=[a-z])(?=[A-Z])", " ", str(name))


class Classifier(ClassifierMixin, BaseEstimator):
    """`X` is a list of texts, or of photos: paths, Pillow images, or arrays of bytes.

    `y` has a label for each: a string or a number, or None, "" or NaN for an unlabelled input.
    """

    scorer_: classifier.Scorer | MeanScorer

    def __init__(
        self, encoder: str | None = None, *, device: str | None = None, precision: str = "auto"
    ) -> None:
        self.encoder = encoder
        self.device = device
        self.precision = precision

    @classmethod
    def load(
        cls, folder: str | Path, *, device: str | None = None, precision: str = "auto"
    ) -> Self:
        about, examples, scorer = read_model(Path(folder))
        source = Path(folder, "encoder").absolute()
        model = cls(str(source), device=device, precision=precision).start(about)
        model.examples_ = examples
        model.scorer_ = scorer
        if isinstance(scorer, classifier.Scorer):  # format 1's files are for their owner alone
            model.saved_encoder_ = source
        return model

    def start(self, about: About) -> Self:
        """Load the encoder, and know no example."""
        about.encoder = about.encoder or str(self.encoder or DEFAULTS[about.kind])
        self.features_ = self.load_encoder(about)
        if isinstance(self.features_, RunFeatures) and not about.classes:
            usual = "On photos the default encoder is usually far more accurate: try it too"
            say(f"{self.encoder} has learnt from its own images alone. {usual}")
        self.about_ = about
        self.examples_ = NO_EXAMPLES
        self.saved_encoder_: Path | None = None
        return self

    def load_encoder(self, about: About) -> Features:
        source = str(self.encoder or about.encoder)
        compute = exact(self.device, self.precision)
        return load_features(about.kind, source, compute, about.format_1_vectors)

    def save(self, folder: str | Path) -> None:
        check_is_fitted(self, "scorer_")
        if isinstance(self.scorer_, MeanScorer):
            self.update([], [])
        assert isinstance(self.scorer_, classifier.Scorer)
        saved = self.saved_encoder_
        encoder = saved if saved and saved.exists() else self.features_
        write_model(Path(folder), self.about_, self.examples_, self.scorer_, encoder)

    def fit(self, X: Iterable[Any], y: Iterable[Any]) -> Self:
        inputs = as_list(X)
        return self.start(About(kind_of(inputs), "")).update(inputs, y)

    def partial_fit(self, X: Iterable[Any], y: Iterable[Any], classes: Any = None) -> Self:
        """Go on learning. Any call may bring new classes, so `classes` is not needed."""
        return self.update(X, y) if hasattr(self, "scorer_") else self.fit(X, y)

    def update(
        self, X: Iterable[Any], y: Iterable[Any], rename: Mapping[Any, Any] | None = None
    ) -> Self:
        """Give known classes the new names in `rename`, where None forgets one, and then learn."""
        inputs = [as_input(item, self.about_.kind) for item in as_list(X)]
        labels = [as_label(value) for value in y]
        if len(inputs) != len(labels):
            raise UserError(f"there are {len(inputs):,} inputs, and {len(labels):,} labels")
        old_names = [(rename or {}).get(name, name) for name in self.about_.classes]
        names = {*old_names, *labels} - {None}
        spell = str if any(isinstance(name, str) for name in names) else as_label
        classes = sorted({spell(name) for name in names})
        if not 0 < len(classes) <= MAX_CLASSES:
            limits = f"It needs at least one label, and has a limit of {MAX_CLASSES:,} classes"
            raise UserError(f"the model would have {len(classes):,} classes. {limits}")
        places = {name: place for place, name in enumerate(classes)}
        numbers = {name: places[spell(name)] for name in names}

        old_numbers = [numbers.get(name) for name in old_names]
        old = renumber(self.examples_, old_numbers)
        given = [numbers.get(label, -1) for label in labels]
        examples = add_examples(old, inputs, given, partial(encode, self.features_))
        if old_numbers:
            self.mark_corrections(examples, old, old_numbers)

        used = examples.labels[examples.labels >= 0].unique().tolist()  # new labels can empty one
        used_places = {number: place for place, number in enumerate(used)}
        examples = renumber(examples, [used_places.get(number) for number in range(len(classes))])
        return self.refit(examples, [classes[number] for number in used])

    def mark_corrections(self, examples: Examples, old: Examples, numbers: list[Any]) -> None:
        """New labels that nearly all contradict the model were picked as its mistakes."""
        answers = torch.tensor([-1 if number is None else number for number in numbers])
        is_new = ~torch.isin(examples.keys, old.keys[old.labels >= 0])
        of_old_class = torch.isin(examples.labels, answers[answers >= 0])
        rows = torch.where(is_new & of_old_class)[0]
        sample = examples.take(rows[: classifier.HELD_OUT])
        guesses = answers[self.scorer_.confidences(sample.vectors.float()).argmax(dim=1)]
        if len(rows) >= 5 and (guesses == sample.labels).float().mean() < 0.1:
            examples.typical[rows] = False

    def refit(self, examples: Examples, classes: list[Any]) -> Self:
        names = None
        if self.about_.kind == "texts":
            names = encode(self.features_, [in_words(name) for name in classes])
        vectors = F.normalize(examples.vectors.float())
        self.scorer_, right = classifier.fit(vectors, examples.labels, names, examples.typical)
        self.examples_ = examples
        self.about_.classes = classes
        self.about_.held_out = len(right)
        self.about_.right = int(right.sum())
        return self

    @property
    def classes_(self) -> np.ndarray:
        return np.array(self.about_.classes)

    def confidences(self, X: Iterable[Any]) -> np.ndarray:
        """(N, K). What a row lacks of 1 is the chance that its input is of no known class."""
        check_is_fitted(self, "scorer_")
        inputs = [as_input(item, self.about_.kind) for item in as_list(X)]
        if not inputs:
            return np.zeros((0, len(self.classes_)))
        parts = encode(self.features_, inputs).split(2048)
        return torch.cat([self.scorer_.confidences(part) for part in parts]).double().numpy()

    def predict_proba(self, X: Iterable[Any]) -> np.ndarray:
        """The confidences, with that chance shared equally so that each row sums to 1."""
        confidences = self.confidences(X)
        unknown = (1 - confidences.sum(axis=1, keepdims=True)).clip(min=0)
        shares = confidences + unknown / confidences.shape[1]
        return shares / shares.sum(axis=1, keepdims=True)

    def predict(self, X: Iterable[Any]) -> np.ndarray:
        best = self.confidences(X).argmax(axis=1)
        return self.classes_[best]
