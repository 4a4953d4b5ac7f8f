"""`/v1/completions`."""

from typing import Annotated, Any

from pydantic import Field

from outrider.chat.infill import infill
from outrider.engine.answer.results import Chunk
from outrider.engine.request import Request
from outrider.server.apis import fields as f
from outrider.server.apis.openai.choices import NO_LIMIT, ChoicesReply, WithChoices
from outrider.server.apis.openai.logprobs import Logprobs
from outrider.server.apis.reply import Reply
from outrider.server.errors import ApiError, Json, blamed

_USUAL_LIMIT = 16  # tokens, as in OpenAI's API


class CompletionBody(WithChoices):
    PROMPT_FIELD = "prompt"

    prompt: str | f.List[int] | f.List[str] | f.List[f.List[int]]
    max_tokens: Annotated[int, Field(ge=NO_LIMIT)] | None = None
    logprobs: f.Alternatives | None = None
    echo: bool = False
    suffix: str = ""

    @property
    def prompts(self) -> list[Any]:
        is_several = (
            isinstance(self.prompt, list) and self.prompt and type(self.prompt[0]) is not int
        )
        return list(self.prompt) if is_several else [self.prompt]

    def translated(self, served: f.Served) -> list[Request]:
        engine, prompts, ends = served.engine, self.prompts, list[int]()
        if len(prompts) * self.n > f.MOST_CHOICES:
            raise ApiError(f"Prompts times n must be at most {f.MOST_CHOICES}.", "prompt")
        if self.suffix:
            if self.echo or not isinstance(prompts[0], str):
                raise ApiError("suffix needs a prompt that is text, and no echo.", "suffix")
            with blamed("suffix"):
                filled = [infill(engine.tokenizer, prompt, self.suffix) for prompt in prompts]
            prompts, ends = [each.prompt for each in filled], filled[0].stop_tokens
        sampling = self._sampling(
            engine,
            max_tokens=self._limit(engine.default_sampling.max_tokens),
            logprobs=self.logprobs,
            prompt_logprobs=self.logprobs if self.echo else None,
            stop_tokens=ends,
            **self._shared_options(),
        )
        with blamed("prompt"):
            tokens = [engine.encode(prompt, check=True) for prompt in prompts]
        return self._requests(tokens, sampling, served, **self._shared_fields())

    def _limit(self, models_own: int | None) -> int | None:
        """An answer of no tokens is one token that is not shown."""
        if self.max_tokens is None:
            return models_own or max(_USUAL_LIMIT, self.min_tokens or 0)
        return None if self.max_tokens == NO_LIMIT else max(1, self.max_tokens)

    def reply(self, started: f.Started) -> Reply:
        return CompletionReply(started, self)


class CompletionReply(ChoicesReply):
    ID, WHOLE, CHUNK = "cmpl-", "text_completion", "text_completion"

    def __init__(self, started: f.Started, body: CompletionBody) -> None:
        super().__init__(started, body)
        self._given, self._is_empty = body.prompts, body.max_tokens == 0
        self._to_echo = set(range(len(self.streams)) if body.echo else ())
        # Whoever scores a text finds its tokens by their places, so none may be left out.
        self._logprobs = [Logprobs(self._engine, None if body.echo else ()) for _ in self.streams]

    def _choice(self, index: int, chunk: Chunk, whole: bool) -> Json:
        if self._is_empty:
            chunk = Chunk([], "length", prompt_logprobs=chunk.prompt_logprobs)
        text, first = chunk.text, None
        if index in self._to_echo:
            self._to_echo.remove(index)
            tokens = self.streams[index].prompt
            text, first = self._echo(self._given[index // self._n], tokens) + text, tokens[0]
        choice = {"index": index, "text": text, "finish_reason": chunk.finish_reason}
        if self._sampling.logprobs is None:
            return choice | {"logprobs": None}
        scored = [*chunk.prompt_logprobs, *(chunk.logprobs or ())]
        return choice | {"logprobs": self._logprobs[index].for_completion(scored, first)}

    def _echo(self, given: Any, tokens: list[int]) -> str:
        """With logprobs, special tokens are spelt out, so that the offsets point into the text."""
        is_scored, tokenizer = self._sampling.logprobs is not None, self._engine.tokenizer
        if isinstance(given, str) and not is_scored:
            return given
        pieces = map(tokenizer.spelt_bytes if is_scored else tokenizer.bytes_of, tokens)
        return b"".join(pieces).decode(errors="replace")

    def _usage(self) -> Json:
        usage = super()._usage()
        unwritten = {"completion_tokens": 0, "total_tokens": usage["prompt_tokens"]}
        return usage | unwritten if self._is_empty else usage
