"""Learning from users' files, and predicting."""

import csv
import errno
import io
import json
import os
import runpy
import shutil
import sys
from pathlib import Path

import numpy as np
import openpyxl
import pytest
import torch
from PIL import Image
from sklearn.model_selection import cross_val_score

import beyond
import meml
import meta_aug
from beyond.api import calibration_error
from beyond.commands import main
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


def read(path):
    return read_texts(Path(path), ["text"], "label")


def write(path, rows):
    with open(path, "w", newline="") as file:
        csv.writer(file).writerows([("text", "label"), *rows])
    return path


def table(capsys, words):
    capsys.readouterr()
    main(words.split())
    return list(csv.reader(io.StringIO(capsys.readouterr().out)))


def assert_same(first, second):
    """Two models hold the same, to the rounding that a batch brings."""
    assert Path(first, "model.json").read_text() == Path(second, "model.json").read_text()
    tensors = [torch.load(f"{name}/classifier.pt") for name in (first, second)]
    torch.testing.assert_close(*tensors, atol=2e-3, rtol=1e-3)


def test_photos_are_learnt_in_steps_and_a_copy_stands_alone(photo_encoder, capsys):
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
    assert Path("one/encoder/model.safetensors").samefile("two/encoder/model.safetensors")
    assert len({path.stat().st_mode for path in contents("two")}) == 1
    shutil.copytree("two", "moved")
    shutil.rmtree("one"), shutil.rmtree("two")
    main(["test", "moved", "exam", "--out", "report"])
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert {"élan 100.0% of 2", "yak 0.0% of 2 (never learnt)", "all 75.0% of 8"} <= set(lines)
    assert (
        "cat,2,0,0,0" in Path("report/confusion.csv").read_text()
        and Path("report/confusion.png").exists()
    )
    main(["predict", "moved", "exam"])
    header, *rows = csv.reader(io.StringIO(capsys.readouterr().out))
    assert header == ["path", "label", "confidence"] and len(rows) == 8
    (alone,) = beyond.predict("moved", rows[0][0])
    assert [alone.label, f"{alone.confidence:.3f}"] == rows[0][1:]


def test_a_run_of_meml_serves_as_the_encoder(photos, capsys):
    meml.main(
        f"--dataset {photos} --grey --oracle --steps 2 --filters 16 --no-finetune --out run".split()
    )
    beyond.learn(photos, "model", encoder="run")
    assert "default encoder is usually far more accurate" in capsys.readouterr().err
    shutil.rmtree("run")
    assert beyond.test("model", photos).accuracy > 60


def test_months_in_any_order_equal_one_file(texts, tiny_encoder):
    tiny.write_task("feb.csv", TOPICS[2:], 1, 20)
    tiny.write_task("mar.csv", TOPICS[:2], 0, 20)
    assert beyond.learn("feb.csv", "feb", load=texts).new == ["money", "sky"]
    beyond.learn("mar.csv", "mar", load="feb")
    assert beyond.test("mar", tiny.write_task("exam.csv", TOPICS, 20, 0)).accuracy > 75
    rows = [row for name in ("mar", "feb", "jan") for row in zip(*read(f"{name}.csv"), strict=True)]
    beyond.learn(write("all.csv", 2 * rows), "all", encoder=tiny_encoder)
    assert_same("mar", "all")
    beyond.learn("feb.csv", "other", encoder=tiny_encoder)
    beyond.learn("all.csv", "cumulative", load="other")
    assert_same("mar", "cumulative")
    stored = b"".join(Path("mar", name).read_bytes() for name in ("model.json", "classifier.pt"))
    assert not any(text.encode() in stored for text, _ in rows)


def test_a_topic_that_had_no_label_yet_is_not_lost(tiny_encoder):
    rows = list(zip(*read(tiny.write_task("a.csv", TOPICS[:3], 5, 50)), strict=True))
    beyond.learn(write("jan.csv", rows[:10] + rows[15:]), "jan", encoder=tiny_encoder)
    beyond.learn(write("feb.csv", rows[10:15]), "feb", load="jan")
    assert beyond.test("feb", tiny.write_task("b.csv", ["sport"], 40, 0)).accuracy >= 85


def test_forgetting_leaves_the_model_that_never_knew(texts, tiny_encoder):
    assert beyond.learn(None, "less", load=texts, forget=["pets"]).classes == ["food", "sport"]
    rows = [row for row in zip(*read("jan.csv"), strict=True) if row[1] != "pets"]
    beyond.learn(write("rest.csv", rows), "never", encoder=tiny_encoder)
    assert_same("less", "never")


def test_a_newer_label_wins_and_a_blank_does_not(texts):
    first, second, *_ = read("jan.csv")[0]
    learnt = beyond.learn(write("fix.csv", [(first, "food"), (second, "")]), "fixed", load=texts)
    assert (learnt.classes, learnt.kept) == (["food", "pets", "sport"], [4, 2, 3])
    Path("bare.csv").write_text("text\nmoon\n")
    more = beyond.learn("bare.csv", "more", load="fixed")
    assert (more.unlabelled, more.kept_unlabelled) == (1, learnt.kept_unlabelled + 1)


def test_corrected_mistakes_are_learnt_and_do_not_drag_the_estimate_down(texts):
    mistakes = [(text, "food") for text in read(tiny.write_task("a.csv", ["sport"], 8, 0))[0]]
    learnt = beyond.learn(write("fix.csv", mistakes), "fixed", load=texts)
    assert (learnt.kept, learnt.held_out) == ([11, 3, 3], 9)


def test_rename_merges_and_info_shows_it(texts, capsys):
    words = "learn --load jan --out new --rename pets home --rename food home"
    main(words.split())
    estimate = capsys.readouterr().out.splitlines()[-1]
    assert "95% interval" in estimate and "from 9 held-out" in estimate
    main(["info", "new"])
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert {estimate, "6 home", "3 sport", "90 (unlabelled)"} <= set(lines)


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
    assert answers == [
        [label, pytest.approx(confidence, abs=1e-4)] for label, confidence in recorded
    ]
    assert beyond.learn(more, "next", load=model).new == ["sky"]
    assert [answer.label for answer in beyond.predict("next", more)] == ["sky"] * 3
    if name != "meml":  # whose encoder took two steps, and tells nothing apart
        then = beyond.test(model, exam).per_class
        assert beyond.test("next", exam).per_class == then


def test_predict_keeps_rows_and_columns_and_defuses_formulas(texts):
    Path("new.csv").write_text(
        'id;Text\n1;"cat dog\nfur"\n@2;\n+3;=bread cheese soup\n', encoding="utf-8"
    )
    process = command("-m", "beyond", "predict", texts, "new.csv")
    rows = list(csv.reader(io.StringIO(process.stdout)))
    assert [row[:3] for row in rows] == [
        ["id", "Text", "predicted"],
        ["1", "cat dog\nfur", "pets"],
        ["'@2", "", ""],
        ["+3", "'=bread cheese soup", "food"],
    ]
    assert rows[0][3] == "confidence" and rows[2][3] == "" and 0.2 < float(rows[1][3]) <= 1


def test_an_answer_is_the_same_alone_and_doubtful_ones_can_be_blank(texts):
    together = list(beyond.predict(texts, tiny.write_task("new.csv", TOPICS, 4, 0)))
    Path("one.csv").write_text(f"text\n{together[7].input.text}\n")
    (alone,) = beyond.predict(texts, "one.csv")
    assert (alone.label, alone.confidence) == (
        together[7].label,
        pytest.approx(together[7].confidence, abs=1e-5),
    )
    cut = sorted(answer.confidence for answer in together)[10]
    assert [bool(a.label) for a in beyond.predict(texts, "new.csv", min_confidence=cut)] == [
        a.confidence >= cut for a in together
    ]


def test_other_columns_are_remembered(tiny_encoder):
    Path("a.csv").write_text("Subject,Body,Topic\ncat,dog fur,NA\nbread,soup salt,007\n")
    beyond.learn(
        "a.csv",
        "model",
        encoder=tiny_encoder,
        text_columns=["subject", "body"],
        label_column="topic",
    )
    assert [answer.label for answer in beyond.predict("model", "a.csv")] == ["NA", "007"]


def test_a_meta_aug_run_predicts_as_it_was_scored(tiny_encoder):
    files = tiny.write_task("a.csv", TOPICS, 1, 20), tiny.write_task("b.csv", TOPICS, 20, 0)
    argv = f"--tasks {files[0]} --test {files[1]} --encoder {tiny_encoder}"
    argv += " --no-synonyms --precision fp32 --out run"
    assert meta_aug.main(argv.split())["metrics"]["accuracy"] == pytest.approx(
        beyond.test("run", files[1]).accuracy
    )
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
        ("learn photos/a --out new", "photos/a .*at least one label"),
        ("learn --load jan --rename cars food --out new", "no such class"),
        ("learn --load jan --rename pets Food --out new", "may be one class"),
        ("predict jan jan.csv --top-k 4", "from 1 to 3"),
        ("test jan jan.csv --min-confidence 80", "from 0 to 1"),
        ("suggest jan typo.csv", "nothing that still needs a label"),
        ("predict zeroed jan.csv", "classifier.pt is damaged"),
        ("learn photos --encoder ENCODER --out new", "bad.jpg cannot be read"),
        ("learn typo.csv --load jan --out new", "'Pets' and 'pets' may be one class"),
        ("predict photos jan.csv", "photos is not a model"),
        ("predict newer jan.csv", "has format 3"),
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
    for name in ("newer", "damaged", "zeroed"):
        shutil.copytree(texts, name)
    Path("newer/model.json").write_text(json.dumps({"format": 3}))
    Path("damaged/classifier.pt").write_bytes(b"PK")
    with open("zeroed/classifier.pt", "r+b") as file:
        file.seek(4000)
        file.write(bytes(256))
    before = contents(".")
    with pytest.raises(UserError, match=cause):
        main(words.replace("ENCODER", photo_encoder).split())
    assert contents(".") == before and not capsys.readouterr().out


def test_calibration_error_on_a_worked_example():
    error = calibration_error(np.array([0.95, 0.95, 0.25, 1]), np.array([1, 0, 0, 1]))
    assert error == pytest.approx(115 / 4)


def test_top_k_and_predicting_its_own_output(texts, capsys):
    write("signed.csv", [("cat dog", "-1")])
    header, row = table(capsys, "predict jan signed.csv --top-k 2")
    assert header == ["text", "label", "predicted", "confidence", "predicted_2", "confidence_2"]
    assert row[1:3] == ["-1", "pets"] and row[4] != "pets" and float(row[3]) > float(row[5])
    Path("again.csv").write_text(f"{','.join(header)}\n{','.join(row)}\n")
    assert table(capsys, "predict jan again.csv --top-k 2") == [header, row]


def test_a_threshold_is_scored_as_predict_applies_it(texts):
    exam = tiny.write_task("exam.csv", TOPICS, 10, 0)
    labels = [answer.label for answer in beyond.predict(texts, exam, min_confidence=0.55)]
    right = sum(given == true for given, true in zip(labels, read(exam)[1], strict=True))
    blank = labels[30:].count("")
    tested = beyond.test(texts, exam, min_confidence=0.55)
    assert blank and right and tested.accuracy == pytest.approx(2 * (right + blank))
    answered = 30 - labels[:30].count("")
    expected = (answered / 0.3, 100 * right / (50 - labels.count("")), blank / 0.2)
    assert tested.coverage[0.55] == pytest.approx(expected)


def test_every_command_reads_workbooks_and_named_encodings(texts, capsys):
    rows = [
        ("text", "label"),
        ("crème soup bread rice salt", "food"),
        ("cat fur", "pets"),
        ("moon", None),
    ]
    Path("windows.csv").write_text("".join(f"{a},{b or ''}\n" for a, b in rows), encoding="cp1252")
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    book.save("book.xlsx")
    for number, data in enumerate(["book.xlsx", "windows.csv --encoding cp1252"]):
        assert table(capsys, f"predict jan {data}")[1][:3] == [
            "crème soup bread rice salt",
            "food",
            "food",
        ]
        assert table(capsys, f"suggest jan {data}")[1][0] == "moon"
        assert table(capsys, f"test jan {data}")[2] == ["all  100.0% of 2"]
        assert "food (1)" in table(capsys, f"learn {data} --load jan --out {number}")[0][0]


def test_suggested_texts_go_back_into_learn_as_the_same_rows(tiny_encoder, capsys):
    heap = [f"@{text}" for text in read(tiny.write_task("a.csv", TOPICS[:3], 0, 20))[0]]
    write("heap.csv", [(text, "") for text in heap])
    header, *rows = table(capsys, f"suggest heap.csv --count 3 --encoder {tiny_encoder}")
    assert header == ["text", "label", "why"] and len(rows) == 3
    filled = [(text, TOPICS[heap.index(text[1:]) // 20]) for text, _, _ in rows]
    beyond.learn(write("filled.csv", filled), "one", encoder=tiny_encoder)
    learnt = beyond.learn("heap.csv", "two", load="one")
    assert (learnt.kept, learnt.kept_unlabelled) == ([1, 1, 1], 57)
    assert len(table(capsys, "suggest two heap.csv --count 99")) == 1 + 57


def test_suggested_photos_go_back_into_learn(photo_encoder, capsys):
    write_classes(Path("heap"), "abc", 6)
    header, *rows = table(capsys, f"suggest heap --count 3 --encoder {photo_encoder}")
    assert header == ["path", "label", "why"]
    Path("list.csv").write_text("path,label\n" + "".join(f"{row[0]},{row[0][5]}\n" for row in rows))
    beyond.learn("list.csv", "model", encoder=photo_encoder)
    assert beyond.test("model", "heap").accuracy == 100


def test_photo_folders_that_are_no_classes(photo_encoder, capsys):
    write_classes(Path("photos"), ["bus", "train", "Unlabelled", "raw"], 2)
    Path("photos/Unlabelled/0.png").rename("photos/loose.png")
    for path in list(Path("photos/raw").iterdir()):
        path.rename(path.with_suffix(".dng"))
    learnt = beyond.learn("photos", "model", encoder=photo_encoder)
    assert (learnt.classes, learnt.kept_unlabelled) == (["bus", "train"], 2)
    assert capsys.readouterr().err.count("raw is left out") == 1
    assert beyond.test("model", "photos").confusion.total() == 4


@pytest.mark.parametrize(
    "folders",
    ["train/a train/b test", "Training/a Testing/a", "seg_train/a seg_test/a other", "train test"],
)
def test_splits_are_refused(folders):
    write_classes(Path("photos"), folders.split(), 1)
    with pytest.raises(UserError, match="holds splits, not classes"):
        beyond.learn("photos", "model")


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such names")
def test_a_folder_with_a_latin_1_name(photo_encoder, capsys):
    folder = write_classes(Path(os.fsdecode(b"d\xe9j\xe0")), "ab", 2)
    (folder / "a").rename(folder / os.fsdecode(b"caf\xe9"))
    beyond.learn(folder, "model", encoder=photo_encoder)
    assert table(capsys, f"test model {folder}")[1] == ["caf\\xe9 100.0% of 2"]


def test_the_working_directory_can_be_the_model(texts, monkeypatch):
    Path("empty").mkdir()
    monkeypatch.chdir("empty")
    beyond.learn("../jan.csv", ".", load="../jan")
    assert sorted(os.listdir()) == ["classifier.pt", "encoder", "model.json"]


def test_a_full_disk_is_one_line_and_leaves_nothing(texts, tiny_encoder):
    resource = pytest.importorskip("resource")
    before = contents(".")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, limits[1]))
    try:
        with pytest.raises(OSError, match="cannot write the model new"):
            beyond.learn("jan.csv", "new", encoder=tiny_encoder)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert contents(".") == before


def test_the_encoder_is_copied_where_it_cannot_be_linked(texts, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EXDEV, "another disk")

    monkeypatch.setattr(os, "link", refuse)
    beyond.learn("jan.csv", "new", load=texts)
    assert list(contents("new/encoder").values()) and beyond.test("new", "jan.csv").accuracy == 100


def test_ctrl_c_while_the_libraries_load(monkeypatch, capsys):
    class Interrupted:
        def __getattr__(self, name):
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="130"):
        patch.setitem(sys.modules, "beyond.commands", Interrupted())
        runpy.run_path(str(Path(beyond.__file__).with_name("__main__.py")), run_name="__main__")
    assert capsys.readouterr().err == "Stopped.\n"


def test_the_estimator_works_in_scikit_learn(tiny_encoder):
    inputs, names = read(tiny.write_task("a.csv", TOPICS[:3], 8, 0))
    labels = np.array([[10, 9, -1][TOPICS.index(name)] for name in names])
    model = beyond.Classifier(tiny_encoder)
    assert cross_val_score(model, inputs, labels, cv=2, scoring="roc_auc_ovr").min() > 0.9
    model.partial_fit(inputs[:16], labels[:16]).partial_fit(
        [*inputs[16:], "sun"], [*labels[16:], None]
    )
    assert model.classes_.tolist() == [-1, 9, 10] and model.score(inputs, labels) == 1
    assert model.predict_proba(["moon", ""]).sum(axis=1) == pytest.approx(1)
    model.save("model")
    assert beyond.Classifier.load("model").predict(inputs).tolist() == labels.tolist()
    assert [label for _, label, _ in beyond.predict("model", [inputs[0], ""])] == ["10", ""]


def test_the_estimator_takes_photos_in_every_form(photo_encoder):
    paths = sorted(write_classes(Path("photos"), "ab", 2).rglob("*.png"))
    images = [Image.open(path).copy() for path in paths]
    model = beyond.Classifier(photo_encoder).fit(images, list("aabb"))
    for inputs in (paths, list(map(str, paths)), np.stack(images)):
        assert model.confidences(inputs) == pytest.approx(model.confidences(images))
    with pytest.raises(UserError, match="cannot read an input of type int"):
        model.predict([1])
