"""What the fields of all APIs share."""

import abc
import dataclasses
from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, TypeAlias, TypeVar

from pydantic import BaseModel, ConfigDict, Field, model_validator

from outrider.drafters.forms import split_list
from outrider.engine.answer.stream import Stream
from outrider.engine.engine import Engine
from outrider.engine.request import Client, Prompt, Request
from outrider.sampling.options import Sampling, derived_seed, drawn_seed
from outrider.server.access import Caller
from outrider.server.apis import foreign
from outrider.server.apis.reply import Reply
from outrider.server.apis.store import ItemStore
from outrider.server.errors import ApiError, Json, blamed

MOST_CHOICES = 16  # n, times the prompts of one request
_MOST_KEYS = 200
_LOAD_NOTHING = ("auto", "none", "lookup", "recycle", "lookahead")
_SAME_NAME = {"top_p", "min_p", "min_tokens", "presence_penalty", "frequency_penalty"}

T = TypeVar("T")
# A list's first bad item ends the check, or a body full of them would take gigabytes.
List = Annotated[list[T], Field(fail_fast=True)]
Items = Annotated[list[T], Field(fail_fast=True, max_length=20_000)]
TokenText = Annotated[str, Field(pattern=r"^[0-9]{1,9}$")]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Repetition = Annotated[float, Field(ge=0.01, le=100)]
Share = Annotated[float, Field(ge=0, le=1)]
Count = Annotated[int, Field(ge=1)]
Limit = Annotated[int, Field(ge=0)]  # of an answer's tokens
Budget = Annotated[int, Field(ge=0)]  # tokens of thinking
Alternatives = Annotated[int, Field(ge=0, le=20)]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


class Open(BaseModel):
    """Fields that are not listed are ignored, and null is the same as unset."""

    model_config = ConfigDict(strict=True, extra="ignore")

    @model_validator(mode="before")
    @classmethod
    def _checked_first(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        if len(values) > _MOST_KEYS:
            raise ValueError(f"an object may have at most {_MOST_KEYS} fields")
        return {name: value for name, value in values.items() if value is not None}

    def as_given(self) -> Json:
        return self.model_dump(exclude_unset=True)


Refused: TypeAlias = None  # the type of a field that would change the answer, and that we lack


class Text(Open):
    type: Literal["text"]
    text: str


class Reasoning(Open):
    effort: Effort | None = None
    max_tokens: Budget | None = None  # as in OpenRouter


class Thinking(Open):
    """As in Anthropic's API."""

    type: str
    budget_tokens: Budget | None = None


class Timing(NamedTuple):
    arrived: float  # on `time.perf_counter`
    load_seconds: float


class Served(NamedTuple):
    """What a request is translated for."""

    engine: Engine
    name: str
    caller: Caller
    store: ItemStore
    timing: Timing


class Started(NamedTuple):
    """What a reply is made from."""

    served: Served
    request: Request  # of the first choice
    streams: Sequence[Stream]  # one for each choice


class Body(Open):
    IS_OLLAMAS: ClassVar[bool] = False  # whether its route is one of Ollama's
    PROMPT_FIELD: ClassVar[str] = "messages"  # for errors

    model: str | None = None

    @property
    def idle_seconds(self) -> float | None:
        """How long its model should stay loaded afterwards, if it says."""
        return None


class Generating(Body, abc.ABC):
    """The body of a request for an answer. Every API takes all of these fields."""

    OWN_NAMES: ClassVar[dict[str, str]] = {}  # for errors: what it calls the engine's fields

    stream: bool = False
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: Share | None = None
    top_k: Annotated[int, Field(ge=-1)] | None = None
    min_p: Share | None = None
    min_tokens: Annotated[int, Field(ge=0)] | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    repetition_penalty: Repetition | None = None
    repeat_penalty: Repetition | None = None
    repeat_last_n: Annotated[int, Field(ge=-1)] = -1  # which is all tokens
    logit_bias: Annotated[dict[TokenText, float], Field(fail_fast=True)] = {}
    stop_token_ids: List[Annotated[int, Field(ge=0)]] = []
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    drafters: str | List[str] | None = None
    cache_salt: Annotated[str, Field(min_length=1, max_length=256)] | None = None
    cache_prompt: bool = True
    user: Any = None
    safety_identifier: Any = None

    @model_validator(mode="before")
    @classmethod
    def _without_what_we_lack(cls, values: Any) -> Any:
        if isinstance(values, dict):
            foreign.refuse_what_we_lack(values)
        return values

    @abc.abstractmethod
    def translated(self, served: Served) -> list[Request]:
        """Return a request for each choice of the answer."""

    @abc.abstractmethod
    def reply(self, started: Started) -> Reply: ...

    def count_tokens(self, served: Served) -> int:
        with blamed(self.PROMPT_FIELD):
            return len(served.engine.prompt_tokens(self.translated(served)[0]))

    def _requests(
        self, prompts: Sequence[Prompt], sampling: Sampling, served: Served, n: int = 1, **own: Any
    ) -> list[Request]:
        """Each prompt gets `n` choices. `own` has further fields of `Request`."""
        salt = served.caller.digest(self.user, self.safety_identifier, self.cache_salt)
        own["cache_salt"] = Client(salt, self.cache_salt is not None, self._shows_guesses)
        own |= {"drafters": self._drafters(served.engine), "cache_prompt": self.cache_prompt}
        own["skip_special_tokens"] = self.skip_special_tokens
        seeds = [derived_seed(sampling.seed or 0, choice) for choice in range(1, n)]
        samplings = [sampling, *(dataclasses.replace(sampling, seed=seed) for seed in seeds)]
        return [Request(prompt, each, **own) for prompt in prompts for each in samplings]

    @property
    def only_reads(self) -> bool:
        """Whether it is a chat with a limit of 0 tokens, whose prompt is to be read ahead."""
        return False

    def empty_answer(self, name: str, reason: str) -> Json | None:
        """Return the answer, if it asks only for its model to be loaded or unloaded."""
        return None

    @property
    def _shows_guesses(self) -> bool:
        return False

    def _sampling(self, engine: Engine, **own: Any) -> Sampling:
        usual = 1.0 if engine.default_sampling.temperature is None else None
        bias: dict[Any, float] = dict.fromkeys(engine.end_tokens if self.ignore_eos else (), -100)
        bias |= self.logit_bias
        seed = engine.default_sampling.seed if self.seed is None else self.seed
        with blamed("logit_bias", self.OWN_NAMES):
            return Sampling(
                **self.model_dump(include=_SAME_NAME),
                temperature=usual if self.temperature is None else self.temperature,
                top_k=self.top_k and max(0, self.top_k),
                repetition_penalty=self.repetition_penalty or self.repeat_penalty,
                repetition_window=None if self.repeat_last_n < 0 else self.repeat_last_n,
                seed=drawn_seed() if seed is None or seed == -1 else seed % 2**64,
                stop_tokens=[*self.stop_token_ids, *own.pop("stop_tokens", ())] or None,
                logit_bias=bias,
                **own,
            )

    def _drafters(self, engine: Engine) -> str | None:
        """A request picks from what is loaded or needs nothing, and so never names a path."""
        if (asked := self.drafters) is None:
            return None
        names = split_list(asked[:2000]) if isinstance(asked, str) else asked
        known = dict.fromkeys([*_LOAD_NOTHING, *engine.drafters])
        if not names or not set(names) <= known.keys() or ("none" in names and names[1:]):
            raise ApiError(f"drafters takes some of: {', '.join(known)}.", "drafters")
        return None if "auto" in names else ",".join(dict.fromkeys(names))


class Chatting(Generating):
    chat_template_kwargs: dict[str, Any] = {}

    def _variables(self, engine: Engine, effort: str | None) -> Json:
        if taken := {"messages", "tools"} & self.chat_template_kwargs.keys():
            raise ApiError(f"chat_template_kwargs cannot set {min(taken)}.", "chat_template_kwargs")
        asked = engine.tokenizer.dialect.effort_variables(effort) if effort else {}
        return {**asked, **self.chat_template_kwargs}


def function_call(id: str, name: str, arguments: object) -> Json:
    return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}
