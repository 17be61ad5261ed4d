"""Tables as people really save them."""

import csv
from pathlib import Path

import openpyxl
import pytest

from harness.messages import UserError
from harness.text_files import add_classes, guarded, read_rows, read_texts, unguarded

CLEAN = 'text,label\n"one, two",NA\n"say ""hi""\nagain",007\ncafé,\nlast,None\n'
EXPECTED = ["one, two", 'say "hi"\nagain', "café", "last"], ["NA", "007", "", "None"]
FORMS = {
    "clean": CLEAN,
    "bom and crlf": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "semicolons": 'text;label\none, two;NA\n"say ""hi""\nagain";007\ncafé;\nlast;None',
    "tabs": 'text\tlabel\none, two\tNA\n"say ""hi""\nagain"\t007\ncafé\nlast\tNone\n',
    "case, order, extras": 'ID,Label , TEXT\n1,NA,"one, two"\n'
    '2,007,"say ""hi""\nagain"\n3,,café\n4,None,last\n',
    "title": "Text export, March,\n\n" + CLEAN,
    "empty rows": CLEAN.replace("café", ",\n\n ,\ncafé") + "\n,\n",
    "spaces": CLEAN.replace(",NA", ",  NA ")
    .replace("café,", "café, ")
    .replace(",None", ', "None"'),
    "decomposed accent": CLEAN.replace("é", "e\u0301"),
    "no-break space": CLEAN.replace(" ", "\xa0"),
    "joined files": CLEAN.replace("last", "text,label\nlast"),
    "joined, with marks": "\ufeff" + CLEAN.replace("last", '\ufeff"Text","Label"\nlast'),
    "a wrapped header last": CLEAN.replace("label", 'label,"Date\nopened"'),
    "a wrapped header first": CLEAN.replace("text,label", 'text,"\nlabel"'),
    "a long header": CLEAN.replace(",label", "," + " " * 11_000 + "label"),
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
        (CLEAN.encode("cp1252"), "not UTF-8.*--encoding cp1252"),
        (CLEAN + "label,text\na,b\n", "line 7: a second header"),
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


@pytest.mark.parametrize(
    "labels",
    [
        ("1", "1.0"),
        ("1", "1,0"),
        ("1.00", "1,0"),
        ("2.5", "2,50"),
        ("a b", "a  b"),
        ("a", "a\u200b"),
    ],
)
def test_labels_that_look_alike_are_refused(labels):
    with pytest.raises(UserError, match="may be one class"):
        add_classes([], labels, Path("in.csv"))


def test_numbers_that_differ_are_classes():
    known = []
    add_classes(known, ["1", "10", "100", "-1", "1.5", "1.05"], Path("in.csv"))
    assert len(known) == 6


def texts_of(content):
    Path("in.csv").write_text(content, encoding="utf-8")
    return [row.text for row in read_rows(Path("in.csv"), ["text"], "label", needs_labels=False)]


@pytest.mark.parametrize(
    "content",
    ["id,kind,body\n1,text,hello\n2,text,bye\n", ",kind\n0,image\n1,text\n", "word\na\ntext\nb\n"],
)
def test_a_value_is_not_taken_for_the_header(content):
    with pytest.raises(UserError, match="no column named 'text'"):
        texts_of(content)


def test_every_row_keeps_its_place():
    assert texts_of("text\nsun\n\na, b\ntext\nrain\n\n") == ["sun", "", "a, b", "text", "rain"]
    assert texts_of("Export,,\nid,text,x\n1,sun,\n,,\n\n2,rain,\n") == ["sun", "", "rain"]


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_a_named_encoding_is_read(encoding):
    Path("in.csv").write_text(CLEAN, encoding=encoding)
    assert read_texts(Path("in.csv"), ["text"], "label", encoding) == EXPECTED
    with pytest.raises(UserError, match="no such text encoding"):
        read_texts(Path("in.csv"), ["text"], "label", "windows")


def test_a_workbook_is_read():
    book = openpyxl.Workbook()
    for row in [["Tickets"], [], ["Text", "Label"], ["one, two", 1], ["café"], ["a\nb", "007"]]:
        book.active.append(row)
    book.save("in.xlsx")
    texts, labels = read_texts(Path("in.xlsx"), ["text"], "label")
    assert (texts, labels) == (["one, two", "café", "a\nb"], ["1", "", "007"])
    Path("in.xlsx").write_bytes(Path("in.xlsx").read_bytes()[:-50])
    with pytest.raises(UserError, match=r"in\.xlsx cannot be read as a workbook"):
        read_texts(Path("in.xlsx"), ["text"], "label")


def test_formulas_are_guarded_and_numbers_are_not():
    formulas = ["=1", " +a", "-1+2", "@sum", "-"]
    assert [guarded(cell) for cell in formulas] == [f"'{cell}" for cell in formulas]
    assert [unguarded(guarded(cell)) for cell in formulas] == formulas
    others = ["-1", "+2.5", "-1,5", "-1e-3", "a-b", "'tis"]
    assert list(map(guarded, others)) == list(map(unguarded, others)) == others


def test_a_long_cell_is_read_and_the_limit_of_csv_stays():
    before = csv.field_size_limit()
    assert len(texts_of("text\n" + "a" * 200_000)[0]) == 200_000
    assert csv.field_size_limit() == before < 200_000
