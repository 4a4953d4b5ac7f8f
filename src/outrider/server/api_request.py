"""The one request that all routes translate to."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from outrider.chat.replies.tools import Tool, ToolChoice
from outrider.engine.answer.stream import Stream
from outrider.engine.engine import Engine
from outrider.engine.prompt.encoder import Prompt
from outrider.engine.prompt.privacy import Client
from outrider.errors import AnswerTooLong
from outrider.sampling.options import Sampling, derived_seed
from outrider.server.errors import blamed


@dataclass(frozen=True)
class ApiRequest:
    """Each prompt gets `n` choices. The other fields are as in `Engine.stream`."""

    prompts: Sequence[Prompt]
    prompt_field: str  # its name in the API, for errors
    sampling: Sampling
    client: Client
    n: int = 1
    prediction: str | None = None
    drafters: str | None = None
    cache_prompt: bool = True
    variables: dict[str, Any] = field(default_factory=dict)
    tools: Sequence[Tool] | None = None
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True

    @property
    def size(self) -> int:
        return len(self.prompts) * self.n

    def start(self, engine: Engine) -> list[Stream]:
        seed = self.sampling.seed or 0
        seeds = [seed, *(derived_seed(seed, n) for n in range(1, self.n))]
        streams: list[Stream] = []
        try:
            with blamed(self.prompt_field):
                for prompt in self.prompts:
                    streams += (self._stream(engine, prompt, each) for each in seeds)
        except BaseException:
            for stream in streams:
                stream.cancel()
            raise
        return streams

    def _stream(self, engine: Engine, prompt: Prompt, seed: int) -> Stream:
        sampling = dataclasses.replace(self.sampling, seed=seed)
        try:
            return self._started(engine, prompt, sampling)
        except AnswerTooLong as error:  # agents always ask for far more than they will get
            return self._started(
                engine, prompt, dataclasses.replace(sampling, max_tokens=error.most)
            )

    def _started(self, engine: Engine, prompt: Prompt, sampling: Sampling) -> Stream:
        return engine.stream(
            prompt,
            sampling,
            prediction=self.prediction,
            drafters=self.drafters,
            cache_salt=self.client,
            cache_prompt=self.cache_prompt,
            chat_template_kwargs=self.variables,
            tools=self.tools,
            tool_choice=self.tool_choice,
            parallel_tool_calls=self.parallel_tool_calls,
        )
