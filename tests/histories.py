"""Chats as agents send them, and the check that a template is given all of one."""

import itertools
import random
import re

from outrider.chat.fitting import Fitting
from outrider.chat.replies.dialect import Dialect
from outrider.chat.template import ChatTemplate

_KINDS = ["system", "developer", "user", "user", "assistant", "assistant", "calls", "calls", "tool"]
_TAGGED = ["<tool_response>%s</tool_response>", "<|channel|>final<|message|>%s"]
_SCHEMA = {"type": "object", "properties": {"port": {"type": "string", "description": "A port"}}}
TOOLS = [
    {"type": "function", "function": {"name": "tide_table", "parameters": _SCHEMA}},
    {"type": "function", "function": {"name": "ship_list", "description": "Lists ships."}},
]
_CALL = {"id": "call_0123456789", "function": {"name": "tide_table", "arguments": {"port": "Cork"}}}
WITH_A_CALL = [
    {"role": "user", "content": "When?"},
    {"role": "assistant", "content": "Look.", "tool_calls": [_CALL]},
    {"role": "tool", "tool_call_id": _CALL["id"], "content": "At noon."},
    {"role": "assistant", "content": "Noon."},
    {"role": "user", "content": "Thanks."},
]


def history(seed):
    """Any role may follow any other. Each text and each call's argument is a word of its own."""
    chance, chat = random.Random(seed), []
    words = (f"word{number}x" for number in itertools.count())
    for kind in [*chance.choices(_KINDS, k=chance.randrange(7)), chance.choice(_KINDS[1::3])]:
        if kind != "calls":
            is_empty = kind == "assistant" and chance.random() < 0.2
            tags = chance.choice(["%s"] * 9 + _TAGGED)
            chat.append({"role": kind, "content": "" if is_empty else tags % next(words)})
            continue
        calls = [
            {
                "id": f"call_{chance.getrandbits(64):x}",
                "type": "function",
                "function": {"name": "tide_table", "arguments": f'{{"port": "{next(words)}"}}'},
            }
            for _ in range(chance.choice([1, 1, 2, 3]))
        ]
        if chance.random() < 0.1:
            calls[0]["function"]["arguments"] = chance.choice(["null", "[]", '{"cut'])
        message = {"role": "assistant", "content": chance.choice(["", None, next(words)])}
        message |= chance.choice([{}, {"reasoning_content": "Hm."}])
        chat.append(message | {"tool_calls": calls})
        chat += [{"role": "tool", "tool_call_id": c["id"], "content": next(words)} for c in calls]
    return chat


def renderer(source):
    """Return a function from a chat and its tools to the prompt, and the model's dialect."""
    template = ChatTemplate({"default": source}, {"bos_token": "<s>", "eos_token": "</s>"})
    fitting = Fitting(template, dialect := Dialect(template, lambda text: False, {}))
    return lambda chat, tools=(): template.render(*fitting.fitted(chat, None, tools)), dialect


def lost(source, seeds):
    """Return, by seed, the texts and tools of a chat that are missing from its prompt."""
    (render, _), missing = renderer(source), {}
    for seed in seeds:
        chat, tools = history(seed), TOOLS * (seed % 4 > 0)
        wanted = re.findall(r"word\d+x", str(chat)) + [t["function"]["name"] for t in tools]
        text = render(chat, tools)
        missing[seed] = [word for word in wanted if word not in text]
    return {seed: words for seed, words in missing.items() if words}
