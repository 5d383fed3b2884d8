"""Delimited text gives the rows and types that were written."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shardpipe.storage import locate
from shardpipe.tables.contract import common_type
from shardpipe.tables.table import open_table, survey
from tests.media_corpora import write_table


@pytest.mark.parametrize("ragged", [False, True])
@pytest.mark.parametrize("separator", ",\t")
def test_the_last_row_of_a_long_table_still_decides_a_type(tmp_path, separator, ragged):
    rows = [["path", "a", "b", "c"], *[["x" * 500 + ".wav", "1", "1", ""]] * 3000]
    rows.append(["last.wav", "007", "2.5", "3", *[""] * ragged])
    (tmp_path / "t.csv").write_text("Title\n\n" + "\n".join(map(separator.join, rows)))
    table = open_table(locate(tmp_path / "t.csv"), ["path"])
    assert list(map(common_type, survey([table], []).values())) == [str, str, float, int]


cells = st.text(st.sampled_from('ab ",;\t\n'), max_size=6)


@settings(max_examples=150)
@given(st.lists(cells, min_size=1, max_size=4), st.sampled_from(",;\t"))
def test_what_a_csv_writer_writes_comes_back(tmp_path_factory, texts, separator):
    rows = [{"path": f"{n}.wav", "text": text} for n, text in enumerate(texts)]
    file = write_table(tmp_path_factory.getbasetemp() / "any.csv", rows, delimiter=separator)
    assert [row for _, row in open_table(locate(file), ["path"]).rows({})] == rows


@settings(max_examples=150)
@given(st.lists(st.text(st.sampled_from('ab ",'), max_size=5), min_size=1, max_size=4))
def test_no_row_of_an_unquoted_tsv_vanishes(tmp_path_factory, texts):
    file = tmp_path_factory.getbasetemp() / "any.tsv"
    file.write_text("path\ttext\n" + "".join(f"{n}.wav\t{text}\n" for n, text in enumerate(texts)))
    found = [row["text"] for _, row in open_table(locate(file), ["path"]).rows({})]
    assert len(found) == len(texts) and (found == texts or '""' in "".join(texts))
