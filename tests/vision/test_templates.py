"""Text and images stand where a template would have put them, had it got them as parts."""

import shutil

import pytest

from outrider import Engine
from tests.seeing import asking, noise, template

PLAIN, ONE = template("<image>"), noise(0)
TEMPLATES = {
    "as Qwen's": PLAIN,
    "as Gemma's": PLAIN.replace("part.text", "part.text | trim"),
    "as Ministral's": PLAIN.replace(
        "part in m.content",
        "part in (m.content | sort(attribute='type') if m.content | length == 2 else m.content)",
    ),
    "as SmolVLM's": PLAIN.replace(
        "{{ m.role }}\n", "{{ m.role }}{{ ':' if m.content[0].type == 'image' else ': ' }}"
    ),
}


def engine_with(source, sees, folder):
    shutil.copytree(sees, folder, dirs_exist_ok=True)
    (folder / "chat_template.jinja").write_text(source)
    return Engine(folder, drafters="none")


@pytest.mark.parametrize("name", TEMPLATES)
def test_parts_stand_as_the_template_has_them(name, sees, tmp_path):
    engine = engine_with(TEMPLATES[name], sees, tmp_path)
    for parts in [(ONE, "What?"), ("What?", ONE), ("One: ", ONE, "\nTwo: ", ONE, " Which?")]:
        chat = asking(*parts)
        assert engine.render(chat) == engine.tokenizer.template.with_parts(chat[0]["content"])


def test_a_template_that_knows_no_parts_gets_the_processors_placeholder(sees, engine, tmp_path):
    source = (
        "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
        "<|start|>assistant\n\n"  # Jinja drops the last line end
    )
    chat = asking(ONE, "What?")
    assert engine_with(source, sees, tmp_path).encode(chat) == engine.encode(chat)
