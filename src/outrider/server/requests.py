"""From a request's fields to running streams."""

import copy
import dataclasses
import json
import logging
import secrets
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from outrider.chat.template import GREETING, THINK
from outrider.drafters.forms import split_list
from outrider.engine.engine import Engine
from outrider.engine.prompts import Prompt
from outrider.engine.stream import Stream
from outrider.errors import OutriderError
from outrider.sampling.grammar import schema_of
from outrider.sampling.options import Sampling, derived_seed
from outrider.server import fields as f
from outrider.server.errors import ApiError, blamed
from outrider.server.splitting import Splitter
from outrider.server.tools import CallForm, call_form, call_grammar, written_out

log = logging.getLogger("outrider")

_LOAD_NOTHING = ("auto", "none", "lookup", "recycle", "lookahead")
_SAME_NAME = {"top_p", "min_p", "min_tokens", "response_format"}
_SAME_NAME |= {"presence_penalty", "frequency_penalty", "repetition_penalty"}


@dataclass
class Choice:
    stream: Stream
    splitter: Splitter
    echo: str = ""


@dataclass
class ApiRequest:
    """A checked request. Each prompt gets n choices."""

    fields: f.Shared
    prompts: Sequence[Prompt]
    sampling: Sampling
    drafters: str | None
    splitter: Splitter = field(default_factory=Splitter)
    variables: dict[str, Any] | None = None

    @property
    def size(self) -> int:
        return len(self.prompts) * self.fields.n

    def start(self, engine: Engine) -> list[Choice]:
        fields, seed, choices = self.fields, self.sampling.seed or 0, []
        is_chat = isinstance(fields, f.ChatFields)
        aliases = {"response_format": "tools"} if self.splitter.form else {}
        expected = f.text_of(fields.prediction.content) if fields.prediction else None
        for prompt in self.prompts:
            for n in range(fields.n):
                with blamed("messages" if is_chat else "prompt", **aliases):
                    stream = engine.stream(
                        prompt,
                        dataclasses.replace(
                            self.sampling, seed=derived_seed(seed, n) if n else seed
                        ),
                        prediction=expected,
                        drafters=self.drafters,
                        cache_salt=fields.cache_salt,
                        chat_template_kwargs=self.variables,
                    )
                echo = _text(engine, prompt) if getattr(fields, "echo", False) else ""
                choices.append(Choice(stream, copy.copy(self.splitter), echo))
        return choices


class RequestParser:
    """Checks what pydantic cannot: how fields go together, and whether this engine has them."""

    def __init__(self, engine: Engine, names: Sequence[str]) -> None:
        self._engine, self._names = engine, names
        self._form = call_form(engine)
        # A model that thinks has the tag in its template, or a token of its own for it.
        self._thinks = THINK in (engine.chat_template or "") or THINK in map(
            engine.spelling, engine.encode(THINK)
        )
        try:
            engine.render(GREETING)
        except OutriderError as error:
            log.warning("Only /v1/completions will work, and no chat. %s", error)

    def check_model(self, name: str) -> None:
        if name not in self._names:
            message = f"There is no model {name[:200]!r}. This server has {self._names[0]!r}."
            raise ApiError(message, "model", 404, "model_not_found")

    def parse(self, fields: f.ChatFields | f.CompletionFields) -> ApiRequest:
        self.check_model(fields.model)
        return self._chat(fields) if isinstance(fields, f.ChatFields) else self._completion(fields)

    def _completion(self, fields: f.CompletionFields) -> ApiRequest:
        given: Any = fields.prompt
        prompts = (
            given
            if isinstance(given, list) and given and not isinstance(given[0], int)
            else [given]
        )
        if len(prompts) * fields.n > f.MOST_CHOICES:
            raise ApiError(f"Prompts times n must be at most {f.MOST_CHOICES}.", "prompt")
        if fields.best_of not in (None, fields.n):
            raise ApiError("best_of is not supported, unless it equals n.", "best_of")
        if fields.echo and fields.logprobs is not None:
            raise ApiError("echo with logprobs is not supported: a prompt is not scored.", "echo")
        most = fields.max_tokens or self._engine.default_sampling.max_tokens
        sampling = self._sampling(fields, most or max(16, fields.min_tokens or 0), fields.logprobs)
        return ApiRequest(fields, prompts, sampling, self._drafters(fields.drafters))

    def _chat(self, fields: f.ChatFields) -> ApiRequest:
        limits = {fields.max_tokens, fields.max_completion_tokens} - {None}
        if len(limits) > 1:
            raise ApiError("max_tokens and max_completion_tokens differ. Give one.", "max_tokens")
        if fields.top_logprobs and not fields.logprobs:
            raise ApiError("top_logprobs needs logprobs to be true.", "top_logprobs")
        if taken := {"messages", "tools"} & fields.chat_template_kwargs.keys():
            raise ApiError(f"chat_template_kwargs cannot set {min(taken)}.", "chat_template_kwargs")
        alternatives = (fields.top_logprobs or 0) if fields.logprobs else None
        sampling = self._sampling(fields, next(iter(limits), None), alternatives)
        messages = [_for_template(message, n) for n, message in enumerate(fields.messages)]
        variables, splitter = dict(fields.chat_template_kwargs), Splitter()

        functions = _callable_functions(fields)
        tools = [tool.model_dump(exclude_unset=True) for tool in fields.tools] if functions else []
        if self._form is CallForm.SMOLLM2:
            messages = written_out(messages, tools)
        elif tools:
            variables["tools"] = tools
        if functions:
            named, format = isinstance(fields.tool_choice, f.Tool), sampling.response_format
            splitter.form, splitter.names = self._form, {each.name for each in functions}
            splitter.several = fields.parallel_tool_calls and not named
            required = fields.tool_choice != "auto"
            if required or format or any(each.strict for each in functions):
                with blamed("tools", response_format="tools"):
                    answer = schema_of(format) if format else None
                    lark = call_grammar(self._form, functions, required, splitter.several, answer)
                    format = {"type": "lark", "grammar": lark}
                    sampling = dataclasses.replace(sampling, response_format=format)

        # An answer that must begin with its JSON has no room to think.
        held = (fields.response_format or {}).get("type", "text") != "text"
        held |= bool(functions) and fields.tool_choice != "auto"
        if self._thinks and not held:
            with blamed("messages"):
                opening = self._engine.render(messages, variables)
            splitter.may_think, splitter.thinking = True, opening.rstrip().endswith(THINK)
        sampling = dataclasses.replace(sampling, keep_special=splitter.tags)
        drafters = self._drafters(fields.drafters)
        return ApiRequest(fields, [messages], sampling, drafters, splitter, variables)

    def _sampling(self, fields: f.Shared, most: int | None, logprobs: int | None) -> Sampling:
        usual = 1.0 if self._engine.default_sampling.temperature is None else None
        with blamed("logit_bias"):
            return Sampling(
                **fields.model_dump(include=_SAME_NAME),
                temperature=usual if fields.temperature is None else fields.temperature,
                top_k=fields.top_k and max(0, fields.top_k),
                seed=secrets.randbits(48) if fields.seed is None else fields.seed % 2**64,
                max_tokens=most,
                stop=fields.stop or None,
                logit_bias={int(token): bias for token, bias in fields.logit_bias.items()},
                logprobs=logprobs,
            )

    def _drafters(self, asked: str | list[str] | None) -> str | None:
        """A request picks from what is loaded or needs nothing, and so never names a path."""
        if asked is None:
            return None
        names = split_list(asked[:2000]) if isinstance(asked, str) else asked
        known = dict.fromkeys([*_LOAD_NOTHING, *self._engine.drafters])
        if not names or not set(names) <= known.keys() or ("none" in names and names[1:]):
            raise ApiError(f"drafters takes some of: {', '.join(known)}.", "drafters")
        return None if "auto" in names else ",".join(dict.fromkeys(names))


def _callable_functions(fields: f.ChatFields) -> list[f.Function]:
    choice, functions = fields.tool_choice, [tool.function for tool in fields.tools]
    if len({function.name for function in functions}) < len(functions):
        raise ApiError("Two tools have the same name.", "tools")
    if isinstance(choice, f.Tool):
        functions = [function for function in functions if function.name == choice.function.name]
    if not functions and choice not in ("none", "auto"):
        raise ApiError("tool_choice asks for a function that is not in tools.", "tool_choice")
    return [] if choice == "none" else functions


def _for_template(message: f.Message, number: int) -> dict[str, Any]:
    values = message.model_dump(
        include={"name", "tool_call_id", "reasoning_content"}, exclude_none=True
    )
    values["role"] = "system" if message.role == "developer" else message.role
    values["content"] = f.text_of(message.content or message.refusal or "")
    for call in message.tool_calls:
        try:
            arguments = json.loads(call.function.arguments or "{}")
        except (ValueError, RecursionError) as error:
            param = f"messages[{number}].tool_calls"
            raise ApiError(f"{param} has arguments that are not JSON.", param) from error
        function = {"name": call.function.name, "arguments": arguments}
        values.setdefault("tool_calls", []).append(
            {"id": call.id, "type": "function", "function": function}
        )
    return values


def _text(engine: Engine, prompt: Any) -> str:
    if isinstance(prompt, str):
        return prompt
    return b"".join(map(engine.bytes_of, prompt)).decode(errors="replace")
