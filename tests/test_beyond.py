"""Learning from users' files, and predicting."""

import csv
import io
import json
import shutil
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from numpy.random import default_rng

import beyond
import meml
import meta_aug
from beyond import classifier
from beyond.__main__ import main
from beyond.models import read_model
from experiments import own_files
from harness.messages import UserError
from harness.text_files import read_texts
from tests import tiny
from tests.conftest import command, contents, write_classes

TOPICS = list(tiny.TOPICS)


@pytest.fixture(scope="session")
def photo_encoder(tmp_path_factory):
    return tiny.build_photo_encoder(tmp_path_factory.mktemp("vit"))


@pytest.fixture
def texts(tiny_encoder):
    beyond.learn(tiny.write_task("jan.csv", TOPICS[:3], 3, 30), "jan", encoder=tiny_encoder)
    return "jan"


def blobs(sizes, spread, seed):
    labels = torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes))
    centres = torch.randn(len(sizes), 48, generator=torch.Generator().manual_seed(0))
    return centres[labels] + spread * torch.randn(
        len(labels), 48, generator=torch.Generator().manual_seed(seed)
    ), labels


def test_instalments_of_photos_equal_one_batch_and_the_nearest_mean():
    x, y = blobs([4] * 6, 2, 1)
    model = classifier.empty(48, texts=False)
    for rows, classes in ((torch.arange(0, 10), 3), (torch.arange(10, 24), 6)):
        model, _ = classifier.learn(model, x[rows], y[rows], classes)
    means, test = F.normalize(x).view(6, 4, -1).mean(1), blobs([20] * 6, 2, 2)[0]
    assert torch.equal(classifier.probabilities(model)(test).argmax(1), (test @ F.normalize(means).T).argmax(1))


def test_the_estimate_leaves_each_example_out():
    x, y = blobs([4] * 6, 3, 1)
    _, right = classifier.learn(classifier.empty(48, texts=False), x, y, 6)
    each = F.normalize(x).view(6, 4, -1)
    expected = [(each[:, k] @ F.normalize(each.sum(1) - each[:, k]).T).argmax(1) == torch.arange(6) for k in range(4)]
    assert torch.equal(right, torch.cat(expected)) and 0 < right.sum() < 24


@pytest.mark.parametrize("spread", [2, 3, 4])
def test_confidence_tracks_accuracy(spread):
    model, _ = classifier.learn(classifier.empty(48, texts=False), *blobs([8] * 20, spread, 1), 20)
    x, y = blobs([100] * 20, spread, 2)
    confidence, answer = classifier.probabilities(model)(x).max(1)
    assert confidence.mean().item() == pytest.approx((answer == y).double().mean().item(), abs=0.07)


@pytest.mark.parametrize("seed", range(1, 4))
def test_skewed_unlabelled_texts_help_and_spare_the_rare_class(seed):
    (x, y), (pool, _), (test, truth) = blobs([2] * 4, 2, seed), blobs([300, 100, 30, 0], 2, 10), blobs([200] * 4, 2, 20)
    start, right = classifier.empty(48, texts=True), []
    for features, labels in ((x, y), (torch.cat([x, pool]), F.pad(y, (0, len(pool)), value=-1))):
        model, _ = classifier.learn(start, features, labels, 4)
        right.append((classifier.probabilities(model)(test).argmax(1) == truth).double())
    assert right[1].mean() > right[0].mean() + 0.03
    assert right[1][truth == 3].mean() > 0.5


def test_photos_are_learnt_in_steps_without_disturbing_old_classes(photo_encoder, capsys):
    shutil.copytree(photo_encoder, "encoder")
    write_classes(Path("first"), ["cat", "red panda"], 3)
    write_classes(Path("second"), ["élan"], 1)
    write_classes(Path("exam"), ["cat", "red panda", "élan", "yak"], 2, seed=1)
    main(["learn", "first", "--out", "one", "--encoder", "encoder"])
    assert "New classes: cat (3), red panda (3)" in capsys.readouterr().out
    shutil.rmtree("first"), shutil.rmtree("encoder")
    before = contents("one")
    assert beyond.learn("second", "two", load="one").new == ["élan"]
    assert contents("one") == before
    assert torch.equal(read_model(Path("two"))[1].sums[:2], read_model(Path("one"))[1].sums)
    Path("two").rename("moved")
    main(["test", "moved", "exam", "--out", "report"])
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert {"élan 100.0% of 2", "yak 0.0% of 2 (never learnt)", "all 75.0% of 8"} <= set(lines)
    assert "cat,2,0,0,0" in Path("report/confusion.csv").read_text() and Path("report/confusion.png").exists()
    main(["predict", "moved", "exam"])
    header, *rows = csv.reader(io.StringIO(capsys.readouterr().out))
    assert header == ["path", "label", "confidence"] and len(rows) == 8
    (alone,) = beyond.predict("moved", rows[0][0])
    assert [alone.label, f"{alone.confidence:.3f}"] == rows[0][1:]


def test_a_run_of_meml_serves_as_the_encoder(photos):
    meml.main(f"--dataset {photos} --grey --oracle --steps 2 --filters 16 --no-finetune --out run".split())
    beyond.learn(photos, "model", encoder="run")
    shutil.rmtree("run")
    assert beyond.test("model", photos).accuracy > 60


def test_months_of_texts(texts):
    assert beyond.learn(tiny.write_task("feb.csv", TOPICS[2:], 1, 20), "feb", load=texts).new == ["money", "sky"]
    assert beyond.learn(tiny.write_task("mar.csv", TOPICS[:2], 0, 20), "mar", load="feb").estimate is None
    assert beyond.test("mar", tiny.write_task("exam.csv", TOPICS, 20, 0)).accuracy > 75
    assert beyond.learn(None, "less", load="mar", forget=["pets"]).classes == ["food", "sport", "money", "sky"]
    assert beyond.test("less", "exam.csv").per_class["pets"] == (0, 20)
    stored = contents("mar").items()
    stored = b"".join(content for path, content in stored if "encoder" not in path.parts)
    for name in ("jan.csv", "feb.csv", "mar.csv"):
        assert not any(text.encode() in stored for text in read_texts(Path(name), ["text"], "label")[0])


@pytest.mark.parametrize("name", ["texts", "photos", "meml"])
def test_a_model_of_format_1_answers_as_it_did_and_goes_on_learning(name):
    model = Path(__file__).parent / "fixtures" / f"model-1-{name}"
    if name == "texts":
        exam = tiny.write_task("exam.csv", TOPICS, 2, 0)
        more = tiny.write_task("more.csv", ["sky"], 3, 0)
    else:
        exam = write_classes(Path("exam"), ["cat", "red panda", "yak", "emu"], 2, seed=1)
        more = write_classes(Path("more"), ["sky"], 3)
    recorded = json.loads((model / "answers.json").read_text())
    answers = [[answer.label, answer.confidence] for answer in beyond.predict(model, exam)]
    assert answers == [[label, pytest.approx(confidence, abs=1e-4)] for label, confidence in recorded]
    assert beyond.learn(more, "next", load=model).new == ["sky"]


def test_predict_keeps_rows_and_columns_and_defuses_formulas(texts):
    Path("new.csv").write_text('id;Text\n1;"cat dog\nfur"\n@2;\n+3;=bread cheese soup\n', encoding="utf-8")
    process = command("-m", "beyond", "predict", texts, "new.csv")
    rows = list(csv.reader(io.StringIO(process.stdout)))
    assert [row[:3] for row in rows] == [
        ["id", "Text", "predicted"],
        ["1", "cat dog\nfur", "pets"],
        ["'@2", "", ""],
        ["'+3", "'=bread cheese soup", "food"],
    ]
    assert rows[0][3] == "confidence" and rows[2][3] == "" and 1 / 3 < float(rows[1][3]) <= 1


def test_an_answer_is_the_same_alone_and_doubtful_ones_can_be_blank(texts):
    together = list(beyond.predict(texts, tiny.write_task("new.csv", TOPICS, 4, 0)))
    Path("one.csv").write_text(f"text\n{together[7].input.text}\n")
    (alone,) = beyond.predict(texts, "one.csv")
    assert (alone.label, alone.confidence) == (together[7].label, pytest.approx(together[7].confidence, abs=1e-5))
    cut = sorted(answer.confidence for answer in together)[10]
    assert [bool(a.label) for a in beyond.predict(texts, "new.csv", min_confidence=cut)] == [
        a.confidence >= cut for a in together
    ]


def test_other_columns_are_remembered(tiny_encoder):
    Path("a.csv").write_text("Subject,Body,Topic\ncat,dog fur,NA\nbread,soup salt,007\n")
    beyond.learn("a.csv", "model", encoder=tiny_encoder, text_columns=["subject", "body"], label_column="topic")
    assert [answer.label for answer in beyond.predict("model", "a.csv")] == ["NA", "007"]


def test_a_meta_aug_run_predicts_as_it_was_scored(tiny_encoder):
    files = tiny.write_task("a.csv", TOPICS, 1, 20), tiny.write_task("b.csv", TOPICS, 20, 0)
    argv = f"--tasks {files[0]} --test {files[1]} --encoder {tiny_encoder} --no-synonyms --precision fp32 --out run"
    assert meta_aug.main(argv.split())["metrics"]["accuracy"] == pytest.approx(beyond.test("run", files[1]).accuracy)
    meta_aug.main([*argv.split(), "--no-model", "--out", "bare"])
    assert not Path("bare/encoder").exists()
    with pytest.raises(UserError, match="bare was run with --no-model"):
        beyond.test("bare", files[1])


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("learn blank.csv --out new", "blank.csv .*at least one label"),
        ("learn jan.csv --out jan", "jan already exists"),
        ("learn jan.csv --load jan --out jan/new", "is inside jan"),
        ("learn photos --load jan --out new", "jan is a model of texts"),
        ("learn --load jan --forget cars --out new", "no such class"),
        ("learn jan.csv --encoder photos --out new", "cannot load the encoder photos"),
        ("learn photos --encoder jan/encoder --out new", "not an image encoder"),
        ("learn photos/a --out new", "0.png is in no class's folder"),
        ("learn photos --encoder ENCODER --out new", "bad.jpg cannot be read"),
        ("learn typo.csv --load jan --out new", "'Pets' and 'pets' may be one class"),
        ("predict photos jan.csv", "photos is not a model"),
        ("predict newer jan.csv", "has format 2"),
        ("predict damaged jan.csv", "classifier.pt is damaged"),
        ("predict jan open.csv", "open.csv, line 1002: a quote"),
        ("test jan blank.csv", "blank.csv has no label"),
    ],
)
def test_bad_input_is_named_and_nothing_is_written(texts, photo_encoder, capsys, words, cause):
    tiny.write_task("blank.csv", TOPICS, 0, 2)
    write_classes(Path("photos"), "ab", 1)
    Path("photos/b/bad.jpg").write_text("not a photo")
    Path("typo.csv").write_text("text,label\ncat,Pets\n")
    Path("open.csv").write_text("text\n" + "cat\n" * 1000 + '"dog\n')
    for name in ("newer", "damaged"):
        shutil.copytree(texts, name)
    Path("newer/model.json").write_text(json.dumps({"format": 2}))
    Path("damaged/classifier.pt").write_bytes(b"PK")
    before = contents(".")
    with pytest.raises(UserError, match=cause):
        main(words.replace("ENCODER", photo_encoder).split())
    assert contents(".") == before and not capsys.readouterr().out


def test_calibration_error_on_a_worked_example():
    assert classifier.calibration_error([0.95, 0.95, 0.25, 1], [True, False, False, True]) == pytest.approx(1.15 / 4)


def test_the_measured_streams_beat_their_control():
    (x, y), (test, truth) = blobs([200] * 14, 2, 1), blobs([30] * 14, 2, 2)
    months = own_files.month_stream((x.float(), y.numpy()), (test.float(), truth.numpy()), default_rng(0))
    assert months["accuracy, all classes"] > months["frozen, all classes"] > 0.3
    assert own_files.photo_stream((test, truth.numpy()), default_rng(0))["accuracy"] > 0.5
