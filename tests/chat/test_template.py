"""Chat templates, against `transformers`."""

import datetime
import json
import re

import pytest
import transformers

from outrider import Engine, Model, OutriderError
from outrider.convert.job import write_gguf
from tests import tiny
from tests.cli.test_commands import HELLO, invoke

CHAT = [*HELLO, {"role": "assistant", "content": "Hi", "reasoning": "Hm."}, *HELLO]
TOOLS = [{"type": "function", "function": {"name": "é<", "parameters": {}}}]
WITH_TOOLS = "{{ tools | tojson }}" + tiny.TEMPLATE
THINKING = tiny.TEMPLATE + "{{ 'yes' if enable_thinking | default(true) else 'no' }}"
DATED = "{{ strftime_now('%d %B %Y') }}" + tiny.TEMPLATE


def reference(folder, **options):
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    return tokenizer.apply_chat_template(
        CHAT, tokenize=False, add_generation_prompt=True, **options
    )


@pytest.mark.parametrize(
    "template",
    [
        "{% for m in messages %}\n {% generation %}\n{{ m }}\n{%- endgeneration %}\n{% endfor %}",
        "{% set a = 1 %}{% generation %}{% set a = 2 %}{{ a }}{% endgeneration %}{{ a }}",
        "{{ tools is none }} {{ documents is none }} {{ pad_token }}",
        "{{ messages | tojson(indent=1, sort_keys=true) }}{{ 'é' | tojson(true) }}",
        "{% for m in messages %}{{ m.reasoning_content }}{{ m.thinking }}{% break %}{% endfor %}",
    ],
)
def test_a_template_is_rendered_as_transformers_renders_it(folder, template):
    tiny.edit_json(folder / "tokenizer_config.json", chat_template=template)
    (folder / "special_tokens_map.json").write_text('{"pad_token": {"content": "<|start|>"}}')
    assert Engine(folder).render(CHAT) == reference(folder)


@pytest.mark.parametrize("place", ["list", "folder", "gguf"])
def test_the_tool_use_template_serves_chats_with_tools(folder, place):
    named = [
        {"name": "tool_use", "template": WITH_TOOLS},
        {"name": "default", "template": tiny.TEMPLATE},
    ]
    tiny.edit_json(folder / "tokenizer_config.json", chat_template=named)
    if place == "folder":
        transformers.PreTrainedTokenizerFast.from_pretrained(folder).save_pretrained(folder)
        assert (folder / "additional_chat_templates/tool_use.jinja").exists()
    write_gguf(Model(folder), folder / "m.gguf")
    engine = Engine(folder / "m.gguf" if place == "gguf" else folder)
    assert engine.render(CHAT) == reference(folder)
    assert (
        engine.render(CHAT, {"tools": TOOLS}) == reference(folder, tools=TOOLS) != reference(folder)
    )


@pytest.mark.parametrize("content", ["m.content", "m.content | map(attribute='text') | join"])
def test_a_processors_template_is_read_and_given_the_form_of_content_that_it_needs(
    folder, plain, content
):
    (folder / "tokenizer_config.json").write_text("{}")
    template = tiny.TEMPLATE.replace("m.content", content)
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": template}))
    assert Engine(folder).render(CHAT) == plain.render(CHAT)


def test_think_sets_the_templates_switch_and_a_request_has_the_last_word(target, tmp_path):
    model = Model(target, chat_template=THINKING)
    for think, ending in [(None, "yes"), (True, "yes"), (False, "no")]:
        assert Engine(model, think=think).render(HELLO).endswith(ending)
    assert Engine(model, think=False).render(HELLO, {"enable_thinking": True}).endswith("yes")
    invoke("convert", target, tmp_path / "m.gguf", "--chat-template", THINKING, "--no-think")
    assert Engine(tmp_path / "m.gguf").render(HELLO) == Engine(model, think=False).render(HELLO)
    assert Engine(tmp_path / "m.gguf", think=True).render(HELLO).endswith("yes")


def test_without_a_switch_an_opened_thought_is_closed_or_else_the_user_is_told(target, caplog):
    engine = Engine(Model(target, chat_template=tiny.TEMPLATE + "<think>"), think=False)
    assert engine.render(HELLO).endswith("<think>\n</think>\n\n") and not caplog.text
    Engine(target, think=False)
    assert "no switch for thinking" in caplog.text


@pytest.mark.parametrize(
    "command", ["generate", "chat", "serve", "batch", "bench", "pair", "train"]
)
def test_every_command_takes_think_and_date(command):
    assert all(flag in invoke(command, "--help").stdout for flag in ("--no-think", "--date"))


def test_the_date_can_be_pinned(target):
    model = Model(target, chat_template=DATED)
    assert Engine(model, date="2001-02-03").render(HELLO).startswith("03 February 2001")
    assert Engine(model, date=datetime.date(2001, 2, 4)).render(HELLO).startswith("04 Feb")
    assert "2001" not in Engine(model).render(HELLO)
    with pytest.raises(OutriderError, match="date must be written as"):
        Engine(model, date="tomorrow")


def test_parts_of_text_are_joined_and_images_are_refused(plain):
    parts = [{"type": "text", "text": "Hel"}, {"type": "text", "text": "lo"}]
    whole = {"role": "user", "content": "Hel\nlo"}
    assert plain.encode([whole | {"content": parts}]) == plain.encode([whole])
    for seeing in ({"content": [*parts, {"type": "image"}]}, {"images": ["a.png"]}):
        with pytest.raises(OutriderError, match="Only text can be read"):
            plain.encode([whole | seeing])


SEVERAL_SYSTEMS = [
    {"role": role, "content": f"text {number}"}
    for number, role in enumerate(["system", "system", "user", "assistant", "system", "user"])
]
STRICT = {
    "one system": "m.role == 'system' and not loop.first",
    "no system": "m.role == 'system'",
    "alternating": "not loop.first and m.role == loop.previtem.role",
    "all of those": "m.role == 'system' or not loop.first and m.role == loop.previtem.role",
}


@pytest.mark.parametrize("rule", STRICT)
@pytest.mark.parametrize("reaction", ["{{ raise_exception('No') }}", ""], ids=["refuses", "drops"])
def test_every_message_reaches_a_strict_template_in_its_order(target, rule, reaction):
    template = (
        f"{{% for m in messages %}}{{% if {STRICT[rule]} %}}{reaction}"
        "{% else %}{{ m.role }}: {{ m.content }}|{% endif %}{% endfor %}"
    )
    text = Engine(Model(target, chat_template=template), drafters="none").render(SEVERAL_SYSTEMS)
    assert re.findall(r"text \d", text) == [message["content"] for message in SEVERAL_SYSTEMS]


def test_a_template_that_takes_a_chat_gets_it_unchanged(plain):
    written = "".join(f"<|start|>{m['role']}\n{m['content']}<|end|>\n" for m in SEVERAL_SYSTEMS)
    assert plain.render(SEVERAL_SYSTEMS) == written + "<|start|>assistant\n"
