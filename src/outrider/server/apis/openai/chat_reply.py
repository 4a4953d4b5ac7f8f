"""The answer of `/v1/chat/completions`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from outrider.chat.replies.parts import ThinkTags, text_of
from outrider.engine.answer.results import Chunk
from outrider.server.apis import fields as f
from outrider.server.apis.openai.choices import ChoicesReply, WithChoices
from outrider.server.apis.openai.logprobs import Logprobs
from outrider.server.apis.reply import Events, new_id, not_empty
from outrider.server.apis.toolbox import CustomInput, Origin
from outrider.server.errors import Json


class Layout(NamedTuple):
    """Where the request wants the parts of its answer."""

    origins: Mapping[str, Origin]
    has_function_call: bool  # in place of `tool_calls`, as it gave `functions`
    reasoning_apart: bool
    reasoning_in_content: bool


@dataclass
class _Progress:
    """Of one choice."""

    tags: ThinkTags
    calls: int = 0
    custom: CustomInput | None = None  # if the latest call is a custom tool's


class ChatReply(ChoicesReply):
    ID, WHOLE, CHUNK = "chatcmpl-", "chat.completion", "chat.completion.chunk"

    def __init__(self, started: f.Started, body: WithChoices, layout: Layout) -> None:
        super().__init__(started, body)
        self._layout, self._progress = layout, [_Progress(ThinkTags()) for _ in self.streams]
        marks = self._engine.tokenizer.marks(with_calls=bool(layout.origins))
        self._logprobs = Logprobs(self._engine, marks if body.skip_special_tokens else None)

    def opening(self) -> Events:
        for index in range(len(self.streams)):
            blank = {"index": index, "logprobs": None, "finish_reason": None}
            yield self._event([blank | {"delta": {"role": "assistant", "content": ""}}])

    def _choice(self, index: int, chunk: Chunk, whole: bool) -> Json:
        layout, progress = self._layout, self._progress[index]
        calls = self._call_deltas(progress, chunk)
        said: Json = {"content": text_of(chunk.parts, "content"), "tool_calls": calls}
        if layout.reasoning_in_content:
            said["content"] = progress.tags.around(chunk.parts)
        if layout.reasoning_apart:
            said["reasoning_content"] = text_of(chunk.parts, "reasoning")
        if layout.has_function_call and said.pop("tool_calls"):
            said["function_call"] = calls[0]["function"]
        said = not_empty(**said)
        choice: Json = {"index": index, "logprobs": None, "finish_reason": chunk.finish_reason}
        has_called = progress.calls and chunk.finish_reason == "stop"
        if has_called and self.streams[index].result().stop_string is None:
            choice["finish_reason"] = "function_call" if layout.has_function_call else "tool_calls"
        if self._sampling.logprobs is not None:
            choice["logprobs"] = self._logprobs.for_chat(chunk.logprobs or ())
        if not whole:
            return choice | {"delta": said}
        for call in calls:
            del call["index"]
        blank = {"role": "assistant", "content": None if calls else "", "refusal": None}
        return choice | {"message": blank | said}

    def _call_deltas(self, progress: _Progress, chunk: Chunk) -> list[Json]:
        deltas: dict[int, Json] = {}
        for kind, text in chunk.parts:
            if kind == "call":
                id, is_custom = new_id("call_")[:29], self._layout.origins[text].type == "custom"
                custom = {"id": id, "type": "custom", "custom": {"name": text, "input": ""}}
                deltas[progress.calls] = custom if is_custom else f.function_call(id, text, "")
                progress.custom = CustomInput() if is_custom else None
                progress.calls += 1
            elif kind == "arguments":
                delta = deltas.setdefault(progress.calls - 1, {})
                if progress.custom:
                    delta.setdefault("custom", {})["input"] = progress.custom.add(text)
                else:
                    delta.setdefault("function", {})["arguments"] = text
        return [{"index": number} | delta for number, delta in deltas.items()]
