"""CSV and TSV files, as people and spreadsheets save them."""

import pytest

from textmix import CsvDataSource, TextmixError

ROWS = [
    {"id": "007", "text": "NA"},
    {"id": "1.50", "text": 'two\nlines, "quoted"'},
    {"id": "2024-01-02", "text": ""},
]
CLEAN = 'id,text\n007,NA\n1.50,"two\nlines, ""quoted"""\n2024-01-02,\n'


def separated(delimiter):
    return CLEAN.replace(", ", "?").replace(",", delimiter).replace("?", ", ")


@pytest.mark.parametrize("columns", [None, ["id", "text"]])
@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        separated(";"),
        separated("\t"),
        separated("|"),
        separated(", "),
        separated(", ").replace('50, "', '50,"'),
        "Survey results\n" + separated("; "),
        CLEAN.replace("\n", "\r\n"),
        "\n" + CLEAN.replace("NA\n", "NA\n\n,\n  \n") + "\n\n",
        "Survey results\n" + CLEAN,
        "Survey results,\n,\n" + CLEAN,
        "Survey results, May\nAll rows\n\n" + separated(";"),
        "sep=;\n" + separated(";"),
        CLEAN.replace("id,text", " id , text "),
        CLEAN.replace("NA\n", "NA\nid,text\n"),
    ],
)
def test_a_table_saved_another_way_gives_the_same_text(write, read, text, columns):
    assert read(CsvDataSource(write(text), columns=columns)) == ROWS


def test_columns_match_the_header_in_any_case_and_order(write, read):
    files = [write(text)["train"] for text in ("ID,Text ,more\n1,a,x\n", "text;id\nb;2\n")]
    source = CsvDataSource({"train": files}, columns=["id", "text"])
    assert read(source) == [{"id": "1", "text": "a"}, {"id": "2", "text": "b"}]


def test_a_file_with_no_header_takes_its_names_from_columns(write, read):
    files = write("a\tb\nc\td\n")
    with pytest.raises(TextmixError, match=r"no column 'x'.*header=False"):
        read(CsvDataSource(files, columns=["x", "y"]))
    source = CsvDataSource(files, columns=["x", "y"], header=False)
    assert read(source) == [{"x": "a", "y": "b"}, {"x": "c", "y": "d"}]


@pytest.mark.parametrize(
    "line, message",
    [
        ("no tab", "expected 2 tab-separated fields, found 1"),
        ("one\ttoo\tmany", "expected 2 tab-separated fields, found 3"),
        ('"Stop," he said\tx', "a field opens with a quote"),
        ('"never closed\tx', "a field opens with a quote"),
    ],
)
def test_a_bad_third_line_is_named_or_counted(write, read, skipped, line, message):
    files = write(f"en\tde\na\tb\n{line}\nc\td\n", "pairs.tsv")
    with pytest.raises(TextmixError, match=f"pairs.tsv, line 3: {message}"):
        read(CsvDataSource(files))
    source = CsvDataSource(files, on_error="skip")
    assert read(source) == [{"en": "a", "de": "b"}, {"en": "c", "de": "d"}]
    assert skipped(source) == 1


def test_a_space_that_starts_a_value_stays_unless_the_header_has_one_too(write, read):
    assert read(CsvDataSource(write("a,b\n1, x\n"))) == [{"a": "1", "b": " x"}]
    assert read(CsvDataSource(write("a, b\n1,  x\n"))) == [{"a": "1", "b": " x"}]
    assert read(CsvDataSource(write("1, x\n2, y\n"), ",", ["a", "b"], header=False))[0]["b"] == " x"


def test_quotes_can_be_plain_text(write, read):
    source = CsvDataSource(write('en\tde\n"Stop," he said\t"Halt\n'), quoted=False)
    assert read(source) == [{"en": '"Stop," he said', "de": '"Halt'}]


def test_a_line_is_counted_past_quoted_newlines_and_many_chunks(write, read, tiny_pieces):
    with pytest.raises(TextmixError, match="line 302: expected 2"):
        read(CsvDataSource(write("a,b\n" + '1,"x\ny\nz"\n' * 100 + "2\n")))


def test_an_ambiguous_delimiter_is_an_error_that_names_the_argument(write, read):
    files = write("a,b;c\n1,2;3\n")
    with pytest.raises(TextmixError, match="Pass delimiter=',' or delimiter=';'"):
        read(CsvDataSource(files))
    assert read(CsvDataSource(files, ";")) == [{"a,b": "1,2", "c": "3"}]


def test_a_name_that_heads_two_columns_is_an_error_unless_it_is_not_read(write, read):
    files = write("a,a,b\n1,2,3\n")
    with pytest.raises(TextmixError, match="2 columns named 'a'"):
        read(CsvDataSource(files))
    assert read(CsvDataSource(files, columns=["b"])) == [{"b": "3"}]


def test_a_table_of_one_column_keeps_its_first_rows(write, read):
    rows = ["first", "a; b", "c; d", "e; f"]
    files = write("\n".join(["text", *rows]))
    assert read(CsvDataSource(files, columns=["text"])) == [{"text": row} for row in rows]
    assert read(CsvDataSource(files, ",")) == [{"text": row} for row in rows]
