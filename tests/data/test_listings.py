import csv
import io

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.helpers import labels
from unireid import UserError
from unireid.data import read_dataset
from unireid.utils.files import read_csv, write_csv


def test_text_that_is_not_utf8_is_named_by_its_line(tmp_path):
    (tmp_path / "a.csv").write_bytes("path,identity\na.jpg,1\nb.jpg,Zoë".encode("cp1252"))
    with pytest.raises(UserError, match=r"a\.csv, line 3: .*CSV UTF-8"):
        read_dataset(tmp_path / "a.csv")


TEXT = st.text(st.sampled_from("07NAone é人\"',;\t|=\n"), min_size=1).map(str.strip).filter(bool)


@given(
    st.lists(st.tuples(TEXT.filter("None".__ne__), TEXT), min_size=1, max_size=5),
    st.sampled_from(",;\t"),
    st.sampled_from(["\n", "\r\n"]),
    st.sampled_from(["", "\ufeff", "My people, June\n\n"]),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_whatever_a_spreadsheet_writes_is_read_back(
    tmp_path_factory, rows, separator, ending, above, quoting
):
    text, file = io.StringIO(), tmp_path_factory.mktemp("sheet") / "people.csv"
    writer = csv.writer(text, delimiter=separator, lineterminator=ending, quoting=quoting)
    writer.writerows(
        [[" Path", "IDENTITY ", "Caption"], [], *([f"a\\{n}.jpg", *row] for n, row in enumerate(rows))]
    )
    file.write_bytes((above + text.getvalue()).encode())
    table = read_dataset(file)
    assert list(zip(table["identity"], table["captions"], strict=True)) == [
        (who, [said]) for who, said in rows
    ]
    assert table["path"][0] == str(file.parent / "a" / "0.jpg")


@given(st.lists(st.text(st.sampled_from("=+-@'1a_%, "), min_size=1).filter(str.strip), min_size=1))
@pytest.mark.slow
def test_text_is_written_as_no_formula_and_read_back_whole(tmp_path_factory, texts):
    write_csv(pd.DataFrame({"text": texts}), file := tmp_path_factory.mktemp("sheet") / "out.csv")
    assert read_csv(file, ["text"])["text"].tolist() == texts
    cells = [row[0] for row in csv.reader(file.read_text().splitlines())]
    assert all(cell[0] not in "=+-@" or cell[1:].isdigit() for cell in cells)


def test_a_header_may_hold_its_separator_in_quotes(tmp_path):
    (tmp_path / "a.csv").write_text('path,"height, cm",identity,camera\na.png,170,007,door')
    assert read_dataset(tmp_path / "a.csv")[["identity", "camera"]].to_numpy().tolist() == [["007", "door"]]


CLEAN = """path,identity,camera,split,caption
a/1.jpg,007,1,train,"Red, long."
a/1.jpg,007,1,train,None
2.jpg,NA,2,test,
"""


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        "My people\n\n" + CLEAN.replace("path,identity", " Path , IDENTITY").replace("a/", "a\\") + ",,,,\n",
        *(CLEAN.replace(",", mark).replace(f"Red{mark}", "Red,") for mark in ";\t"),
    ],
)
def test_a_csv_as_people_save_it(tmp_path, text):
    (tmp_path / "people.csv").write_bytes(text.encode())
    table = read_dataset(tmp_path / "people.csv")
    assert labels(table) == [("007", "1", "train"), ("NA", "2", "test")]
    assert table["captions"].tolist() == [["Red, long.", "None"], []]
    assert table["path"][0] == str(tmp_path / "a/1.jpg")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"file,who\n1.jpg,1\n", "no header row"),
        (b"path,identity\n1.jpg,1\n1.jpg,2\n", "line 3.*another identity"),
        (b"path,identity,caption\n1.jpg,1,red, long\n", "line 2.*quotes"),
        (b"path,identity,split\n1.jpg,1,dev\n", "line 2.*split"),
        ("path,identity\né.jpg,1\n".encode("cp1252"), "UTF-8"),
    ],
)
def test_a_bad_csv_is_explained(tmp_path, content, message):
    (tmp_path / "people.csv").write_bytes(content)
    with pytest.raises(UserError, match=message):
        read_dataset(tmp_path / "people.csv")
