"""The one description of a request, which travels from any front end to the scheduler."""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Concatenate, Literal, ParamSpec, TypeGuard, TypeVar

from outrider.chat.replies.tools import AnyTool, ToolChoice, Tools
from outrider.chat.template import Message, Variables
from outrider.engine.active_drafters import Drafters
from outrider.sampling.options import Sampling

Prompt = str | Sequence[Message] | Sequence[int]

Fields = ParamSpec("Fields")
Owner = TypeVar("Owner")
Returned = TypeVar("Returned")


def is_chat(prompt: object) -> TypeGuard[Sequence[Message]]:
    return isinstance(prompt, Sequence) and len(prompt) > 0 and isinstance(prompt[0], Mapping)


@dataclass(frozen=True)
class Client:
    """Who sent a request to the server. It takes the place of a `cache_salt`."""

    salt: str
    is_one_person: bool  # False if it gave no salt of its own, as then others may look the same
    sees_guesses: bool = False  # whether its reply tells which guesses were made or were right


@dataclass(frozen=True)
class Request:
    """Its fields are the arguments of `Engine.generate`, `stream`, `agenerate` and `astream`."""

    prompt: Prompt  # a string, which is taken as it is; chat messages; or token ids
    sampling: Sampling | None = None
    _: KW_ONLY
    # Text that the answer is expected to resemble, such as a file being edited.
    prediction: str | Sequence[int] | None = None
    drafters: Drafters | None = None  # in place of the engine's
    # Requests with different salts share no cached prefix and no drafter's memory.
    cache_salt: str | Client | None = None
    cache_prompt: bool = True  # if False, the whole prompt is read anew
    read_ahead: bool = True  # whether to read the start of a chat's next turn after the answer
    chat_template_kwargs: Variables | None = None
    # These three are as in OpenAI's API, and a tool may also be a plain function.
    tools: Sequence[AnyTool] | None = None
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True
    thinking_budget: int | None = None  # tokens, after which a thought is closed for the model
    truncation: Literal["auto", "disabled"] = "disabled"  # "auto" drops a long chat's oldest turns
    skip_special_tokens: bool = True  # if False, they are spelt out in the answer

    @functools.cached_property
    def checked_tools(self) -> Tools | None:
        if self.tools is None and self.tool_choice in ("auto", "none"):
            return None
        tools = [] if self.tools is None else self.tools
        return Tools.checked(tools, self.tool_choice, self.parallel_tool_calls)


@dataclass(frozen=True, kw_only=True)
class Scoring(Request):
    """The request behind `Engine.score`."""

    unscored_tokens: int  # at the start of the prompt, which `prompt_logprobs` leaves out


@dataclass(frozen=True, kw_only=True)
class FollowUp(Request):
    """A request whose chat goes on from a conversation that is known only by its tokens."""

    earlier: Sequence[int]


def takes_fields_of(
    request: Callable[Fields, Request],
) -> Callable[
    [Callable[[Owner, Request], Returned]], Callable[Concatenate[Owner, Fields], Returned]
]:
    """Turn `method(self, request)` into `method(self, prompt, sampling, *, prediction, ...)`.

    Users pass a request's fields as arguments. This way those are declared only once.
    """

    def decorate(
        method: Callable[[Owner, Request], Returned],
    ) -> Callable[Concatenate[Owner, Fields], Returned]:
        own, fields = inspect.signature(method), inspect.signature(request).parameters.values()

        def call(self: Owner, /, *args: Any, **kwargs: Any) -> Any:
            try:
                made = request(*args, **kwargs)
            except TypeError as error:  # it should name the method that was called
                text = str(error).replace("Request.__init__", method.__qualname__)
                raise TypeError(text) from None
            return method(self, made)

        async def call_and_wait(self: Owner, /, *args: Any, **kwargs: Any) -> Any:
            return await call(self, *args, **kwargs)

        wrapper: Any = call_and_wait if inspect.iscoroutinefunction(method) else call
        wrapper.__signature__ = own.replace(parameters=[own.parameters["self"], *fields])
        return functools.update_wrapper(wrapper, method)

    return decorate
