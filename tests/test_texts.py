"""Text files as people really save them, the five datasets, and text augmentation."""

import hashlib
import io
import random
import tarfile
from argparse import Namespace
from pathlib import Path

import nltk
import pytest

import common
from harness import text_sets, wordnet
from harness.messages import UserError
from harness.text_files import add_classes, read_texts
from tests.conftest import DATA_DIR, real_data

CLEAN = 'text,label\n"one, two",NA\n"say ""hi""\nagain",007\ncafé,\nlast,None\n'
EXPECTED = ["one, two", 'say "hi"\nagain', "café", "last"], ["NA", "007", "", "None"]
FORMS = {
    "clean": CLEAN,
    "bom and crlf": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "semicolons": 'text;label\none, two;NA\n"say ""hi""\nagain";007\ncafé;\nlast;None',
    "tabs": 'text\tlabel\none, two\tNA\n"say ""hi""\nagain"\t007\ncafé\nlast\tNone\n',
    "case, order, extras": 'ID,Label , TEXT\n1,NA,"one, two"\n2,007,"say ""hi""\nagain"\n3,,café\n4,None,last\n',
    "title": "Text export, March,\n\n" + CLEAN,
    "empty rows": CLEAN.replace("café", ",\n\n ,\ncafé") + "\n,\n",
    "spaces": CLEAN.replace(",NA", ",  NA ").replace("café,", "café, ").replace(",None", ', "None"'),
    "decomposed accent": CLEAN.replace("é", "e\u0301"),
    "no-break space": CLEAN.replace(" ", "\xa0"),
    "joined files": CLEAN.replace("last", "text,label\nlast"),
}


def read(content):
    Path("in.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_texts(Path("in.csv"), ["text"], "label")


@pytest.mark.parametrize("form", FORMS)
def test_every_form_reads_as_the_clean_one(form):
    assert read(FORMS[form]) == EXPECTED


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "is empty"),
        ("text,label\n", "no texts"),
        ("text,category\na,b\n", "no column named 'label'"),
        ("text,label,Text\na,b,c\n", "two columns are named 'text'"),
        ('text,label\na,b\n"open,c\nd,e\n', "line 3: a quote is not closed"),
        ('text,label\n"open,c\n"d",e\n', "line 2: a quote is not closed"),
        ("text,label\none, two,b\n", "line 2: more cells"),
        ("text,label\nHello, where is my order,\n", "line 2: more cells"),
        (CLEAN.encode("cp1252"), "not UTF-8"),
        (CLEAN.encode("utf-16"), "not UTF-8"),
        ("text,label\n" + "a" * 1_000_001 + ",b", "past the limit"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_file_is_named_with_its_cause(content, cause):
    with pytest.raises(UserError, match=rf"in\.csv.*{cause}"):
        read(content)


def test_labels_that_differ_only_in_case_are_refused():
    with pytest.raises(UserError, match="'sport' and 'Sport' may be one class"):
        add_classes(["Sport"], ["art", "sport"], Path("feb.csv"))


def test_a_dataset_is_downloaded_unpacked_and_sampled(server, monkeypatch):
    rows = "".join(f'"{i % 4 + 1}","title {i}","a\\nb"\n' for i in range(50)).encode()
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w:gz") as tar:
        for name in ("train.csv", "test.csv"):
            member = tarfile.TarInfo(f"ag_news_csv/{name}")
            member.size = len(rows)
            tar.addfile(member, io.BytesIO(rows))
    server.pages["/ag_news_csv.tgz"] = buffer.getvalue(), {}
    monkeypatch.setattr(text_sets, "URL", server.url)
    monkeypatch.setitem(text_sets.DATASETS, "agnews", ("ag_news_csv", hashlib.md5(buffer.getvalue()).hexdigest(), 4))
    large, total = text_sets.sample("agnews", "train", 30, Path("data"), Path("cache"))
    server.pages.clear()
    assert text_sets.sample("agnews", "test", 10, Path("data"), Path("cache")) == (large[:10], total)
    assert total == 50 and len(set(large)) == 30
    assert all(text.endswith(" a b") and int(text.split()[1]) % 4 == label for text, label in large)


@real_data
@pytest.mark.parametrize(("split", "train", "test"), [("test", 11_500, 7_600), ("validation", 10_000, 1_500)])
def test_the_real_stream_has_the_papers_sizes(split, train, test):
    sizes = {"train_size": 11_500, "test_size": 7_600, "labels": 5, "seed": 0}
    stream = common.load_benchmark(
        common.ORDERS[1], Namespace(split=split, data_dir=DATA_DIR, cache_dir=Path(), **sizes)
    )
    assert len(stream.classes) == 33 and sum(stream.about["labelled"]) == 190
    assert [len(task.labelled) + len(task.unlabelled) for task in stream.tasks] == [train] * 5
    assert stream.about["test"] == [test] * 5
    assert {label for _, label in stream.tests["yelp"]} == {label for _, label in stream.tests["amazon"]}


SENTENCE = "We don't think that the big house, which they bought last year, is a good place to live."


@pytest.mark.parametrize("seed", range(10))
def test_swap_keeps_the_words_and_deletion_drops_some(seed):
    def words(text):
        return sorted(text.lower().replace(",", "").replace(".", "").split())

    state = random.getstate()
    swapped, shortened = (common.augment_text(SENTENCE, (action,), seed) for action in ("swap", "delete"))
    assert swapped != SENTENCE and words(swapped) == words(SENTENCE)
    assert len(words(SENTENCE)) - 7 <= len(words(shortened)) < len(words(SENTENCE))
    assert swapped == common.augment_text(SENTENCE, ("swap",), seed) != common.augment_text(SENTENCE, ("swap",), -1)
    assert random.getstate() == state


@pytest.mark.parametrize("actions", [("swap", "delete"), pytest.param(("synonym", "swap", "delete"), marks=real_data)])
def test_odd_texts_pass_through_safely(actions):
    for text in ("", "  ", "Great!", "今日はいい天気ですね", "? !"):
        assert common.augment_text(text, actions, 0) == text
    hindi = "यह किताब बहुत अच्छी है और सस्ती भी"
    assert set() < set(common.augment_text(hindi, actions, 0).split()) < set(hindi.split())


@real_data
def test_synonyms_bring_new_words():
    assert set(common.augment_text(SENTENCE, ("synonym",), 0).split()) - set(SENTENCE.split())


def test_missing_wordnet_is_fetched_once_or_named(monkeypatch):
    asked = []
    monkeypatch.setattr(nltk.data, "path", [str(Path.cwd())])
    monkeypatch.setattr(nltk, "download", lambda package, **_: asked.append(package))
    with pytest.raises(UserError, match=r"python -m nltk\.downloader wordnet averaged_perceptron_tagger_eng"):
        wordnet.require_wordnet()
    monkeypatch.setattr(nltk, "download", lambda package, **_: Path("taggers", package).mkdir(parents=True))
    wordnet.require_wordnet()
    wordnet.require_wordnet()  # a second download would fail on the existing folders
    assert asked == ["wordnet"]
