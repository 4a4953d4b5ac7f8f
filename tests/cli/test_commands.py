import dataclasses
import functools
import inspect
import json
import logging
import os
import re
import signal
import subprocess
import sys

import pytest
import typer.testing

from outrider import Engine, Model, Sampling
from outrider.cli import app, main
from outrider.cli.terminal import harmless
from tests import tiny

OUTRIDER = [sys.executable, "-m", "outrider"]
HELLO = [{"role": "user", "content": "Hello"}]
# Otherwise each call builds all the commands from their signatures again.
typer.testing._get_command = functools.cache(typer.testing._get_command)


def invoke(*arguments, stdin=None):
    result = typer.testing.CliRunner().invoke(
        app, list(map(str, arguments)), input=stdin, catch_exceptions=False
    )
    assert result.exit_code == 0, result.stderr
    return result


def test_every_option_has_a_flag_of_the_same_name():
    names = {field.name for kind in (Model, Sampling) for field in dataclasses.fields(kind)}
    names |= set(inspect.signature(Engine).parameters)
    flags = re.findall(r"--([a-z-]+)", invoke("generate", "--help").stdout)
    assert names - {flag.replace("-", "_") for flag in flags} == {"source", "target"}


def test_text_goes_to_standard_output_and_the_gain_to_standard_error(target, draft, plain):
    options = ["--max-tokens", 40, "--drafters", f"model:{draft}", "--draft-tokens", 3]
    run = invoke("generate", target, *options, stdin=b"\xef\xbb\xbfHello\r\n")
    assert run.stdout_bytes.decode() == plain.generate(HELLO, Sampling(max_tokens=40)).text + "\n"
    assert re.search(r"\d+ of \d+ guesses accepted", run.stderr.splitlines()[-1])


def test_json_holds_the_whole_result(target, plain):
    options = ["--temperature", 0.8, "--seed", 3, "--max-tokens", 9, "--logit-bias", "70=4"]
    found = json.loads(invoke("generate", target, "Hello", "--raw", "--json", *options).stdout)
    expected = plain.generate(
        "Hello", Sampling(temperature=0.8, seed=3, max_tokens=9, logit_bias={70: 4})
    )
    for name in ("text", "tokens", "finish_reason", "seed"):
        assert found[name] == getattr(expected, name)
    assert {"steps", "drafted", "accepted", "decode_tokens_per_second"} <= found["metrics"].keys()


def test_show_guesses_colours_tokens_by_drafter(target, draft, plain):
    options = ["--max-tokens", 60, "--drafters", f"lookup,model:{draft}", "--draft-tokens", 3]
    run = invoke("generate", target, "Hello", "--show-guesses", *options)
    assert "\x1b[36mmodel:" in run.stderr
    assert "\x1b[36m" in run.stdout
    text = plain.generate(HELLO, Sampling(max_tokens=60)).text
    assert re.sub(r"\x1b\[\d+m", "", run.stdout) == harmless(text) + "\n"


def test_control_characters_are_spelt_out_for_a_terminal():
    assert harmless("a\x1b[2J\r\x9b\tb\n") == "a\\x1b[2J\\r\\x9b\tb\n"


@pytest.mark.parametrize("flag", ["--observe", "--prediction", "--memory"])
def test_files_feed_lookup(target, tmp_path, flag):
    letters = [part for token in range(66, 92) for part in ("--logit-bias", f"{token}=50")]
    command = ["generate", target, "Hello", "--json", "--max-tokens", 60, "--draft-tokens", 5]
    command += ["--temperature", 5, "--seed", 1, *letters]
    file = tmp_path / "file"
    first = json.loads(invoke(*command, "--memory", file).stdout)
    if flag != "--memory":
        file.write_text(first["text"], encoding="utf-16")
    second = json.loads(invoke(*command, flag, file).stdout)
    assert second["tokens"] == first["tokens"]
    assert second["metrics"]["accepted"] > first["metrics"]["accepted"] + 20


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([" "], "The prompt is empty"),
        (["word " * 300], "Shorten it by"),
        (["Hi", "--temperature", "nan"], "temperature must be"),
        (["Hi", "--drafters", "psychic"], "lookup, recycle"),
        (["Hi", "--observe", "no-such-file"], "Cannot read no-such-file"),
    ],
)
def test_bad_input_gets_one_line_and_a_failing_exit(
    target, plain, arguments, message, monkeypatch, capfd, caplog
):
    monkeypatch.setattr(sys, "argv", ["outrider", "generate", str(target), *arguments])
    # `main` sets up the log for good, and these two undo that after the test.
    monkeypatch.setattr(logging.getLogger("outrider"), "handlers", [])
    caplog.set_level(logging.INFO, "outrider.progress")
    with pytest.raises(SystemExit) as ended:
        main()
    stdout, stderr = capfd.readouterr()
    assert (ended.value.code, stdout, stderr.count("\n")) == (1, "", 1)
    assert message in stderr


@pytest.mark.parametrize("ending", ["Ctrl-C", "closed pipe"])
def test_an_answer_that_is_cut_off_ends_quietly(folder, ending):
    tiny.edit_json(folder / "config.json", max_position_embeddings=10**6)
    command = [*OUTRIDER, "generate", folder, "Hi", "--min-tokens", "900000"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert process.stdout.read(1)
        process.send_signal(signal.SIGINT) if ending == "Ctrl-C" else process.stdout.close()
        assert process.wait(60) == (130 if ending == "Ctrl-C" else 1)
        assert process.stderr.read().splitlines()[-1].startswith(b"Drafters")


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_output_to_a_full_disk_is_named(target):
    with open("/dev/full", "w") as full:
        command = [*OUTRIDER, "generate", target, "Hi", "--max-tokens", "9"]
        run = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, text=True)
    assert run.returncode == 1
    assert run.stderr.splitlines()[-1] == "Error: Cannot write the output: No space left on device."


def test_a_program_may_exit_while_a_stream_runs(folder):
    tiny.edit_json(folder / "config.json", max_position_embeddings=10**6)
    program = (
        "import sys, outrider as o; "
        "s = o.Engine(sys.argv[1]).stream('Hi', o.Sampling(min_tokens=900000)); next(s)"
    )
    run = subprocess.run([sys.executable, "-c", program, folder], capture_output=True, timeout=60)
    assert (run.returncode, run.stderr) == (0, b"")


def test_bench_writes_a_table_json_and_a_plot(target, draft, tmp_path):
    lines = [{"task": "$a^{|", "prompt": "Hello"}, {"task": "b", "messages": HELLO}]
    (file := tmp_path / "prompts.jsonl").write_text("\n".join(map(json.dumps, lines)))
    options = ["--drafters", "lookup", "--drafters", f"model:{draft}", "--draft-tokens", 2]
    run = invoke("bench", target, file, "--max-tokens", 30, "--output", tmp_path / "out", *options)
    assert run.stdout.count("2 of 2") == 3
    report = json.loads((tmp_path / "out.json").read_text())
    assert report["same_tokens"] is True
    assert [each["prompt"] for each in report["runs"]] == [0, 0, 0, 1, 1, 1]
    steps = [each["answer"]["steps"] for each in report["runs"]]
    assert steps[4] > 25  # the same prompt again, with no memory of the first time
    assert steps[2] < steps[0]
    assert (tmp_path / "out.png").read_bytes().startswith(b"\x89PNG")


def test_piped_input_joins_a_prompt_only_if_asked(target, plain):
    flags, chat = ["--max-tokens", "5"], [{"role": "user", "content": "Sum up\n\nA text"}]
    joined = invoke("generate", target, "Sum up", "--with-input", *flags, stdin="A text\n")
    assert joined.stdout_bytes.decode() == plain.generate(chat, Sampling(max_tokens=5)).text + "\n"
    run = subprocess.run([*OUTRIDER, "generate", target, "Hi", *flags], input=b"x", stderr=-1)
    assert b"unless you give --with-input" in run.stderr
