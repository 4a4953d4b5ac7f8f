"""What the playground needs of the server. No browser is used here."""

import html
import json
import re

import httpx2
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from outrider.server.markdown import LONGEST, blocks_of

MARKS = ["*", "**", "`", "~~", "\n", "\n\n", "\r\n", " ", "    ", "\t", "# ", "> ", "- ", "1. "]
MARKS += ["\n```python\n", "\n```\n", "|", "\n|-|-|\n", "[", "](https://x.test/word)", "<b>", "="]
WORDS = ["word", "1", "python", "😀", "世", "\0", "\\*", "&amp;"]
DOCUMENTS = st.lists(st.sampled_from(MARKS + WORDS), max_size=30).map("".join)


def walk(node):
    yield node
    for child in node.get("children", ()):
        yield from walk(child)


def texts(source):
    """Return each text, with its place in UTF-16 units."""
    return [
        (node["text"], block["at"] + node["at"])
        for block in blocks_of(source)
        for node in walk(block)
        if "text" in node
    ]


@settings(max_examples=300)
@given(DOCUMENTS)
def test_the_tree_has_the_text_of_markdown_its_own_html(source):
    rendered = html.unescape(re.sub("<[^>]*>", "", MarkdownIt("js-default").render(source)))
    assert "".join(text for text, _ in texts(source)).translate({10: None, 32: None}) == (
        rendered.translate({10: None, 32: None})
    )


@settings(max_examples=300)
@given(DOCUMENTS)
def test_a_word_is_found_at_its_place(source):
    units = source.encode("utf-16-le")
    for text, at in texts(source):
        if re.fullmatch("(word|python|1|😀|世)+", text):
            assert units[2 * at :].startswith(text.encode("utf-16-le"))


@pytest.mark.parametrize(
    ("source", "places"),
    [
        ("1. 1\n2. 2", [3, 8]),
        ("```python\npython\n```", [10]),
        ("[a](https://b.test).b", [1, 19]),
        ("😀 **a** a", [0, 5, 8]),
        ("a\\*&amp;a", [0, 1, 3, 8]),
        ("- ```\r\n  a\r\n  b", [9, 14]),
        ("|a|a|\n|-|-|\n|a|a|", [1, 3, 13, 15]),
    ],
)
def test_a_text_is_not_mistaken_for_the_marks_around_it(source, places):
    assert [at for _, at in texts(source)] == places


def test_only_web_and_mail_links_are_made_and_an_image_is_a_link():
    source = "[a](HTTPS://x.test) [b](JavaScript:x) [c](/metrics) <mailto:d@x.test> [e](data:,e)"
    (block,) = blocks_of(f"{source} ![f](http://x.test/f.png) [g](&#106;avascript:x)")
    links = [node["href"] for node in walk(block) if node.get("tag") == "a"]
    assert links == ["HTTPS://x.test", "mailto:d@x.test", "http://x.test/f.png"]


@pytest.mark.parametrize("language", ["python", "console", "no-such-language", ""])
def test_highlighting_never_changes_the_code(language):
    code = "\n\n$ def f():\n\treturn 'x'\n\nunfinished"
    assert "".join(text for text, _ in texts(f"```{language}\n{code}")) == code


def test_markdown_needs_the_key_and_has_limits(post, url):
    path, deep = "/playground/markdown", "*" * 4000 + "deep" + "*" * 4000
    assert httpx2.post(url + path, json={"text": ""}, trust_env=False).status_code == 401
    assert str(LONGEST) in post(path, text="x" * (LONGEST + 1)).json()["error"]["message"]
    assert "deep" in post(path, text=deep).text


def test_only_the_pages_own_files_are_served_with_no_key(url):
    def get(path):
        return httpx2.get(url + path, trust_env=False)

    assert "default-src 'self'" in get("/").headers["content-security-policy"]
    assert get("/playground/chat/api.js").headers["content-type"].startswith("text/javascript")
    assert {get(f"/playground/{name}").status_code for name in ("..%2Fapp.py", "chat")} == {404}


def test_a_step_names_parts_of_a_character_and_keeps_its_released_fields(post, writes):
    writes("世 世 世")
    options = {"stream": True, "stream_options": {"include_steps": True}}
    answer = post("/v1/chat/completions", messages=[{"role": "user", "content": "世"}], **options)
    steps = [json.loads(line[6:])["step"] for line in answer.text.split("\n") if '"step"' in line]
    pieces = [(piece["text"], piece["label"]) for step in steps for piece in step["pieces"]]
    assert pieces[:3] == [("", "\\xe4"), ("", "\\xb8"), ("世", "\\x96")]
    assert pieces[-1] == ("", "<|stop|>")
    guess = next(node for step in steps for node in step["tree"] if node["label"] == "\\x96")
    assert guess["text"] == "\ufffd"
    assert guess.keys() == {"token", "parent", "drafter", "chance", "accepted", "text", "label"}
    assert all(step["checked"] >= len(step["tree"]) for step in steps)
