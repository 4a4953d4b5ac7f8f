"""Every kind of tool that agents offer, in the shapes in which they send them."""

import logging
import re

import pydantic
import pytest
from openai.types.chat import ChatCompletion
from openai.types.responses import Response, ResponseStreamEvent

from outrider import OutriderError
from outrider.sampling.lark_regex import regex_of
from tests.server.test_agents import CHAT, SCHEMA, SEARCH, call, events_of

RESPONSES, COMPLETIONS, MESSAGES = "/v1/responses", "/v1/chat/completions", "/v1/messages"
FIND = {"type": "function", "name": "find", "parameters": SCHEMA}
HARBOUR = {"type": "namespace", "name": "harbour", "description": "The port's.", "tools": [FIND]}
LOG = """start: "Log" LF entry+ // a day's
entry: ("+" | "-") /[^\\n]+/ LF -> line

%import common.LF"""
NOTE = {"type": "custom", "name": "note"}
GRAMMAR = {"syntax": "lark", "definition": LOG}
ENTRY = 'Log\n+ "Aurora" \\ é\n'


@pytest.fixture
def respond(post, writes):
    """Ask both ways, check both against the client's types, and return the streamed answer."""

    def respond(text, **body):
        writes(text, text)
        body = {"input": "Hi", "seed": 0, "max_output_tokens": 200} | body
        whole = Response.model_validate(post(RESPONSES, **body).json())
        given = events_of(post(RESPONSES, **body, stream=True))
        respond.events = list(map(pydantic.TypeAdapter(ResponseStreamEvent).validate_python, given))
        response = respond.events[-1].response
        assert [item.type for item in whole.output] == [item.type for item in response.output]
        return response

    return respond


def test_a_tool_in_a_namespace_is_called_and_answered(respond, writes):
    tools = [FIND, HARBOUR]
    (made,) = respond(call("harbour__find", ship="A"), tools=tools).output
    assert (made.namespace, made.name, made.arguments) == ("harbour", "find", '{"ship": "A"}')
    assert "The port's." in writes.prompts[0]
    result = {"type": "function_call_output", "call_id": made.call_id, "output": "Cork"}
    (made,) = respond(
        call("find", ship="B"), tools=tools, input=[*CHAT, made.to_dict(), result]
    ).output
    assert made.namespace is None and "harbour__find" in writes.prompts[-1].partition("Hi")[2]


@pytest.mark.parametrize("format", [{"type": "text"}, {"type": "grammar"} | GRAMMAR])
def test_a_custom_tools_input_streams_as_plain_text(respond, writes, format):
    tools = [NOTE | {"format": format}]
    (made,) = respond(call("note", input=ENTRY).replace("\\u00e9", "é"), tools=tools).output
    deltas = [e.delta for e in respond.events if e.type == "response.custom_tool_call_input.delta"]
    assert made.input == ENTRY == "".join(deltas) and len(deltas) > 3
    result = {"type": "custom_tool_call_output", "call_id": made.call_id, "output": "Noted."}
    respond("Done.", tools=tools, input=[*CHAT, made.to_dict(), result])
    assert re.search(r"Hi.*Aurora.*tool: Noted", writes.prompts[-1])


@pytest.mark.parametrize(
    ("grammar", "pattern"),
    [(GRAMMAR, "Log"), ({"syntax": "regex", "definition": r"\d{3}|x"}, r"(\d{3}|x)$")],
)
def test_a_custom_tools_input_is_held_to_its_grammar(respond, grammar, pattern):
    tools = [NOTE | {"format": {"type": "grammar"} | grammar}]
    assert re.match(pattern, respond(call("note", input="Whatever"), tools=tools).output[0].input)


def test_a_grammar_becomes_an_expression_unless_it_cannot():
    grammar = 'start: A ["-"] "b"i~2..3 ("a".."c" | INT)* // no\n  | "/*"\nA: /x\\/y/i'
    found = [bool(re.fullmatch(regex_of(grammar), t)) for t in ("X/y-bBa12", "/*", "x/yb", "/")]
    assert found == [True, True, False, False]
    doubling = "\n".join(
        ["start: r0", *(f"r{n}: r{n + 1} r{n + 1}" for n in range(50)), 'r50: "a"']
    )
    for grammar, why in [('start: "(" start? ")"', "recursive"), (doubling, "too large")]:
        with pytest.raises(OutriderError, match=why):
            regex_of(grammar)


@pytest.mark.parametrize(
    ("tool", "arguments", "field"),
    [
        ({"type": "shell"}, {"commands": ["ls"]}, "action"),
        ({"type": "local_shell"}, {"type": "exec", "command": ["ls"], "env": {}}, "action"),
        ({"type": "apply_patch"}, {"type": "create_file", "path": "ls", "diff": ""}, "operation"),
        ({"type": "tool_search", "execution": "client"}, {"query": "ls"}, "arguments"),
    ],
)
def test_a_built_in_tool_that_the_client_runs_is_called(respond, writes, tool, arguments, field):
    (made,) = respond(call(tool["type"], **arguments), tools=[tool]).output
    assert (made.type, made.to_dict()[field]) == (f"{tool['type']}_call", arguments)
    result = {"type": f"{made.type}_output", "call_id": made.call_id, "output": "Aurora"}
    if field == "arguments":
        result = {"type": "tool_search_output", "tools": [HARBOUR | {"name": "Aurora"}]}
    respond("Done.", tools=[tool], input=[*CHAT, made.to_dict(), result])
    assert re.search(r'Hi.*"ls".*tool: .*Aurora', writes.prompts[-1])


def test_an_item_adds_tools_and_replaces_those_of_its_names(respond, writes):
    added = {"type": "additional_tools", "role": "developer"}
    added["tools"] = [HARBOUR, FIND | {"description": "Newer."}]
    (made,) = respond(call("harbour__find", ship="A"), tools=[FIND], input=[added, *CHAT]).output
    assert made.namespace == "harbour" and writes.prompts[0].count('"name": "find"') == 1
    assert "Newer." in writes.prompts[0]


@pytest.mark.parametrize("mode", ["auto", "required"])
def test_allowed_tools_limit_the_calls_and_not_the_prompt(respond, post, writes, mode):
    tools, allowed = [FIND, HARBOUR, NOTE], [{"type": "function", "name": "find"}]
    respond("Hi.", tools=tools)
    choice = {"type": "allowed_tools", "mode": mode, "tools": allowed}
    made = respond(call("note", input="a"), tools=tools, tool_choice=choice).output[0]
    assert (made.name, made.namespace) == ("find", None) and len(set(writes.prompts)) == 1
    writes(call("g", ship="A"))
    tools = [{"type": "function", "function": {"name": name}} for name in "fg"]
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": tools[:1]}}
    answer = post(COMPLETIONS, messages=CHAT, tools=tools, tool_choice=choice).json()
    assert answer["choices"][0]["message"]["tool_calls"][0]["function"]["name"] == "f"


def test_a_hosted_tool_is_left_out_with_a_line_in_the_log(respond, post, writes, caplog):
    hosted = [{"type": "web_search"}, {"type": "mcp", "server_label": "a", "authorization": "Shh"}]
    with caplog.at_level(logging.INFO, "outrider.progress"):
        response = respond("Yes.", tools=[*hosted, FIND])
    assert caplog.text.count("Hosted tools are left out: 'web_search', 'mcp'.") == 2
    assert "web_search" not in writes.prompts[0] and len(response.tools) == 1
    assert post(MESSAGES, messages=CHAT, max_tokens=1, tools=[SEARCH]).status_code == 200


def test_chat_completions_take_custom_tools_and_functions(post, writes):
    writes(call("note", input="Log\n+a\n"), *[call("find", ship="A")] * 2, "Done.")
    custom = {"name": "note", "format": {"type": "grammar", "grammar": GRAMMAR}}
    answer = post(COMPLETIONS, messages=CHAT, tools=[{"type": "custom", "custom": custom}]).json()
    noted = ChatCompletion.model_validate(answer).choices[0].message
    assert noted.tool_calls[0].custom.input == "Log\n+a\n"
    body = {"messages": CHAT, "functions": [{"name": "find", "parameters": SCHEMA}]}
    (choice,) = post(COMPLETIONS, **body, function_call={"name": "find"}).json()["choices"]
    assert choice["finish_reason"] == "function_call" and "tool_calls" not in choice["message"]
    deltas = [e["choices"][0]["delta"] for e in events_of(post(COMPLETIONS, **body, stream=True))]
    streamed = "".join(delta.get("function_call", {}).get("arguments", "") for delta in deltas)
    assert streamed == choice["message"]["function_call"]["arguments"] == '{"ship": "A"}'
    result = {"role": "function", "name": "find", "content": "Cork"}
    post(COMPLETIONS, messages=[*CHAT, noted.to_dict(), choice["message"], result])
    assert re.search(r"Log.*find.*tool: Cork", writes.prompts[-1])


def test_anthropics_own_tools_get_their_parameters(post, writes):
    writes(call("edit", command="view", path="a"))
    tools = [
        {"type": "text_editor_20250728", "name": "edit"},
        {"type": "bash_20250124", "name": "bash"},
    ]
    (block,) = post(MESSAGES, messages=CHAT, tools=tools).json()["content"]
    assert (block["name"], block["input"]) == ("edit", {"command": "view", "path": "a"})


_MANY = [FIND | {"name": f"f{number}"} for number in range(200)]


@pytest.mark.parametrize(
    ("change", "param"),
    [
        ({"tools": [{"name": "f"}]}, "tools[0].type"),
        ({"tools": [FIND | {"type": "fucntion"}]}, "tools[0].type"),
        ({"tools": [FIND, {"type": "function"}]}, "tools[1].name"),
        ({"tools": [{"type": "fucntion", "name": "f"}]}, "tools[0].type"),
        ({"tools": [FIND, FIND]}, "tools[1].name"),
        ({"tools": [{"type": "namespace", "name": "a"}]}, "tools[0].tools"),
        ({"tools": [HARBOUR | {"tools": [HARBOUR]}]}, "tools[0].tools[0].type"),
        ({"tools": [HARBOUR | {"tools": [FIND | {"name": 3}]}]}, "tools[0].tools[0].name"),
        ({"tools": [*_MANY, HARBOUR | {"tools": _MANY}]}, "tools[200].tools[56]"),
        (
            {"tools": [NOTE | {"format": {"type": "grammar", "definition": "start: nothing"}}]},
            "tools[0].format.definition",
        ),
        ({"tools": [{"type": "web_search"}], "tool_choice": {"type": "web_search"}}, "tool_choice"),
        (
            {"tools": [FIND], "tool_choice": {"type": "allowed_tools", "tools": [NOTE]}},
            "tool_choice",
        ),
        ({"input": [{"type": "additional_tools", "tools": [3]}]}, "input[0].tools[0]"),
        ({"input": [{"type": "function_call", "arguments": "{}"}]}, "input[0]"),
        ({"input": [{"type": "function_call_output", "output": 3}]}, "input[0].output"),
    ],
)
def test_a_malformed_tool_or_item_is_named(post, change, param):
    response = post(RESPONSES, **{"input": "Hi"} | change)
    assert (response.status_code, response.json()["error"]["param"]) == (400, param)
