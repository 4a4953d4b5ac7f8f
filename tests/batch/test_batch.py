import codecs
import contextlib
import csv
import datetime
import itertools
import json
import logging
import resource
import sqlite3
import subprocess

import pyarrow
import pyarrow.parquet
import pytest

from outrider import Engine, Model, OutriderError, Sampling
from outrider.batch import job
from outrider.batch.answering import Task, answer_rows
from outrider.batch.rows import Input
from outrider.sampling.options import derived_seed
from tests import tiny
from tests.cli.test_commands import OUTRIDER, invoke

SAMPLING = Sampling(temperature=1, seed=7, max_tokens=8)
PROMPTS = {"a": "one, two", "b": 'a "naïve"\ntype', "c": "three; four"}
TABLE = 'id,prompt\na,"one, two"\nb,"a ""naïve""\ntype"\nc,"three; four"\n'
LINES = "".join(json.dumps({"id": id, "prompt": prompt}) + "\n" for id, prompt in PROMPTS.items())


@pytest.fixture
def run(plain, tmp_path):
    def run(content, name="in.jsonl", output="out.jsonl", most=None, column=None, **changes):
        def answerer(task, rows):
            for count, answer in enumerate(answer_rows(plain, task, rows, 2)):
                if count == most:
                    raise KeyboardInterrupt
                run.answered += 1
                yield answer

        if content is not None:
            (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        task, path = Task(Sampling(**vars(SAMPLING) | changes)), tmp_path / output
        job.check_files(source := Input(tmp_path / name, column), path)
        job.run(job.Job(source, path, task, {}), answerer)
        return list(map(json.loads, path.read_text().splitlines())) if "jsonl" in output else path

    run.answered = 0
    return run


@pytest.fixture
def expected(plain):
    def alone(id):
        sampling = Sampling(**vars(SAMPLING) | {"seed": derived_seed(7, id)})
        return plain.generate([{"role": "user", "content": PROMPTS[id]}], sampling).text

    return [(id, alone(id)) for id in PROMPTS]


def texts(rows):
    return [(row["id"], row["text"]) for row in rows]


def semicolons(text):
    return text.replace("id,", "id;").replace(',"', ';"')


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("in.jsonl", LINES),
        ("in.jsonl", codecs.BOM_UTF8 + LINES.replace("}\n", "}\r\n\r\n").encode()),
        ("in.json", json.dumps(list(map(json.loads, LINES.splitlines())), indent=2)),
        ("in.jsonl", json.dumps(list(map(json.loads, LINES.splitlines())))),
        ("in.csv", TABLE),
        ("in.csv", ("Our prompts\n\n" + TABLE.title()[:10] + TABLE[10:] + ",\n").encode("utf-16")),
        ("in.csv", semicolons(TABLE).replace("\n", "\r\n")),
        ("in.tsv", TABLE.replace("id,", "ID\t").replace(',"', '\t"')),
    ],
    ids=range(8),
)
def test_files_saved_in_any_ordinary_way_give_each_rows_solo_answer(run, expected, name, content):
    assert texts(run(content, name)) == expected


def test_parquet_goes_in_and_out(run, expected, tmp_path):
    messages = [[{"role": "user", "content": prompt}] for prompt in PROMPTS.values()]
    table = pyarrow.table({"ID": list(PROMPTS), "messages": messages})
    pyarrow.parquet.write_table(table, tmp_path / "in.parquet")
    path = run(None, "in.parquet", "out.parquet", logprobs=0)
    assert texts(rows := pyarrow.parquet.read_table(path).to_pylist()) == expected
    assert len(json.loads(rows[0]["logprobs"])) == rows[0]["completion_tokens"]


def test_openais_format_is_read_and_a_bad_row_fails_alone(run, plain):
    chat = {"messages": [{"role": "developer", "content": [{"type": "text", "text": "Hi"}]}]}
    requests = [
        {"custom_id": "x", "body": chat | {"max_completion_tokens": 3, "logit_bias": {"70": 100}}},
        {"custom_id": "y", "url": "/v1/completions", "body": {"prompt": "Hi", "temperature": 0}},
        {"body": chat | {"n": 2}},
        {"body": chat | {"temperature": "hot"}},
        {"prompt": "long " * 999},
        {"messages": [{"role": "user"}]},
        {"prompt": "\ud800"},
        {"other": 1},
        {"prompt": "Hi"} | chat,
        {"body": {"prompt": "Hi"} | chat},
    ]
    x, y, *bad = run("\n".join([*map(json.dumps, requests), "{oops"]))
    assert x["text"] == plain.bytes_of(70).decode() * 3 and x["error"] is None
    assert y["text"] == plain.generate("Hi", Sampling(max_tokens=8)).text
    causes = ["sets n", "temperature", "Shorten", "content", "Unicode", "needs a"]
    causes += ["both prompt and messages", "both prompt and messages", "not JSON"]
    for number, (row, cause) in enumerate(zip(bad, causes, strict=True), 3):
        assert (row["id"], row["finish_reason"]) == (number, "error") and cause in row["error"]


def test_a_stopped_job_goes_on_with_its_drawn_seed_and_repeats_no_row(run, tmp_path):
    with pytest.raises(KeyboardInterrupt):
        run(LINES, most=2, seed=None)
    assert not (tmp_path / "out.jsonl").exists()
    with pytest.raises(OutriderError, match="another max_tokens"):
        run(LINES, seed=None, max_tokens=9)
    rows = run(LINES, seed=None)
    assert run(LINES, seed=None) == rows and run.answered == 3
    (tmp_path / "out.jsonl").unlink()
    assert run(LINES, seed=None) == rows


def test_a_job_begun_with_other_arithmetic_goes_on_and_says_so_once(run, tmp_path, caplog):
    with pytest.raises(KeyboardInterrupt):
        run(LINES, most=1)
    with contextlib.closing(sqlite3.connect(tmp_path / "out.jsonl.job")) as database, database:
        database.execute("DELETE FROM facts WHERE name = 'arithmetic'")  # as release 0.1 wrote it
    with pytest.raises(KeyboardInterrupt):
        run(None, most=1)
    assert len(run(None)) == run.answered == 3
    assert caplog.text.count("begun by a release that rounds differently") == 1


def test_another_jobs_output_is_never_touched(run, tmp_path):
    run(LINES)
    with pytest.raises(OutriderError, match="another input"):
        run(LINES + '{"prompt": "more"}')
    (tmp_path / "mine.csv").write_text("mine")
    with pytest.raises(OutriderError, match="not this job's"):
        run(LINES, output="mine.csv")
    assert [path.read_text() for path in tmp_path.glob("mine*")] == ["mine"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("in.jsonl", LINES * 2, "id 'a' stands twice: in .* line 1 and in .* line 4"),
        ("in.csv", "question,context\na,b", "question, context. Pick one with --column"),
        ("in.jsonl", '{"question": "a"}', "question. Pick one with --column"),
        ("in.json", '[\n{"prompt": "a"},\n{"prompt": "b"', "line 3, is not JSON"),
        ("in.json", "[]", "no prompts"),
        ("in.json", '// ours\n[{"prompt": "a"}]', "line 1 is not JSON"),
        ("in.csv", "", "no prompts. It needs a header"),
        ("in.csv", b"\xef\xbb\xbfprompt\nna\xefve", "line 2, is not UTF-8"),
        ("in.parquet", "no", "as Parquet"),
        ("in.jsonl", "\n", "no prompts"),
    ],
)
def test_a_bad_file_is_refused_before_any_work(run, tmp_path, name, content, message):
    with pytest.raises(OutriderError, match=message):
        run(content, name)
    assert not run.answered and [path.name for path in tmp_path.iterdir()] == [name]


def test_a_wrong_option_stops_the_job_and_can_be_put_right(run, expected):
    with pytest.raises(OutriderError, match="stop_tokens names token"):
        run(LINES, stop_tokens=[999])
    assert texts(run(LINES)) == expected


def test_a_cell_that_starts_like_a_formula_stays_text(run):
    format = {"type": "lark", "grammar": 'start: "=1+1"'}
    with run("id,q\n@x,a", "in.csv", "out.csv", column="Q", response_format=format).open() as file:
        assert texts(csv.DictReader(file)) == [("'@x", "'=1+1")]


def test_a_full_disk_ends_with_a_clear_error_and_keeps_finished_rows(
    target, plain, tmp_path, caplog
):
    (tmp_path / "in.txt").write_text("the type\n" * 150)
    command = ["batch", target, tmp_path / "in.txt", tmp_path / "out.csv", "--max-tokens", "4"]

    def small_disk():
        resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, 200_000))

    first = subprocess.run(
        [*OUTRIDER, *command], capture_output=True, text=True, preexec_fn=small_disk
    )
    assert first.returncode == 1 and "Finished rows are kept" in first.stderr.splitlines()[-1]
    caplog.set_level(logging.INFO, "outrider.progress")
    assert "150 rows, of which 0 failed" in invoke(*command).stderr
    assert "Going on after" in caplog.text


def test_a_job_keeps_its_date_past_midnight(target, tmp_path):
    engine = Engine(Model(target, chat_template="{{ strftime_now('%j %Y') }}" + tiny.TEMPLATE))
    (tmp_path / "in.jsonl").write_text(LINES)

    def run(output, date, most=None):
        def answerer(task, rows):
            yield from itertools.islice(answer_rows(engine, task, rows, 1), most)
            if most:
                raise KeyboardInterrupt

        task = Task(SAMPLING, date=date and datetime.date.fromisoformat(date))
        job.run(job.Job(Input(tmp_path / "in.jsonl"), tmp_path / output, task, {}), answerer)
        return (tmp_path / output).read_text()

    with pytest.raises(KeyboardInterrupt):
        run("a.jsonl", "2001-02-03", most=1)
    with pytest.raises(OutriderError, match="another date, 2001-02-03"):
        run("a.jsonl", "2001-02-04")
    assert run("a.jsonl", None) == run("b.jsonl", "2001-02-03") != run("c.jsonl", "1999-12-31")
