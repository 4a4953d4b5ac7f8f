"""Going on with a job: after `--limit`, and after a release that read its input differently."""

import contextlib
import json
import sqlite3
from pathlib import Path

import pytest

from outrider import OutriderError
from outrider.batch import job
from outrider.batch.rows import Input
from outrider.files import writing
from outrider.files.record import Record
from tests.batch.test_tables import column, echo
from tests.cli.test_commands import invoke

TABLE = "id,prompt,note\n,a,w\nx,b,x\n1,c,y\n,d,z\n"
UNICODE_TEXT = "id\tprompt\r\n7\tone\r\n8\ttwo\r\n".encode("utf-16")


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("output", ["out.jsonl", "out.csv"])
def test_a_limit_gives_the_whole_jobs_first_rows_and_none_is_answered_twice(output):
    whole = echo(TABLE, output=f"whole-{output}", keep=["note"])
    for limit, rows, answered in [
        (2, 2, 2),
        (2, 2, 0),
        (1, 2, 0),
        (3, 3, 1),
        (None, 4, 1),
        (1, 4, 0),
    ]:
        assert echo(None, output=output, keep=["note"], limit=limit) == whole[:rows]
        assert len(echo.answered) == answered


def test_a_tried_output_that_was_edited_is_not_replaced():
    echo(TABLE, limit=1)
    Path("out.jsonl").write_text("mine")
    with pytest.raises(OutriderError, match="not this job's"):
        echo(None)
    assert Path("out.jsonl").read_text() == "mine"


def test_a_job_that_is_killed_before_it_replaces_its_tried_output_goes_on(monkeypatch):
    @contextlib.contextmanager
    def killed(*arguments, **options):
        with writing.write_whole(*arguments, **options) as file:
            yield file
            raise KeyboardInterrupt

    echo(TABLE, limit=1)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(job, "write_whole", killed)
        echo(None)
    assert column(echo(None), "text") == list("abcd") and not echo.answered


def test_the_command_says_how_many_rows_its_limit_left(target):
    Path("in.csv").write_text(TABLE)
    command = ["batch", target, "in.csv", "out.jsonl", "--max-tokens", 2]
    assert "For the other 3, run it again without" in invoke(*command, "--limit", 1).stderr
    first = Path("out.jsonl").read_text()
    said = invoke(*command).stderr
    assert "has 4 rows" in said and "other" not in said
    assert Path("out.jsonl").read_text().startswith(first)
    with pytest.raises(OutriderError, match="limit must be a whole number"):
        invoke(*command, "--limit", 0)


@pytest.mark.parametrize(
    ("limit", "difference"), [(1, "from in.txt, line 2 on"), (None, "as 2 rows and not 3")]
)
def test_a_job_whose_rows_were_misread_is_refused_and_keeps_its_files(
    monkeypatch, limit, difference
):
    def a_prompt_to_a_line(input):
        lines = input.path.read_text("utf-16").splitlines()
        return (Record.of_object("a line", {"prompt": line}) for line in lines)

    Path("in.txt").write_bytes(UNICODE_TEXT)
    with monkeypatch.context() as patch:
        patch.setattr(Input, "records", a_prompt_to_a_line)
        echo(None, "in.txt", limit=limit)
    before = Path("out.jsonl").read_text()
    with pytest.raises(OutriderError, match=f"now read differently, {difference}. Choose"):
        echo(None, "in.txt")
    assert Path("out.jsonl").read_text() == before and Path("out.jsonl.job").exists()


def test_rows_that_are_stored_as_version_1_stored_them_go_on():
    echo("id,prompt\n,a\nx,\n,c\n", limit=1)
    stored = [[1, "a", False, None, None], ["x", "", False, None, "other words"], [3, "c"]]
    with contextlib.closing(sqlite3.connect("out.jsonl.job")) as database, database:
        database.execute("PRAGMA user_version = 1")
        for number, row in enumerate(stored, 1):
            database.execute("UPDATE rows SET row = ? WHERE number = ?", (json.dumps(row), number))
    assert column(echo(None), "text") == ["a", "", "c"] and echo.answered == ["x", 3]
