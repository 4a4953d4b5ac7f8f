"""`outrider batch` on tables: templates, ids, kept columns and a schema's fields."""

import datetime
import decimal
import json
import logging
import signal
import subprocess
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from outrider import OutriderError, Sampling
from outrider.batch import job
from outrider.batch.answering import COLUMNS, Task
from outrider.batch.prompt_template import PromptTemplate
from outrider.batch.rows import Input
from outrider.batch.schema_fields import fields_of
from outrider.sampling.options import derived_seed
from tests import tiny
from tests.batch import reviews
from tests.cli.test_commands import OUTRIDER, invoke
from tests.sweeps import quick_and_full


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def echo(
    content, name="in.csv", output="out.jsonl", schema=None, template=None, limit=None, **options
):
    """Run a job whose answers are its prompts. One that ends in "..." counts as cut off."""

    def answerer(task, rows):
        for number, row in rows:
            echo.answered.append(row.id)
            reason = "error" if row.error else "length" if row.prompt[-3:] == "..." else "stop"
            values = (row.id, row.prompt, reason, 1, 1, row.error)
            yield number, dict(zip(COLUMNS, values, strict=True))

    echo.answered = []
    if content is not None:
        Path(name).write_text(content if isinstance(content, str) else json.dumps(content))
    source = Input(Path(name), template=template and PromptTemplate(template), **options)
    fields = fields_of(Sampling(response_format=schema).format) if schema else {}
    job.check_files(source, path := Path(output))
    echo.facts = job.run(
        job.Job(source, path, Task(Sampling()), {}, fields=fields, limit=limit), answerer
    )
    if path.suffix == ".parquet":
        return pyarrow.parquet.read_table(path)
    if path.suffix == ".csv":
        return reviews.read(path)
    return [json.loads(line, parse_constant=pytest.fail) for line in path.read_text().splitlines()]


def column(rows, name):
    return [row[name] for row in rows]


def added(row):
    return {name: value for name, value in row.items() if name not in COLUMNS}


@quick_and_full("count", 80, 200)
def test_an_export_of_reviews_gets_its_labels_and_survives_a_kill(target, plain, count, caplog):
    written = reviews.export(Path("reviews.csv"), count)
    command = ["batch", target, "reviews.csv", "labels.csv", *reviews.FLAGS]
    slowly = [*OUTRIDER, *command, "--max-sequences", "1"]
    with subprocess.Popen(slowly, stderr=subprocess.PIPE) as process:
        assert any(b"Answering: 10%" in line for line in process.stderr)
        process.kill()
    assert process.returncode == -signal.SIGKILL and not Path("labels.csv").exists()

    caplog.set_level(logging.INFO, "outrider.progress")
    assert f"{count} rows, of which 0 failed and 0 were cut off" in invoke(*command).stderr
    assert "Going on after" in caplog.text
    rows = reviews.read(Path("labels.csv"))
    assert list(rows[0])[:4] == ["id", "Review Text", "label", "text"]
    assert [(row["id"], row["Review Text"]) for row in rows] == list(written.items())
    alone = plain.generate_many(
        [[{"role": "user", "content": f"Classify: {review}"}] for review in written.values()],
        [
            Sampling(temperature=9, seed=derived_seed(1, id), response_format=reviews.SCHEMA)
            for id in written
        ],
    )
    assert column(rows, "label") == [json.loads(result.text)["label"] for result in alone]
    assert set(column(rows, "label")) == set(reviews.LABELS)
    assert sorted(path.name for path in Path().glob("labels*")) == ["labels.csv", "labels.csv.job"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (
            ["--template", "Classify: {reveiw text}"],
            "no column named reveiw text, which --template asks for. "
            r"Its columns are: Order No, Review Text, Price. Did you mean Review Text\?",
        ),
        ([], "messages or prompt. Its columns are: Order No, Review Text, Price. Pick one"),
        (["--column", "price", "--keep", "price, shop"], "shop, which --keep asks for"),
        (["--column", "price", "--keep", '"price, net"'], "named price, net, which"),
        (["--column", "price", "--id-column", "sku"], "sku, which --id-column asks for"),
        (["--column", "price", "--template", "{price}"], "Drop one"),
        (["--column", "price", "--fields"], "needs a --response-format"),
        (["--column", "price", "--fields", "--response-format", "json_object"], "properties"),
        (["--template", 'Write {"label": 1} for {price}'], "character 7: .* write {{ or }}"),
        (["--template", "Say {yes|no} to {price}"], r"named yes\|no, .* write {{ or }}"),
        (["--template", "{price"], "character 1"),
        (["--template", "{}"], "character 1"),
        (["--template", "{{price}}"], "names no column.* single braces"),
        (["--template", "lost.txt"], "is no file"),
    ],
)
def test_wrong_columns_are_refused_before_the_model_is_looked_for(flags, message):
    reviews.export(Path("in.csv"), 3)
    with pytest.raises(OutriderError, match=message):
        invoke("batch", "./no-such-model", "in.csv", "out.csv", *flags)
    assert list(Path().iterdir()) == [Path("in.csv")]


def test_a_template_takes_any_name_and_never_reads_a_cell_as_a_template():
    table = 'Q1: why?,"Price\n(a.b[0])",Note\n{note},}},\n,,x\n'
    first, second = echo(table, template="{{{ q1: WHY? }}} {price (a.b[0])}")
    assert first["text"] == "{{note}} }}"
    assert second["error"] == "The row has nothing in q1: WHY? or price (a.b[0])."


def test_a_template_writes_json_values_as_json_and_a_missing_one_as_nothing():
    rows = [{"a": 0}, {"A": None, "b": ["é", True]}, {"a": 1.5, "b": {"c": None}}]
    texts = column(echo(rows, "in.json", template="{a}|{b}"), "text")
    assert texts == ["0|", '|["é", true]', '1.5|{"c": null}']
    with pytest.raises(OutriderError, match=r"named c, which --template asks for.* are: a, b."):
        echo(rows, "in.json", "other.csv", template="{a}{c}")


@given(st.lists(st.sampled_from(["{{", "}}", "{a}", "{b}", "a", " ", "\n", "\\1"])), st.text())
def test_a_template_means_what_it_does_to_str_format(parts, cell):
    text = "".join([*parts, " {a}"])
    assert PromptTemplate(text).fill({"a": "x", "b": cell}) == text.format(a="x", b=cell)


def test_a_template_may_be_a_file():
    Path("prompt.txt").write_bytes("Classify:\r\n{review}\r\n".encode("utf-8-sig"))
    assert PromptTemplate.read("prompt.txt").fill({"review": "Fine"}) == "Classify:\nFine"


def test_a_row_without_an_id_never_takes_a_given_one():
    table = "sku,id,prompt\n,x,a\n1,x,b\n,x,c\n,x,d\n4,x,e\nrow-4,x,f\n"
    rows = echo(table, id_column="SKU", keep=["id"])
    assert column(rows, "id") == ["row-1", "1", 3, "row-row-4", "4", "row-4"]
    assert column(rows, "input_id") == ["x"] * 6
    given = [{"prompt": "a"}, {"prompt": "b", "id": 1}]
    assert column(echo(given, "in.json", "other.jsonl"), "id") == ["row-1", 1]


def test_kept_columns_and_fields_give_way_to_names_that_are_taken():
    schema = {"properties": {"label": {}, "Text": {}, "score": {}}}
    answer = json.dumps({"label": "new", "Text": "field", "score": 1})
    given = [{"ID": 7, "Text": answer, "input_text": "mine", "label": "old", "reasoning": "why"}]
    (row,) = echo(given, "in.json", schema=schema, column="text", keep=["*"])
    assert (row["id"], row["text"]) == (7, answer)
    assert list(added(row).items()) == [
        *[("input_input_Text", answer), ("input_text", "mine"), ("label", "old")],
        *[("input_reasoning", "why"), ("answer_label", "new"), ("answer_Text", "field")],
        ("score", 1),
    ]


def test_kept_cells_stay_beside_their_rows_also_where_those_failed():
    table = ",prompt,b,c,\n0,one,007,x,\n,,,,\n1,,y\n2,three,z,w,,extra\n"
    rows = echo(table, keep=["*"])
    assert column(rows, "finish_reason") == ["stop", "error", "error"]
    assert list(map(added, rows)) == [
        {"column 1": "0", "prompt": "one", "b": "007", "c": "x"},
        {"column 1": "1", "prompt": "", "b": "y", "c": ""},
        {"column 1": "2", "prompt": "three", "b": "z", "c": "w"},
    ]
    assert list(added(echo(None, output="b.csv", keep=["C", "b", "c"])[0])) == ["c", "b"]
    with pytest.raises(OutriderError, match="two columns named A"):
        echo("prompt,a,A\n1,2,3", output="c.csv", keep=["*"])


def test_no_header_or_cell_becomes_a_formula_and_numbers_stay_numbers():
    cells = ["=1+1", "@x", "-1+2", " +A1", "-5", "-1.234,5", -2, -1e-9, "\ud800"]
    given = [{"prompt": json.dumps({"+f": cell}), "=head": cell} for cell in cells]
    rows = echo(given, "in.json", "out.csv", {"properties": {"+f": {}}}, keep=["=head"])
    expected = ["'=1+1", "'@x", "'-1+2", "' +A1", "-5", "-1.234,5", "-2", "-1e-09", "?"]
    assert column(rows, "'=head") == column(rows, "'+f") == expected


def test_a_formula_after_another_separator_is_in_quotes():
    echo([{"prompt": "a;=1+1"}, {"prompt": "a\t@x"}, {"prompt": "a; b"}], "in.json", "out.csv")
    cells = [line.split(",")[1] for line in Path("out.csv").read_text().splitlines()[1:]]
    assert cells == ['"a;=1+1"', '"a\t@x"', "a; b"]


def test_a_long_whole_number_is_never_rounded_to_a_float():
    given = [{"prompt": "a", "m": 2**53 + 1, "n": 2**53 + 1}, {"prompt": "b", "m": 0.5, "n": 1}]
    table = echo(given, "in.json", "out.parquet", keep=["m", "n"])
    assert table["m"].to_pylist() == [str(2**53 + 1), "0.5"]
    assert table["n"].to_pylist() == [2**53 + 1, 1]


TYPED = {
    "count": pyarrow.array([2**40, None], "int64"),
    "small": pyarrow.array([float("inf"), 0.5], "float32"),
    "price": [decimal.Decimal("-1.10"), None],
    "when": [datetime.datetime(2026, 1, 2, 3, 4, tzinfo=datetime.UTC), None],
    "tags": [[{"day": datetime.date(2026, 1, 2)}], []],
    "raw": [b"\xff", b""],
    "kind": pyarrow.array(["é", "é"]).dictionary_encode(),
    "nothing": [None, None],
}


def test_parquets_types_are_kept_as_far_as_each_format_has_them():
    pyarrow.parquet.write_table(pyarrow.table(TYPED), "in.parquet")
    options = {"template": "{kind} {price} {when}", "keep": ["*"]}
    table = echo(None, "in.parquet", "out.parquet", **options)
    assert table.select(list(TYPED)) == pyarrow.parquet.read_table("in.parquet")
    when, tags = "2026-01-02T03:04:00+00:00", [{"day": "2026-01-02"}]
    row = echo(None, "in.parquet", "out.jsonl", **options)[0]
    assert list(added(row).values()) == [2**40, "Infinity", "-1.10", when, tags, "/w==", "é", None]
    assert row["text"] == f"é -1.10 {when}"
    row = echo(None, "in.parquet", "out.csv", **options)[0]
    expected = [str(2**40), "Infinity", "-1.10", when, json.dumps(tags), "/w==", "é", ""]
    assert list(added(row).values()) == expected


def test_a_column_of_an_extension_type_is_kept_by_its_values():
    flags = pyarrow.array([1, 0], "int8").cast(pyarrow.bool8())
    pyarrow.parquet.write_table(pyarrow.table({"prompt": ["a", "b"], "ok": flags}), "in.parquet")
    assert echo(None, "in.parquet", "out.parquet", keep=["ok"])["ok"].to_pylist() == [True, False]


def test_jsons_types_reach_parquet_and_mixed_ones_become_text():
    given = [
        {"prompt": "a", "whole": 1, "real": 1, "flag": True, "mixed": 1, "huge": 2**70},
        {"prompt": "b", "real": 0.5, "mixed": "x", "late": [1]},
    ]
    rows = echo(given, "in.json", "out.parquet", keep=["*"]).to_pylist()
    assert [repr(list(added(row).values())) for row in rows] == [
        repr(["a", 1, 1.0, True, "1", str(2**70), None]),
        repr(["b", None, 0.5, None, "x", None, "[1]"]),
    ]


def test_fields_have_the_schemas_types_and_are_empty_without_a_whole_answer():
    fields = {
        "stars": {"$ref": "#/$defs/Stars"},
        "score": {"type": "number"},
        "sure": {"anyOf": [{"type": "boolean"}, {"type": "null"}]},
        "tags": {"type": "array"},
    }
    definitions = {"Label": {"properties": fields}, "Stars": {"enum": [1, 2]}}
    schema = {"$ref": "#/$defs/Label", "$defs": definitions}
    answers = ['{"stars": 2, "score": 1, "tags": ["a"]}', '{"stars": 1, ...', "", '{"stars"']
    given = [{"prompt": answer} for answer in answers]

    table = echo(given, "in.json", "out.parquet", schema)
    assert list(map(str, table.schema.types[1:5])) == ["int64", "double", "bool", "string"]
    whole, *others = echo(given, "in.json", "out.jsonl", schema)
    assert added(whole) == {"stars": 2, "score": 1, "sure": None, "tags": ["a"]}
    assert list(map(added, others)) == [dict.fromkeys(fields)] * 3
    assert column(others, "text") == answers[1:]
    assert [echo.facts[name] for name in ("failed", "cut_off", "without_fields")] == [1, 1, 3]


def test_the_summary_counts_the_answers_that_were_cut_off(target):
    reviews.export(Path("in.csv"), 2)
    said = invoke("batch", target, "in.csv", "out.csv", *reviews.FLAGS, "--max-tokens", 2).stderr
    assert "0 failed and 2 were cut off by --max-tokens" in said and "empty in 2" in said


def test_the_input_may_be_edited_while_the_job_runs():
    def answerer(task, rows):
        Path("in.csv").write_text("prompt\nedited\n")
        for number, row in rows:
            yield number, dict(zip(COLUMNS, (row.id, "", "stop", 1, 1, None), strict=True))

    Path("in.csv").write_text("prompt\none\ntwo\n")
    source = Input(Path("in.csv"), keep=["prompt"])
    job.run(job.Job(source, Path("out.csv"), Task(Sampling()), {}), answerer)
    assert column(reviews.read(Path("out.csv")), "prompt") == ["one", "two"]


@pytest.mark.parametrize(
    ("change", "name"),
    [
        ({"template": "{a}!"}, "template"),
        ({"id_column": "a"}, "id_column"),
        ({"keep": ["a"]}, "--keep"),
        ({"schema": reviews.SCHEMA}, "--fields"),
    ],
)
def test_a_job_with_other_columns_is_another_job(change, name):
    echo("a\n1\n", template="{a}")
    with pytest.raises(OutriderError, match=f"a job with another {name}. Choose"):
        echo(None, **{"template": "{a}"} | change)


def _stop_after_one(monkeypatch):
    record = job.Journal.record

    def record_one(*arguments):
        record(*arguments)
        raise OutriderError("stopped")

    monkeypatch.setattr(job.Journal, "record", record_one)


@pytest.mark.parametrize(
    ("file", "change", "named"),
    [
        ("tokenizer_config.json", {"chat_template": f"!{tiny.TEMPLATE}"}, "chat template"),
        ("chat_template.jinja", f"!{tiny.TEMPLATE}", "chat template"),
        ("../own.jinja", f"!{tiny.TEMPLATE}", "chat template"),
        ("generation_config.json", {"top_k": 3}, r"generation_config.json \(top_k\)"),
        ("tokenizer_config.json", {"bos_token": "<|end|>"}, r"tokenizer_config.json \(bos_token\)"),
    ],
    ids=range(5),
)
def test_a_job_does_not_go_on_after_the_models_files_have_changed(
    folder, monkeypatch, file, change, named
):
    Path("in.txt").write_text("one\ntwo\n")
    Path("own.jinja").write_text(tiny.TEMPLATE)
    command = ["batch", folder, "in.txt", "out.csv", "--max-tokens", 2, "--drafters", "none"]
    command += ["--chat-template", "own.jinja"] if "own" in file else []
    with monkeypatch.context() as patch, pytest.raises(OutriderError, match="stopped"):
        _stop_after_one(patch)
        invoke(*command)

    path = folder / file
    before = path.read_text() if path.exists() else tiny.TEMPLATE
    path.write_text(change) if isinstance(change, str) else tiny.edit_json(path, **change)
    with pytest.raises(OutriderError, match=f"a change to the model's {named}. Undo"):
        invoke(*command)
    path.write_text(json.dumps(json.loads(before), indent=7) if path.suffix == ".json" else before)
    invoke(*command)
    assert len(reviews.read(Path("out.csv"))) == 2
