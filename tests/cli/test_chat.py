"""`chat` through a pipe: its commands, its settings and its files."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from outrider import Engine, Sampling
from outrider.cli.chat import saved, settings
from outrider.cli.chat.conversation import Conversation, Turn
from tests import scripted
from tests.cli.test_commands import HELLO, invoke


def chat(model, *lines):
    result = invoke("chat", model, "--max-tokens", 8, "--seed", 1, stdin="\n".join(lines))
    return result.stdout_bytes.decode(), result.stderr


def test_chat_keeps_turns_and_can_undo_and_retry(target, plain):
    first = plain.generate(HELLO, Sampling(max_tokens=8)).text
    history = [*HELLO, {"role": "assistant", "content": first}, {"role": "user", "content": "More"}]
    second = plain.generate(history, Sampling(max_tokens=8)).text
    again = plain.generate(HELLO, Sampling(max_tokens=8, temperature=0.7, seed=2)).text
    lines = "/undo", "Hello", "", "More", "/exit", "Unread"
    assert chat(target, *lines)[0] == f"{first}\n{second}\n"
    assert chat(target, "Hello", "Other", "/undo", "More")[0].endswith(f"\n{second}\n")
    assert chat(target, "Hello", "/retry")[0] == f"{first}\n{again}\n"
    assert chat(target, "word " * 300, "Hello")[0] == f"{first}\n"


def test_a_full_chat_leaves_out_the_oldest_turns_and_keeps_the_system_message(
    target, plain, monkeypatch
):
    notes = invoke("chat", target, "--max-tokens", 20, stdin="Hello\n" * 9).stderr
    assert "The context is full, so the oldest" in notes
    conversation = Conversation(Sampling(max_tokens=5), "Be brief.")
    conversation.turns += [Turn(f"Question {n}", "An answer") for n in range(2000)]
    script = scripted.Script(plain, monkeypatch)
    stream, left_out = conversation.ask(plain, "Last")
    stream.close()
    assert f"Be brief.<|end|>\n<|start|>user\nQuestion {left_out}<" in script.prompts[0]
    assert 0 < left_out < len(conversation.turns) == 2000


def test_set_changes_the_next_answer_and_a_wrong_value_changes_nothing(target, plain):
    system = {"role": "system", "content": "12"}
    wanted = Sampling(max_tokens=5, seed=1, temperature=0.75, logit_bias={7: -100})
    text, notes = chat(
        target,
        *("/set temperature .75", "/set parameter num_predict 5", "/set system 12"),
        *('/set logit_bias {"7": -100}', "/set top-k 1", "/set top_k default"),
        *(
            "/set temperature hot",
            "/set temprature 1",
            "/set seed",
            "/set think 3",
            "/sve",
            "Hello",
        ),
    )
    assert text == plain.generate([system, *HELLO], wanted).text + "\n"
    for cause in ("not 'hot'", "mean temperature?", "Give seed a", "on, off", "mean /save?"):
        assert cause in notes


@pytest.mark.parametrize(
    ("words", "setting"),
    [
        ('parameter stop "a" "b\\n"', ("stop", ["a", "b\n"])),
        ("stop 5", ("stop", "5")),
        ("stop " + "[" * 2000, ("stop", "[" * 2000)),
        ('system "Be brief."', ("system", "Be brief.")),
        ("system\n[1]", ("system", "[1]")),
        ("format json", ("response_format", {"type": "json_object"})),
        ("parameter num_predict -1", ("max_tokens", None)),
    ],
    ids=lambda each: str(each)[:20],
)
def test_ollamas_spellings_of_settings(words, setting):
    assert settings.parsed(words) == setting


def test_a_mistyped_command_does_not_reach_the_model(target):
    text, notes = chat(target, "/sav trip", "/clear all", "/show info", "/save no/such")
    assert (
        not text
        and notes.count("is no command") == 2
        and "takes nothing after it" in notes
        and "no folder no" in notes
    )
    assert not chat(target, "/think about it", "/no_think")[0]
    assert chat(target, "//think about it")[0] != chat(target, "///think about it")[0]
    assert chat(target, "/usr/bin is a folder")[0]


def test_the_chat_goes_on_with_another_model_or_if_that_fails_with_its_own(target, draft, plain):
    first = plain.generate(HELLO, Sampling(max_tokens=8)).text
    history = [*HELLO, {"role": "assistant", "content": first}, {"role": "user", "content": "More"}]
    own, other = (Engine(m).generate(history, Sampling(max_tokens=8)).text for m in (target, draft))
    assert own != other
    assert chat(target, "Hello", f"/model {draft}", "More")[0] == f"{first}\n{other}\n"
    text, notes = chat(target, "Hello", f"/model {target / 'nothing'}", "More")
    assert text == f"{first}\n{own}\n" and "Error" in notes


def test_a_line_that_starts_with_a_space_is_a_turn_and_keeps_its_indentation(target, tmp_path):
    chat(target, " /clear", "    return 1\r", f"/save {tmp_path / 'a.json'}")
    turns = saved.load(tmp_path / "a.json").turns
    assert [turn.question for turn in turns] == [" /clear", "    return 1"]


def test_think_reaches_the_template(folder, plain, monkeypatch):
    (folder / "chat_template.jinja").write_text("{{ messages[-1].content }}{{ enable_thinking }}")
    script = scripted.Script(plain, monkeypatch)
    chat(folder, "a", "/set nothink", "b", "/set think", "c")
    assert [prompt[-2:] for prompt in script.prompts[1:]] == ["se", "ue"]


def test_a_saved_chat_goes_on_as_if_it_had_never_stopped(target, tmp_path):
    start = "/set system Be brief.", "/set temperature 2", "Hello"
    whole, _ = chat(target, *start, "More")
    first, _ = chat(target, *start, f"/save {tmp_path / 'a trip'}", "/save")
    rest, notes = chat(target, "Other", "/clear", f"/load '{tmp_path / 'a trip'}'", "More")
    assert "Loaded 1 turn" in notes and rest.endswith(whole.removeprefix(first))
    assert json.loads((tmp_path / "a trip.json").read_text())["version"] == 1


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"version": 1, "messages": [{"role": "us', "Unterminated string"),
        ('{"version": 2, "messages": []}', "Upgrade Outrider"),
        ("[]", "lacks version or messages"),
        ('{"version": 1, "messages": [{"role": "assistant", "content": ""}]}', "message 1 should"),
        ('{"version": 1, "messages": [{"role": "user", "content": ""}]}', "has no answer"),
        ('{"version": 1, "messages": [], "settings": {"top_p": 3}}', "top_p must be"),
    ],
)
def test_a_damaged_chat_is_refused_and_nothing_is_overwritten(target, tmp_path, text, cause):
    (path := tmp_path / "chat.json").write_text(text)
    answers, notes = chat(target, "Hello", f"/load {path}", f"/save {path}", "More")
    assert notes.count(cause) == 2 and path.read_text() == text
    assert answers == chat(target, "Hello", "More")[0]


def test_another_chat_is_not_overwritten_unasked(target, tmp_path):
    chat(target, "Hello", f"/save {(path := tmp_path / 'chat.json')}")
    before = path.read_bytes()
    assert "is not overwritten" in chat(target, f"/save {path}")[1]
    assert path.read_bytes() == before


@given(st.lists(st.tuples(st.text(), st.text())), st.sampled_from(["utf-8-sig", "utf-16"]))
def test_any_text_survives_saving_and_an_editor(tmp_path_factory, turns, encoding):
    conversation = Conversation(Sampling(stop="\n", logit_bias={3: 1}), "Hi", False, turns)
    saved.save(conversation, "m", path := tmp_path_factory.mktemp("saved") / "chat.json")
    path.write_text(path.read_text(), encoding, newline="\r\n")
    assert saved.load(path) == conversation
