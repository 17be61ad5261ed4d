"""The five text datasets, text augmentation, and the encoder's cache."""

import hashlib
import io
import random
import tarfile
from pathlib import Path

import nltk
import pytest
import torch
from transformers import logging

import common
from experiments import months
from harness import Encoder, TextSettings, UserError, remembering, text_sets
from harness.device import choose_compute
from tests.conftest import DATA_DIR, real_data


def test_a_dataset_is_downloaded_unpacked_and_sampled(server, monkeypatch):
    rows = "".join(f'"{i % 4 + 1}","title {i}","fishing\\nations"\n' for i in range(50)).encode()
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w:gz") as tar:
        for name in ("train.csv", "test.csv"):
            member = tarfile.TarInfo(f"ag_news_csv/{name}")
            member.size = len(rows)
            tar.addfile(member, io.BytesIO(rows))
    server.pages["/ag_news_csv.tgz"] = buffer.getvalue(), {}
    monkeypatch.setattr(text_sets, "URL", server.url)
    monkeypatch.setitem(
        text_sets.DATASETS, "agnews", ("ag_news_csv", hashlib.md5(buffer.getvalue()).hexdigest(), 4)
    )
    large, total = text_sets.sample("agnews", "train", 30, Path("data"), Path("cache"))
    server.pages.clear()
    assert text_sets.sample("agnews", "test", 10, Path("data"), Path("cache")) == (
        large[:10],
        total,
    )
    assert total == 50 and len(set(large)) == 30
    assert all(int(text.split()[1]) % 4 == label for text, label in large)
    assert all(text.endswith(" fishing nations") for text, _ in large)  # AG News's line break


@real_data
@pytest.mark.parametrize(
    ("split", "train", "test"), [("test", 11_500, 7_600), ("validation", 10_000, 1_500)]
)
def test_the_real_stream_has_the_papers_sizes(split, train, test):
    stream = common.load_stream(TextSettings(split=split, data_dir=DATA_DIR, cache_dir=Path()))
    assert len(stream.classes) == 33 and sum(stream.about["labelled"]) == 190
    assert [len(task.labelled) + len(task.unlabelled) for task in stream.tasks] == [train] * 5
    assert stream.about["test"] == [test] * 5
    assert {label for _, label in stream.tests["yelp"]} == {
        label for _, label in stream.tests["amazon"]
    }


SENTENCE = (
    "We don't think that the big house, which they bought last year, is a good place to live."
)


@pytest.mark.parametrize("seed", range(10))
def test_swap_keeps_the_words_and_deletion_drops_some(seed):
    def words(text):
        return sorted(text.lower().replace(",", "").replace(".", "").split())

    state = random.getstate()
    swapped, shortened = (
        common.augment_text(SENTENCE, (action,), seed) for action in ("swap", "delete")
    )
    assert swapped != SENTENCE and words(swapped) == words(SENTENCE)
    assert len(words(SENTENCE)) - 7 <= len(words(shortened)) < len(words(SENTENCE))
    assert (
        swapped
        == common.augment_text(SENTENCE, ("swap",), seed)
        != common.augment_text(SENTENCE, ("swap",), -1)
    )
    assert random.getstate() == state


@pytest.mark.parametrize(
    "actions", [("swap", "delete"), pytest.param(("synonym", "swap", "delete"), marks=real_data)]
)
def test_odd_texts_pass_through_safely(actions):
    for text in ("", "  ", "Great!", "今日はいい天気ですね", "? !"):
        assert common.augment_text(text, actions, 0) == text
    hindi = "यह किताब बहुत अच्छी है और सस्ती भी"
    assert set() < set(common.augment_text(hindi, actions, 0).split()) < set(hindi.split())


@real_data
def test_synonyms_bring_new_words():
    assert set(common.augment_text(SENTENCE, ("synonym",), 0).split()) - set(SENTENCE.split())


def test_a_failed_download_of_wordnet_shows_nltks_reason_and_the_cure(monkeypatch):
    reason = "Refusing to install into 'corpora'.\nMake it private (chmod go-w)."
    refusal = nltk.downloader.ErrorMessage(None, reason)
    monkeypatch.setattr(nltk.data, "path", [str(Path.cwd())])
    monkeypatch.setattr(nltk.downloader.Downloader, "incr_download", lambda *_, **__: [refusal])
    with pytest.raises(UserError, match=r"Refusing.*chmod go-w.*nltk\.downloader.*--no-synonyms"):
        text_sets.require_wordnet()


def test_missing_wordnet_is_fetched_once(monkeypatch):
    def download(package, **_):
        Path("taggers", package).mkdir(parents=True)  # a second download would fail here

    monkeypatch.setattr(nltk.data, "path", [str(Path.cwd())])
    monkeypatch.setattr(nltk, "download", download)
    text_sets.require_wordnet()
    text_sets.require_wordnet()
    assert {path.name for path in Path("taggers").iterdir()} == set(text_sets.NLTK_PACKAGES)


@pytest.fixture
def encoder(tiny_encoder):
    return Encoder(tiny_encoder, 16, choose_compute("cpu", "fp32"))


def test_cached_vectors_are_the_encoders_and_are_shared_while_runs_go_on(encoder):
    texts = ["cat dog", "the sun", "cat dog"]
    first, second = (remembering(encoder, Path("cache")) for _ in range(2))
    second(["rain"])
    vectors = first(texts)
    torch.testing.assert_close(vectors, encoder(texts))
    encoder.pieces = None  # the other run encodes nothing
    assert torch.equal(second(texts[::-1]), vectors.flip(0))


def test_a_truncated_cache_is_made_again(encoder):
    vectors = remembering(encoder, Path("cache"))(["cat dog"])
    (path,) = Path("cache").rglob("*.pt")
    size = path.stat().st_size
    path.write_bytes(path.read_bytes()[:100])
    assert torch.equal(remembering(encoder, Path("cache"))(["cat dog"]), vectors)
    assert path.stat().st_size == size


def test_loading_and_saving_an_encoder_is_quiet_and_leaves_transformers_as_it_was(
    tiny_encoder, capfd
):
    before = logging.get_verbosity(), logging.is_progress_bar_enabled()
    Encoder(tiny_encoder, 16, choose_compute("cpu", "fp32")).save(Path("copy"))
    assert (logging.get_verbosity(), logging.is_progress_bar_enabled()) == before
    assert before[0] != logging.ERROR
    assert not capfd.readouterr().err


def test_nearest_mean_goes_by_cosine_and_never_answers_a_class_without_examples():
    examples = torch.tensor([[10.0, 0], [10, 2], [0, 0.1]])
    queries = torch.tensor([[0.1, 0], [4, 5], [-1, -0.1]])
    scores = common.nearest_mean(examples, torch.tensor([0, 0, 2]), queries)
    assert scores.argmax(dim=1).tolist() == [0, 2, 2]


def test_the_months_hide_most_labels_and_overwrite_nothing(monkeypatch):
    rows = [(f"text {row}", row % 14) for row in range(14_000)]
    monkeypatch.setattr(text_sets, "train_and_test", lambda *_: (rows[28:], rows[:28], True))
    months.main(["--out", "months"])
    files = [f"months/month-{number}.csv" for number in range(1, 7)]
    settings = TextSettings(tasks=tuple(map(Path, files)), test=(Path("months/test.csv"),))
    stream = common.load_stream(settings)
    assert stream.about["labelled"] == [20, 16, 11, 0, 9, 0]
    assert stream.about["unlabelled"] == [400] * 6
    for task in stream.tasks:
        for text, label in task.labelled:
            assert stream.classes[label] == f"class {int(text.split()[1]) % 14 + 1}"
    with pytest.raises(UserError, match="exists"):
        months.main(["--out", "months"])
