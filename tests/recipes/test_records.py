import csv
import gzip
import io
import json
import lzma
import tracemalloc
import zipfile
from collections import Counter
from pathlib import Path

import pandas as pd
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from lightning_hpu_recipes.bert import BertDataModule
from lightning_hpu_recipes.common.data.formats import RECORD_LIMIT, FileOptions
from lightning_hpu_recipes.common.data.records import list_files, read_file
from lightning_hpu_recipes.common.errors import RecipeError
from lightning_hpu_recipes.t5 import T5DataModule
from tests.recipes import tiny

COLUMNS = {"text_column": "text", "summary_column": "summary"}
ROWS = [("Café, «crème»; brûlée", "NA"), ('She said "no"\nand left', "null"), ("007", "1.50")]
OBJECTS = [{"id": number, "text": text, "summary": summary} for number, (text, summary) in enumerate(ROWS)]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in OBJECTS)


def table(rows=ROWS, header=("text", "summary"), **dialect):
    file = io.StringIO()
    csv.writer(file, lineterminator="\n", **dialect).writerows([header, *rows])
    return file.getvalue()


def zipped(*texts):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        for number, text in enumerate(texts):
            archive.writestr(f"{number}.csv", text)
    return file.getvalue()


def read(name, content, columns=COLUMNS, notes=None, **options):
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    (path,) = list_files(name)
    return list(read_file(path, columns, FileOptions(**options), Counter() if notes is None else notes))


SAVED = {
    "clean": ("a.csv", table(), {}),
    "excel": ("A [1].CSV", "\ufeff" + table(delimiter=";").replace("\n", "\r\n"), {}),
    "old mac": ("a.csv", table().replace("\n", "\r"), {}),
    "headers": ("a.csv", table(header=(" Text ", "SUMMARY\xa0")), {}),
    "blank rows": ("a.csv", "\n,\n" + table([ROWS[0], (), ("", " "), *ROWS[1:]]) + ",\n\n", {}),
    "other columns": ("a.csv", table([(1, s, t, "") for t, s in ROWS], ("", "summary", "text", "")), {}),
    "tabs": ("a.tsv", table(delimiter="\t"), {}),
    "title": ("a.csv", "Exported today\n\n" + table(), {"skip_rows": 2}),
    "windows": ("a.csv", table().encode("cp1252"), {"encoding": "cp1252"}),
    "unicode text": ("a.txt", table(delimiter="\t").encode("utf-16"), {"encoding": "utf-16", "file_format": "tsv"}),
    "gzip": ("a.csv.gz", gzip.compress(table().encode()), {}),
    "zip": ("a.csv.zip", zipped(table()), {}),
    "lines": ("a.jsonl", "\ufeff" + LINES.replace("\n", "\r\n\r\n"), {}),
    "lines as json": ("a.json", LINES, {}),
    "xz": ("a.jsonl.xz", lzma.compress(LINES.encode()), {}),
    "array": ("a.json", json.dumps(OBJECTS, indent=2).replace('"1.50"', "1.50"), {}),
    "wrapped": ("a.json", json.dumps({"version": 1, "data": OBJECTS}), {}),
    "parquet": ("a.parquet", pd.DataFrame(OBJECTS).rename(columns=str.title).to_parquet(), {}),
}


@pytest.mark.parametrize("case", SAVED)
def test_a_file_as_people_save_it_gives_the_clean_result(case):
    name, content, options = SAVED[case]
    assert read(name, content, **options) == ROWS


def test_a_crlf_within_a_cell_is_data():
    rows = pd.DataFrame([pair := ("a\r\nb\rc\nd", "e\r\n")], columns=["text", "summary"])
    saved = {"a.json": rows.to_json(orient="records"), "a.parquet": rows.to_parquet(), "a.csv": rows.to_csv()}
    for name, content in saved.items():
        assert read(name, content) == [pair], name
    assert read("joined.csv", table() + "f,g\r\nh,i\r\n") == [*ROWS, ("f", "g"), ("h", "i")]


WRONG = {
    "title": ("a.csv", "Exported today\n\n" + table(), "--data.skip_rows 2"),
    "column": ("a.csv", table(header=("article", "summary")), r"no column 'text'.*'article'.*--data.text_column"),
    "key": ("a.jsonl", LINES + '{"text": "x"}', r"line 4 has no column 'summary'.*--data.summary_column"),
    "twice": ("a.csv", "text,summary,text\na,b,c\n", "2 columns called 'text'"),
    "empty": ("a.csv", "", "empty"),
    "empty json": ("a.json", "\n", "empty"),
    "header only": ("a.csv", "text,summary\n", "empty"),
    "cell": ("a.csv", "text,summary\na,b\n\nc,\n", r"row 4 is empty under 'summary'.*--data.skip_empty"),
    "null": ("a.jsonl", '{"text": "a", "summary": null}', "line 1 is empty"),
    "encoding": ("a.csv", table().encode("cp1252"), "not utf-8.*--data.encoding"),
    "utf-16": ("a.jsonl", "{}".encode("utf-16-le"), "--data.encoding"),
    "more cells": ("a.csv", "text,summary\na,b,c\n", "line 2.*quotes"),
    "fewer cells": ("a.csv", "text,summary\na\nb,c\n", "row 2 has 1 of 2 cells"),
    "open quote": ("a.tsv", 'text\tsummary\n"a\tb\nc\td\n', "--data.quoted false"),
    "joined": ("a.csv", table() + table(), "row 5 repeats the header"),
    "broken line": ("a.jsonl", LINES + '{"text": "a', "line 4 is not valid JSON"),
    "list": ("a.jsonl", '{"text": ["a"], "summary": "b"}', "has a list under 'text'"),
    "strings": ("a.json", '["a"]', "item 1 is not an object"),
    "surrogate": ("a.jsonl", r'{"text": "\ud83d", "summary": "b"}', "half a character"),
    "cut off": ("a.csv.gz", gzip.compress(table().encode())[:-12], "cannot be read"),
    "two in a zip": ("a.csv.zip", zipped(table(), table()), "Multiple files"),
    "not parquet": ("a.parquet", "text", "cannot be read"),
    "workbook": ("a.xlsx", "PK", "as CSV"),
    "plain text": ("a.txt", "words", "no columns"),
}


@pytest.mark.parametrize("case", WRONG)
def test_what_is_wrong_is_named_with_its_file_and_remedy(case):
    name, content, message = WRONG[case]
    with pytest.raises(RecipeError, match=f"^{name}: .*{message}"):
        read(name, content)


@pytest.mark.parametrize("name", ["a.csv", "a.jsonl.gz"])
def test_a_record_has_a_limit_far_above_real_use(name):
    def content(size):
        text = table([("a" * size, "b")]) if name == "a.csv" else json.dumps({"text": "a" * size, "summary": "b"})
        return gzip.compress(text.encode(), 1) if name.endswith("gz") else text

    assert len(read(name, content(2_000_000))[0][0]) == 2_000_000
    with pytest.raises(RecipeError, match="over 16,777,216 characters"):
        read(name, content(RECORD_LIMIT + 1))


def test_skipped_rows_are_counted():
    notes = Counter()
    assert read("a.csv", "text,summary\na,b\n\nc,\n,d\n", notes=notes, skip_empty=True) == [("a", "b")]
    assert notes == {"blank rows skipped": 1, "rows with an empty cell skipped": 2}


def test_in_one_column_commas_are_text_and_quotes_can_be():
    one = {"text_column": "text"}
    assert read("a.csv", 'text\nyes, no\n"a, b"\n', one) == [("yes, no",), ("a, b",)]
    assert read("a.tsv", 'text\tsummary\n"Hi" he said\t"x"\n', quoted=False) == [('"Hi" he said', '"x"')]


cells = st.text(st.sampled_from("ab07é,;|\t\n\"\\' #\u2028"), min_size=1, max_size=8).map(str.strip).filter(bool)


@settings(max_examples=60, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(st.lists(st.tuples(cells, cells), min_size=1, max_size=4), st.sampled_from(",;\t|"))
def test_any_table_comes_back_as_written(rows, delimiter):
    assert read("a.csv", table(rows, delimiter=delimiter)) == rows


def test_a_data_set_is_read_by_name_with_its_own_splits(caplog):
    tiny.make_model("t5")
    Path("corpus").mkdir()
    for split, count in (("train", 9), ("validation", 3)):
        pd.DataFrame(tiny.make_data("t5", count)).to_parquet(f"corpus/{split}.parquet")
    data = T5DataModule(dataset_name="corpus", tokenizer_name_or_path="tiny", max_source_length=2)
    assert [len(data.samples(split)) for split in ("train", "validation", "test")] == [9, 3, 3]
    assert "corpus (train): 9 samples, 9 texts truncated to 2 tokens." in caplog.text
    with pytest.raises(RecipeError, match=r"corpus: the header has no column 'body'"):
        T5DataModule(dataset_name="corpus", tokenizer_name_or_path="tiny", text_column="body").setup("fit")


def test_a_changed_file_or_option_is_not_served_from_the_cache():
    tiny.make_model("t5")

    def first(text=None, **options):
        if text:
            Path("a.txt").write_text(text)
        return T5DataModule(predict_file="a.txt", tokenizer_name_or_path="tiny", **options).samples("predict")[0]

    assert first("w1", prefix="")["source"] == [4, 1]
    assert first("w2", prefix="")["source"] == [5, 1]
    assert first(prefix="w0 ")["source"] == [3, 5, 1]


def test_memory_stays_flat_when_the_corpus_grows_tenfold():
    tiny.make_model("bert")

    def peak(lines):
        Path("a.txt").write_text(lines * ("w1 " * 3 + " " * 400 + "w2\n"))
        data = BertDataModule(train_file="a.txt", tokenizer_name_or_path="tiny", max_length=6, hold_out=0)
        assert data.tokenizer
        tracemalloc.start()
        try:
            assert len(data.samples("train")) == lines
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(30_000) < 1.2 * peak(3_000)
