"""What the playground needs of the server. No browser is used here."""

import html
import json
import re

import httpx2
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from outrider.chat.markdown.parser import make_parser
from outrider.server.markdown import LONGEST, blocks_of
from tests.literal import LITERAL

MARKS = ["*", "**", "`", "~~", "\n", "\n\n", "\r\n", " ", "    ", "\t", "# ", "> ", "- ", "1. "]
MARKS += ["\n```python\n", "\n```\n", "|", "\n|-|-|\n", "[", "](https://x.test/word)", "<b>", "="]
MARKS += ["$", "$$", "\\(", "\\)", "\\[", "\\]", "_"]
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


def shown(source):
    return "".join(text for text, _ in texts(source))


def tagged(source, *tags):
    """Return the text of each element with one of these tags."""
    nodes = [node for block in blocks_of(source) for node in walk(block) if node.get("tag") in tags]
    return ["".join(each.get("text", "") for each in walk(node)) for node in nodes]


def formulas(source):
    """Return the characters that each formula's MathML shows."""
    nodes = [node for block in blocks_of(source) for node in walk(block) if "mathml" in node]
    return ["".join(each.get("text", "") for each in walk(node["mathml"])) for node in nodes]


@settings(max_examples=300)
@given(DOCUMENTS)
def test_the_tree_has_the_text_of_the_parsers_own_html(source):
    parser = make_parser()
    parser.add_render_rule("formula", lambda _, tokens, n, *__: html.escape(tokens[n].content))
    rendered = html.unescape(re.sub("<[^>]*>", "", parser.render(source)))
    assert "".join(shown(source).split()) == "".join(rendered.split())


@pytest.mark.parametrize("source", LITERAL)
def test_no_character_of_a_sum_a_name_or_a_path_vanishes(source):
    assert shown(source) == source.replace("\n", "")
    assert not formulas(source) and not tagged(source, "a")


@pytest.mark.parametrize(
    ("source", "emphasised"),
    [
        ("*a*, **b**: (***c***) and ~~d~~.", ["a", "b", "c", "c", "d"]),
        ("**2*3*4 = 24**", ["2*3*4 = 24"]),
        ("**Note:** see **.env** and **`f()`**", ["Note:", ".env", "f()"]),
        ("In 2020 **30%** left", ["30%"]),
        ("这是**重点**内容", ["重点"]),
    ],
)
def test_emphasis_around_words_is_still_emphasis(source, emphasised):
    assert tagged(source, "em", "strong", "s") == emphasised


def test_a_list_keeps_its_numbers_and_a_table_its_surplus_cells():
    (years,) = blocks_of("1990. a\n1995. b")
    assert [item["number"] for item in years["children"]] == [1990, 1995]
    table = "|a|b|\n|-|-|\n| given | P(a|b) |\n| size | |x| |\n| short |"
    assert tagged(table, "td") == ["given", "P(a|b)", "size", "|x|", "short", ""]


@pytest.mark.parametrize("cell", ["`int | None`", r"\(|x|\)", "$P(a|b)$"])
def test_a_bar_in_code_or_a_formula_does_not_shift_a_tables_cells(cell):
    table = f"|a|b|c|\n|-|-|-|\n| x | {cell} | y |\n| ` | z | ` |"
    assert tagged(table, "td") == ["x", cell.strip("`"), "y", "`", "z", "`"]


@pytest.mark.parametrize("source", ["*", "-", "[](https://x.test)"])
def test_an_answer_does_not_become_an_empty_bullet_or_link(source):
    assert shown(source) == source


def test_a_heading_keeps_a_last_hash_that_does_not_close_it():
    assert tagged("## Order #\n## Closed ##", "h2") == ["Order #", "Closed"]


def test_the_caption_of_code_has_all_of_its_opening_line():
    (code,) = blocks_of("```python app.py\npass\n```")
    assert code["language"] == "python app.py" and code["children"][0]["syntax"] == "keyword"


@pytest.mark.parametrize(
    ("source", "characters"),
    [
        (r"\(x^2\), $a_1$, $ y $ and $$\frac{1}{2}$$", ["x2", "a1", "y", "12"]),
        ("So:\n\\[\na\n+ b\n=\nc\n\\]\nDone", ["a+b=c"]),
        ("1. Item\n   $$\n   a\n   + b\n   $$", ["a+b"]),
        (r"\(50%+3\) \(\text{5\% of}\)", ["50%+3", "5%\xa0of"]),
        (r"\[\begin{aligned}a&=1\\b&=2\\\end{aligned}\]", ["a=1b=2"]),
        (r"\(a \implies b \iff c\)", ["a⟹b⟺c"]),
    ],
)
def test_latex_becomes_mathml(source, characters):
    assert formulas(source) == characters


@pytest.mark.parametrize(
    "latex",
    [r"\unknown{2*3*4}", r"\frac{1}", r"\boxed{2\\3}", r"\def\a{{\a}}\a", "x^{" * 99 + "}" * 99],
    ids=["unknown", "unfinished", "dropped break", "endless", "deep"],
)
def test_latex_that_cannot_be_shown_faithfully_stays_as_it_was_written(latex):
    assert not formulas(rf"\({latex}\)") and shown(rf"\({latex}\)") == rf"\({latex}\)"


def test_bare_addresses_become_links_and_keep_their_characters():
    links = ["https://x.test/a_b_/%C3%A9?c=*d*e", "www.example.com", "me@example.com"]
    source = "See {}, ({}) or {}. Not setup.py.".format(*links)
    assert tagged(source, "a") == links and shown(source) == source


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
        ("a \\(a\\) a", [0, 2, 7]),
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
