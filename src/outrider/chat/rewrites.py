"""Ways to rewrite a chat that keep all of its text. `fitting.py` picks those that are needed."""

import hashlib
import itertools
import re
from collections.abc import Iterator, Sequence

from outrider.chat.replies.forms import ID_PATTERN
from outrider.chat.template import REASONING_KEYS, Message, fields_of

Chat = list[Message]


def opening_systems(chat: Sequence[Message]) -> Chat:
    """Return the system's messages that a chat begins with. It need not have been checked yet."""
    roles = ("system", "developer")
    return list(itertools.takewhile(lambda each: fields_of(each).get("role") in roles, chat))


def with_opening_systems_joined(chat: Chat) -> Chat:
    opening = opening_systems(chat)
    return [_joined(*opening), *chat[len(opening) :]] if opening else chat


def with_later_systems_as_users(chat: Chat) -> Chat:
    start = len(opening_systems(chat))
    return chat[:start] + [
        {**message, "role": "user"} if message["role"] == "system" else message
        for message in chat[start:]
    ]


def without_system_role(chat: Chat) -> Chat:
    """Put the system's text at the start of the user's first message."""
    if not opening_systems(chat):
        return chat
    count = 2 if chat[1:] and chat[1]["role"] == "user" else 1
    return [{**_joined(*chat[:count]), "role": "user"}, *chat[count:]]


def with_user_first(chat: Chat) -> Chat:
    """Put an empty message of the user's before an assistant who speaks first, or speaks alone."""
    start = len(opening_systems(chat))
    if chat[start:] and chat[start]["role"] == "user":
        return chat
    return [*chat[:start], {"role": "user", "content": ""}, *chat[start:]]


def with_runs_joined(chat: Chat, role: str, after: Sequence[str]) -> Chat:
    """Add each message of this role to the one before it, if that has a role in `after`."""
    runs: list[Chat] = []
    for message in chat:
        if message["role"] == role and runs and runs[-1][0]["role"] in after:
            runs[-1].append(message)
        else:
            runs.append([message])
    return [_joined(*run) if run[1:] else run[0] for run in runs]


def without_empty_answers(chat: Chat, continues_last: bool) -> Chat:
    """An answer that was cut off in its thought has no text."""
    kept = [
        message
        for number, message in enumerate(chat, 1)
        if message["role"] != "assistant"
        or message["content"]
        or message.get("tool_calls")
        or (continues_last and number == len(chat))
    ]
    return kept or with_user_first(kept)


def with_results_in_order(chat: Chat) -> Chat:
    """Put results in the order of their calls, as many templates show no ids."""
    rewritten: Chat = []
    for message, results in _with_results(chat):
        places = {str(call.get("id")): n for n, call in enumerate(message.get("tool_calls") or ())}
        numbers = [places.get(str(result.get("tool_call_id")), len(places)) for result in results]
        rewritten += [message, *(results[n] for _, n in sorted(zip(numbers, itertools.count())))]
    return rewritten


def with_stray_results_as_users(chat: Chat) -> Chat:
    """A result may have lost its call, as when a client has shortened the history."""
    rewritten: Chat = []
    for message, results in _with_results(chat):
        count = len(message.get("tool_calls") or ())
        is_stray = message["role"] == "tool"
        rewritten += [] if is_stray else [message, *results[:count]]
        strays = [message, *results] if is_stray else results[count:]
        rewritten += [{"role": "user", "content": each["content"]} for each in strays]
    return rewritten


def with_one_call_at_a_time(chat: Chat) -> Chat:
    """Give each call a message of its own, with its result right after it."""
    rewritten: Chat = []
    for message, results in _with_results(chat):
        calls = message.get("tool_calls") or ()
        if len(calls) < 2:
            rewritten += [message, *results]
            continue
        places = {str(call["id"]): number for number, call in enumerate(calls) if call.get("id")}
        answers: list[Chat] = [[] for _ in calls]
        for number, result in enumerate(results):
            in_order = min(number, len(calls) - 1)
            answers[places.get(str(result.get("tool_call_id")), in_order)].append(result)
        for number, call in enumerate(calls):
            rest = {"role": "assistant", "content": ""} if number else message
            rewritten += [{**rest, "tool_calls": [call]}, *answers[number]]
    return rewritten


def with_text_apart_from_calls(chat: Chat, stop: int) -> Chat:
    """Among the messages before `stop`, give the text that precedes calls a message of its own."""
    rewritten: Chat = []
    for message in chat[:stop]:
        if message.get("tool_calls") and message.get("content"):
            rewritten.append({"role": "assistant", "content": message["content"]})
            message = {**message, "content": ""}
        rewritten.append(message)
    return rewritten + chat[stop:]


def with_ids(chat: Chat, short: bool) -> Chat:
    """Give each call an id, and each result that of its call. Later turns get the same ids.

    `short` ids have nine characters. No result may be stray.
    """
    rewritten: Chat = []
    for message, results in _with_results(chat):
        calls, new_ids = list[Message](), dict[object, str]()
        for number, call in enumerate(message.get("tool_calls") or ()):
            given = str(call.get("id") or "")
            is_fit = given and (not short or re.fullmatch(ID_PATTERN, given))
            digest = hashlib.sha256(ascii(given or (len(rewritten), number)).encode()).hexdigest()
            new_ids[given or object()] = id = given if is_fit else digest[:9]
            calls.append({**call, "id": id})
        rewritten.append({**message, "tool_calls": calls} if calls else message)
        for result, own in zip(results, calls, strict=False):
            answered = new_ids.get(str(result.get("tool_call_id")), own["id"])
            rewritten.append({**result, "tool_call_id": answered})
    return rewritten


def with_text_or_reasoning(message: Message) -> Message:
    """Before a call, gpt-oss's template has room for only one of the two."""
    is_crowded = message.get("tool_calls") and message.get("content")
    return {k: v for k, v in message.items() if not (is_crowded and k in REASONING_KEYS)}


def _joined(*messages: Message) -> Message:
    joined = dict(messages[0])
    for key in ("content", *REASONING_KEYS):
        if texts := [str(each[key]) for each in messages if each.get(key)]:
            joined[key] = "\n\n".join(texts)
    calls = [call for each in messages for call in each.get("tool_calls") or ()]
    return joined | ({"tool_calls": calls} if calls else {})


def _with_results(chat: Chat) -> Iterator[tuple[Message, Chat]]:
    """Yield each message with the results that follow it."""
    starts = [n for n, message in enumerate(chat) if message["role"] != "tool" or not n]
    for start, stop in itertools.pairwise([*starts, len(chat)]):
        yield chat[start], chat[start + 1 : stop]
