import csv
import io

import pytest
from hypothesis import given
from hypothesis import strategies as st

from outrider import OutriderError
from outrider.files import records
from outrider.files.records import read_records
from outrider.files.wanted import Wanted

REVIEW = Wanted(all_of={"review": "--template"})
TITLES = ["Review", "Reviews, all shops, 2026", '"Best of', "Exported;2026-01-02", "sep=;", ""]
TEXTS = ["review", "late, and broken", "a; b; c; d", 'a 5" crack', "two\nlines", "a|b", "a\tb"]


def fields(path, wanted=REVIEW):
    return [record.fields for record in read_records(path, wanted)]


@given(
    titles=st.lists(st.sampled_from(TITLES), max_size=3),
    padded=st.booleans(),
    delimiter=st.sampled_from(",;\t|"),
    texts=st.lists(st.sampled_from(TEXTS), min_size=2, max_size=8),
)
def test_the_header_is_found_and_listed_under_any_titles(
    tmp_path_factory, titles, padded, delimiter, texts
):
    table = csv.writer(file := io.StringIO(), delimiter=delimiter)
    for title in titles:
        table.writerow([title, "", ""]) if padded else file.write(f"{title}\n")
    table.writerow(["Order No", "Review", "Net\nprice"])
    table.writerows([n, text, "4,5"] for n, text in enumerate(texts))
    (path := tmp_path_factory.mktemp("table") / "in.csv").write_text(file.getvalue())

    expected = [{"order no": str(n), "review": t, "net price": "4,5"} for n, t in enumerate(texts)]
    assert fields(path) == expected
    with pytest.raises(OutriderError, match=r"Its columns are: Order No, Review, Net price\."):
        fields(path, Wanted({"prompt"}))


@pytest.mark.parametrize(
    ("content", "listed"),
    [
        ("Our shop, 2026\n\nComment\nfine\nbad\nso so\n", "Comment"),
        ("Shop\n,text,stars\n0,fine,5\n1,bad,1\n", "text, stars"),
        ("id,kind\n1,review\n2,question\n", "id, kind"),  # a cell is no header
        ("Shop;;\nname;2025;2026\nlamp;1;2\n", "name, 2025, 2026"),
        ('Shop\nid;text\n1;"' + "long\n" * 200 + '"', "id, text"),
    ],
    ids=range(5),
)
def test_a_missing_column_lists_the_real_ones(tmp_path, content, listed):
    (path := tmp_path / "in.csv").write_text(content)
    with pytest.raises(OutriderError, match=rf"Its columns are: {listed}\."):
        fields(path)


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("in.json", '["a", {"Review": "b"}, 3]', [{"prompt": "a"}, {"review": "b"}, {}]),
        ("in.json", '[\n{"review": "a"}\n]\n', [{"review": "a"}]),
        ("in", '[\n {\n "review": "a"}]', [{"review": "a"}]),
        ("in", "[INST] Hi", [{"prompt": "[INST] Hi"}]),
        ("in.txt", '[{"review": "a"}]', [{"prompt": '[{"review": "a"}]'}]),
        ("in.jsonl", '[1]\n{"review": "a"}', [{}, {"review": "a"}]),
    ],
)
def test_a_json_array_is_told_from_lines(tmp_path, name, content, expected):
    (path := tmp_path / name).write_text(content)
    assert fields(path) == expected


def test_a_json_array_has_a_limit_and_a_way_round_it(tmp_path, monkeypatch):
    monkeypatch.setattr(records, "LARGEST_TEXT", 5)
    (path := tmp_path / "in.json").write_text('["a", "b"]')
    with pytest.raises(OutriderError, match="Write one object on each line"):
        fields(path)


def test_a_single_column_keeps_its_commas_and_an_unread_format_is_named(tmp_path):
    (path := tmp_path / "one.csv").write_text('Review\ngood, really\n"so, so"\n')
    rows = read_records(path, Wanted(["review"]))
    assert [(row.fields["review"], row.problem) for row in rows] == [
        ("good, really", ""),
        ("so, so", ""),
    ]
    with pytest.raises(OutriderError, match=r"Save it as \.xlsx or CSV"):
        read_records(tmp_path / "book.ods", Wanted())
