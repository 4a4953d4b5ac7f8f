"""What a request may reuse of earlier ones, when several people may be behind one client.

Such a request takes up a cached prefix only at the end of a page, a message or an answer.
`cache/ends.py` says why. And its drafters learn only from answers to the very same prompt.
"""

import contextlib
import hashlib
import json
import secrets
from array import array
from collections import deque
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import xxhash

from outrider.cache.ends import AnswerEnd, Ends
from outrider.cache.kinds import PAGE_SLOTS
from outrider.chat.replies.parts import calls_in, text_of
from outrider.chat.template import Message, normalised
from outrider.chat.unreadable import with_text_only
from outrider.drafters.salted import PromptSalt
from outrider.engine.request import Client
from outrider.engine.scheduling.sequence import RequestSequence
from outrider.image_tokens import as_bytes, spans_in
from outrider.tokens import shared_length

_MOST_ANSWERS = 1024  # the next turn of an older one reads up to a page of it again


def drafters_salt(client: Client, prompt: Sequence[int]) -> PromptSalt:
    """Return the salt under which drafters learn, if this client may be several people.

    A right guess shows in a stream, as two tokens that arrive together. So whoever is drafted
    from a stranger's answer can steer the model through each next token, and read that answer.
    """
    if client.sees_guesses:
        return PromptSalt(secrets.token_hex())
    digest = hashlib.sha256(client.salt.encode() + as_bytes(prompt))
    return PromptSalt(digest.hexdigest())


class _Said(NamedTuple):
    """Digests of an assistant's message. They leave out blanks, which clients trim."""

    answer: bytes  # its content and its calls
    reasoning: bytes | None


class _Answer(NamedTuple):
    salt: str | None
    start: int  # where the last message of its prompt ended
    digest: bytes  # of the tokens before that
    tokens: Sequence[int]  # the cached ones from there on
    said: _Said


class _Prefixes:
    """Digests of the starts of one text. Its tokens are converted only once for all of them."""

    def __init__(self, tokens: Sequence[int]) -> None:
        self._numbers, self._spans = memoryview(array("i", tokens)), list(spans_in(tokens))

    def digest(self, length: int) -> bytes:
        digest = xxhash.xxh3_128(self._numbers[:length])
        digest.update(b"".join(span.key for start, span in self._spans if start < length))
        return digest.digest()


class RecentAnswers:
    """Knows where the latest answers ended. The engine's thread adds them, and any may ask."""

    def __init__(self) -> None:
        self._answers: deque[_Answer] = deque(maxlen=_MOST_ANSWERS)

    def add(self, request: RequestSequence) -> None:
        tokens, start = request.text.tokens[:-1], request.text.prompt_length
        while start in request.ends.listed and start - 1 in request.ends.listed:
            start -= 1  # the next turn may open the answer in another way, without its thinking
        parts = request.parts
        calls = [(call.name, call.arguments) for call in calls_in(parts)]
        said = _said(text_of(parts, "content"), calls, text_of(parts, "reasoning"))
        digest = _Prefixes(tokens).digest(start)
        self._answers.append(_Answer(request.salt, start, digest, array("i", tokens[start:]), said))

    def clear(self) -> None:
        self._answers.clear()

    def ends(
        self, salt: str, tokens: Sequence[int], messages: Sequence[Message], listed: set[int]
    ) -> Ends:
        """Add the ends of the answers that a prompt goes on from to those that are `listed`."""
        answers = self._answer_ends(salt, tokens, _last_said(messages))
        return Ends(len(tokens), frozenset(listed), frozenset(answers))

    def _answer_ends(
        self, salt: str, tokens: Sequence[int], said: _Said | None
    ) -> Iterator[AnswerEnd]:
        prefixes = _Prefixes(tokens)
        for answer in list(self._answers):
            if answer.salt != salt or answer.start > len(tokens):
                continue
            if prefixes.digest(answer.start) != answer.digest:
                continue
            following = tokens[answer.start : answer.start + len(answer.tokens)]
            shared = shared_length(following, answer.tokens)
            # A template may restate an answer in other tokens. Whoever sends all of it back
            # learns nothing from the place where the two part.
            is_sent_back = said in (answer.said, answer.said._replace(reasoning=None))
            if is_sent_back or shared == len(answer.tokens):
                end = answer.start + shared
                first = (end - 1) // PAGE_SLOTS * PAGE_SLOTS
                page = [*tokens[first:end], *answer.tokens[shared : shared + PAGE_SLOTS]]
                yield AnswerEnd(end, tuple(page[:PAGE_SLOTS]))


def _last_said(messages: Sequence[Message]) -> _Said | None:
    for number in reversed(range(len(messages))):
        if messages[number].get("role") == "assistant":
            message = normalised(with_text_only([messages[number]])[0], number + 1)
            with contextlib.suppress(KeyError, TypeError):  # calls in a form of the template's own
                functions = [call["function"] for call in message.get("tool_calls", ())]
                calls = [(function["name"], function["arguments"]) for function in functions]
                return _said(
                    message.get("content", ""), calls, str(message.get("reasoning_content", ""))
                )
            break
    return None


def _said(content: str, calls: Sequence[tuple[str, object]], reasoning: str) -> _Said:
    answer = content + "".join(f"\0{name}\0{_canonical(arguments)}" for name, arguments in calls)
    return _Said(_digest(answer), _digest(reasoning) if reasoning.strip() else None)


def _canonical(arguments: object) -> str:
    """Clients send a call's arguments back as JSON text or as an object, in any order."""
    with contextlib.suppress(ValueError, TypeError, RecursionError):
        parsed = json.loads(arguments) if isinstance(arguments, str) else arguments
        return json.dumps(parsed, sort_keys=True)
    return str(arguments)


def _digest(text: str) -> bytes:
    without_blanks = text.translate(dict.fromkeys(map(ord, " \t\r\n")))
    return hashlib.sha256(without_blanks.encode(errors="surrogatepass")).digest()
