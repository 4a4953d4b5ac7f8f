"""Answers in OpenAI's shapes. A whole answer is made as one long chunk, so the two agree."""

import time
import uuid
from collections.abc import Iterator, Sequence

from outrider.drafters.lookup.drafter import PREDICTION
from outrider.engine.engine import Engine
from outrider.engine.results import Chunk
from outrider.server.fields import ChatFields
from outrider.server.logprobs import Json, Logprobs
from outrider.server.requests import ApiRequest, Choice
from outrider.speculation.metrics import DrafterMetrics, Metrics, SourceMetrics


class ResponseWriter:
    def __init__(self, engine: Engine, api_request: ApiRequest, choices: Sequence[Choice]) -> None:
        self._engine, self._request, self._choices = engine, api_request, choices
        self._chat = isinstance(api_request.fields, ChatFields)
        self._began = time.perf_counter()
        self._logprobs = [
            Logprobs(engine, api_request.sampling.keep_special or ()) for _ in choices
        ]
        self._head = {
            "id": f"{'chatcmpl' if self._chat else 'cmpl'}-{uuid.uuid4().hex}",
            "created": int(time.time()),
            "model": api_request.fields.model,
            "seed": api_request.sampling.seed,
        }

    def whole(self, answers: Sequence[Sequence[Chunk]]) -> Json:
        choices = []
        for index, chunks in enumerate(answers):
            pieces = [piece for chunk in chunks for piece in chunk.pieces]
            choice = self._choice(index, Chunk(pieces, chunks[-1].finish_reason))
            if self._chat:
                said = choice.pop("delta")
                for call in said.get("tool_calls", ()):
                    del call["index"]
                blank = None if "tool_calls" in said else ""
                choice["message"] = {"role": "assistant", "content": blank, "refusal": None} | said
            else:
                choice["text"] = self._choices[index].echo + choice["text"]
            choices.append(choice)
        kind = "chat.completion" if self._chat else "text_completion"
        return self._head | {"object": kind, "choices": choices, "usage": self._usage()}

    def opening(self) -> Iterator[Json]:
        for index, choice in enumerate(self._choices):
            blank = {"index": index, "logprobs": None, "finish_reason": None}
            if self._chat:
                yield self._event([blank | {"delta": {"role": "assistant", "content": ""}}])
            elif choice.echo:
                yield self._event([blank | {"text": choice.echo}])

    def step(self, index: int, chunk: Chunk) -> Json:
        event = self._event([self._choice(index, chunk)])
        if self._request.fields.stream_options.include_steps:
            event["step"] = {
                "seconds": time.perf_counter() - self._began,
                "pieces": [{"text": p.text, "drafter": p.drafter} for p in chunk.pieces],
                "tree": [node._asdict() | {"text": self._text(node.token)} for node in chunk.tree],
            }
        return event

    def closing(self) -> Iterator[Json]:
        if self._request.fields.stream_options.include_usage:
            yield self._event([]) | {"usage": self._usage()}

    def _event(self, choices: list[Json]) -> Json:
        kind = "chat.completion.chunk" if self._chat else "text_completion"
        usage = {"usage": None} if self._request.fields.stream_options.include_usage else {}
        return self._head | {"object": kind, "choices": choices} | usage

    def _choice(self, index: int, chunk: Chunk) -> Json:
        choice: Json = {"index": index, "finish_reason": chunk.finish_reason, "logprobs": None}
        if self._request.sampling.logprobs is not None:
            writer = self._logprobs[index]
            write = writer.for_chat if self._chat else writer.for_completion
            choice["logprobs"] = write(chunk.logprobs or ())
        if not self._chat:
            return choice | {"text": chunk.text}
        splitter = self._choices[index].splitter
        before, split = splitter.called, splitter.add(chunk.text, bool(chunk.finish_reason))
        calls = [
            {
                "index": n,
                "id": f"call_{uuid.uuid4().hex[:24]}",
                "type": "function",
                "function": call._asdict(),
            }
            for n, call in enumerate(split.calls, before)
        ]
        delta = {
            "content": split.content,
            "reasoning_content": split.reasoning,
            "tool_calls": calls,
        }
        if splitter.called and chunk.finish_reason == "stop":
            choice["finish_reason"] = "tool_calls"
        return choice | {"delta": {name: value for name, value in delta.items() if value}}

    def _text(self, token: int) -> str:
        return self._engine.bytes_of(token).decode(errors="replace")

    def _usage(self) -> Json:
        each = [choice.stream.result().metrics for choice in self._choices]
        total, once = sum(each, Metrics()), sum(each[:: self._request.fields.n], Metrics())
        lookup = total.drafters.get("lookup", DrafterMetrics())
        predicted = lookup.sources.get(PREDICTION, SourceMetrics())
        return {
            "prompt_tokens": once.prompt_tokens,
            "completion_tokens": total.output_tokens,
            "total_tokens": once.prompt_tokens + total.output_tokens,
            "prompt_tokens_details": {"cached_tokens": once.cached_tokens},
            "completion_tokens_details": {
                "accepted_prediction_tokens": predicted.accepted,
                "rejected_prediction_tokens": predicted.drafted - predicted.accepted,
            },
        }
