"""The flags that commands share. Each group of them builds its value, such as an `Engine`."""

import dataclasses
import functools
import inspect
import json
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Self

from typer import Argument, Option

from outrider.chat.template import GREETING
from outrider.chat.tokenizer import ChatTokenizer
from outrider.cli.terminal import Display, agrees
from outrider.drafters.registry import known_drafters
from outrider.embedding.models import Embedder, EncoderModel, Reranker
from outrider.engine.active_drafters import listed
from outrider.engine.engine import Engine
from outrider.errors import OutriderError, first_line, optional_number
from outrider.files.text import read_text
from outrider.models.checkpoint import Checkpoint
from outrider.models.model import SHARE_OF_16_BITS, Model
from outrider.runners.loading import BACKENDS, Loader, claims_on
from outrider.runners.runtime import Runtime
from outrider.sampling.options import Sampling

_MODEL_OPTIONS = [field.name for field in dataclasses.fields(Model)[1:]]

_MODEL_HELP = "A short name such as smollm3, a hub name, a folder, a GGUF file or ollama:NAME."
_DRAFTERS_HELP = "\b\nOne or more, with commas, of:\n" + "\n".join(known_drafters(options=True))
WEIGHTS_HELP = f"One of {', '.join(SHARE_OF_16_BITS)}. The default is q8."


def _checked(drafters: str) -> str:
    listed(drafters)  # a wrong name is refused before anything is read or downloaded
    return drafters


ModelName = Annotated[str, Argument(metavar="MODEL", help=_MODEL_HELP)]
ModelNames = Annotated[list[str], Argument(metavar="MODEL...", help=_MODEL_HELP)]
CacheDir = Annotated[str | None, Option(help="Outrider's cache, in place of OUTRIDER_CACHE.")]
Drafters = Annotated[str, Option(help=_DRAFTERS_HELP, callback=_checked)]
Threads = Annotated[int | None, Option(help="By default, the usable cores.")]
Ray = Annotated[str | None, Option(metavar="ADDRESS", help="Run on Ray: local, auto or host:port.")]
Prediction = Annotated[
    Path | None, Option(help="A text file that an answer is expected to resemble.")
]
Column = Annotated[str | None, Option(help="The column or key that holds the prompts.")]
System = Annotated[str | None, Option(help="A system message.")]
Raw = Annotated[bool, Option("--raw", help="Take prompts as they are, with no chat template.")]
ShowGuesses = Annotated[
    bool, Option("--show-guesses", help="Colour each token by the drafter that foresaw it.")
]


@dataclass(frozen=True)
class SourceFlags:
    revision: Annotated[str | None, Option(help="A branch, tag or commit on the hub.")] = None
    tokenizer: Annotated[str | None, Option(help="A tokenizer.json, folder or hub name.")] = None
    adapter: Annotated[str | None, Option(help="A LoRA adapter: PEFT's folder, or GGUF.")] = None
    chat_template: Annotated[str | None, Option(help="A Jinja template, or its file.")] = None
    think: Annotated[
        bool | None, Option("--think/--no-think", help="By default, the template decides.")
    ] = None
    cache_dir: CacheDir = None
    offline: Annotated[bool, Option("--offline", help="Never use the network.")] = False

    def model(self, source: str, **others: Any) -> Model:
        own = {name: value for name, value in vars(self).items() if name in _MODEL_OPTIONS}
        return Model(source, **own, **others)

    def checkpoint(self, source: str) -> Checkpoint:
        return Checkpoint.find(self.model(source), self.offline)


@dataclass(frozen=True)
class EngineFlags(SourceFlags):
    weights: Annotated[str | None, Option(help=f"{WEIGHTS_HELP} Not every backend has all.")] = None
    date: Annotated[
        str | None, Option(metavar="YYYY-MM-DD", help="The day that the template takes for today.")
    ] = None
    draft_tokens: Annotated[
        int | None, Option(help="Check up to this many guesses a step, whatever they cost.")
    ] = None
    backend: Annotated[str | None, Option(help=f"One of {', '.join(BACKENDS)}.")] = None
    device: Annotated[str | None, Option(help="cpu, cuda, cuda:N or mps.")] = None
    threads: Threads = None
    max_context: Annotated[int | None, Option(help="Most tokens in prompt and answer.")] = None
    max_sequences: Annotated[int, Option(help="Most requests in one pass.")] = 16
    kv_memory: Annotated[int | None, Option(help="Bytes for keys and values.")] = None
    kv_bits: Annotated[
        int | None, Option(help="Bits of a key or a value: 16 (the default) or 8.")
    ] = None
    prompt_cache: Annotated[
        float | None,
        Option(metavar="GB", help="Keep all long prompts' caches on the disk; 0 keeps none."),
    ] = None
    prefill_chunk: Annotated[int | None, Option(help="Most prompt tokens in one pass.")] = None
    trust_remote_code: Annotated[
        bool, Option("--trust-remote-code", help="Run code that comes with the model.")
    ] = False
    confirm: Annotated[
        bool, Option("--confirm", "--yes", help="Agree to download a draft model above 3 GB.")
    ] = False

    def keeping_system_prompts(self) -> Self:
        """Return the flags of `serve` and `chat`, which do that unless --prompt-cache is given."""
        chosen: Any = "system" if self.prompt_cache is None else self.prompt_cache
        return dataclasses.replace(self, prompt_cache=chosen)

    def loaded(self, source: str, drafters: str, asks: bool = True) -> Engine | EncoderModel:
        """Load a model of any kind. Unless it `asks`, no question is put on the terminal."""
        if (purpose := self.checkpoint(source).purpose) != "completion":
            kind = Reranker if purpose == "rerank" else Embedder
            return kind(self.model(source), threads=self.threads, offline=self.offline)
        engine = self.engine(source, drafters) if asks else self.recipe(source, drafters)()
        Display(engine).introduce()
        return engine

    def takes_gpu(self, source: str) -> bool:
        """Tell whether the model would go to llama.cpp's GPU unasked."""
        return bool(claims_on(self.model(source), self.checkpoint(source)))

    def off_llama_cpp(self, source: str) -> Self:
        """Return flags with which it stays on the runner that it would have without a GPU."""
        return dataclasses.replace(self, device="cpu") if self.takes_gpu(source) else self

    def engine(self, source: str, drafters: str) -> Engine:
        return self.recipe(source, drafters)(confirm=self.ask)

    def chat_tokenizer(self, source: str, checkpoint: Checkpoint) -> ChatTokenizer:
        """Return the one that the engine will have, without loading any weights."""
        model = self.model(source)
        return Loader(Runtime(1, cache=model.cache), self.offline).tokenizer(model, checkpoint)

    def check_template(self, source: str, system: str | None = None, raw: bool = False) -> None:
        """Refuse to download a model for chats if its template cannot write one."""
        if raw or os.path.exists(source):
            return
        if not (checkpoint := self.checkpoint(source)).is_downloaded():
            template = self.chat_tokenizer(source, checkpoint).template
            opening = [] if system is None else [{"role": "system", "content": system}]
            if problem := template.problem([*opening, *GREETING]):
                raise OutriderError(f"{problem} Give another with --chat-template.")

    def recipe(self, source: str, drafters: str) -> "functools.partial[Engine]":
        """Return what makes the engine, in this process or in any other."""
        values = {name: value for name, value in vars(self).items() if name not in _MODEL_OPTIONS}
        # `bool` answers yes to any question and, unlike a lambda, can be sent to another process.
        values["confirm"] = bool if self.confirm else None
        return functools.partial(Engine, self.model(source), drafters=drafters, **values)

    def ask(self, question: str) -> bool:
        return self.confirm or agrees(question)


@dataclass(frozen=True)
class MemoryFlags:
    observe: Annotated[
        list[Path] | None, Option(help="A text file that answers may repeat. Repeatable.")
    ] = None
    memory: Annotated[
        Path | None, Option(help="A file that keeps lookup's memory from run to run.")
    ] = None

    def load(self, engine: Engine) -> None:
        if self.memory and self.memory.exists():
            engine.load_memory(self.memory)
        else:
            self.save(engine)  # if that cannot be done, say so before the work
        for path in self.observe or []:
            engine.observe(read_text(path))

    def save(self, engine: Engine) -> None:
        if self.memory:
            engine.save_memory(self.memory)


@dataclass(frozen=True)
class SamplingFlags:
    temperature: Annotated[float | None, Option(help="0 is greedy.")] = None
    seed: Annotated[int | None, Option(help="One seed gives one text.")] = None
    max_tokens: Annotated[int | None, Option(help="Stop after this many tokens.")] = None
    min_tokens: Annotated[int | None, Option(help="Do not stop before this many.")] = None
    stop: Annotated[list[str] | None, Option(help="Stop before this text. Repeatable.")] = None
    stop_tokens: Annotated[list[int] | None, Option(help="Stop at this id. Repeatable.")] = None
    top_k: Annotated[int | None, Option(help="Keep this many likeliest tokens.")] = None
    top_p: Annotated[float | None, Option(help="Keep this much of the probability.")] = None
    min_p: Annotated[float | None, Option(help="Keep tokens this likely, against the best.")] = None
    repetition_penalty: Annotated[float | None, Option(help="Scales seen tokens' logits.")] = None
    repetition_window: Annotated[int | None, Option(help="Only the last N count as seen.")] = None
    presence_penalty: Annotated[float | None, Option(help="Lowers written tokens once.")] = None
    frequency_penalty: Annotated[float | None, Option(help="Lowers them once per use.")] = None
    logit_bias: Annotated[
        list[str] | None, Option(metavar="ID=BIAS", help="Add to a token's logit. Repeatable.")
    ] = None
    logprobs: Annotated[int | None, Option(help="With --json: this many alternatives.")] = None
    prompt_logprobs: Annotated[int | None, Option(help="The same, for the prompt's tokens.")] = None
    response_format: Annotated[
        str | None, Option(help="json_object, a JSON schema, or a file that holds one.")
    ] = None
    keep_special: Annotated[
        list[str] | None, Option(metavar="TOKEN", help="Show this special token. Repeatable.")
    ] = None

    def sampling(self) -> Sampling:
        values = dataclasses.asdict(self)
        values["logit_bias"] = dict(map(_bias, self.logit_bias)) if self.logit_bias else None
        if self.response_format is not None:
            values["response_format"] = _format(self.response_format)
        return Sampling(**values)


def _format(text: str) -> object:
    if text in ("text", "json_object"):
        return {"type": text}
    try:
        return json.loads(text if text.lstrip().startswith("{") else read_text(Path(text)))
    except (ValueError, RecursionError) as error:
        raise OutriderError(f"--response-format is not JSON ({first_line(error)}).") from error


def _bias(text: str) -> tuple[int, float]:
    token, _, bias = text.partition("=")
    try:
        return int(token), float(bias)
    except ValueError as error:
        raise OutriderError(f"--logit-bias takes ID=BIAS, such as 42=-5; not {text!r}.") from error


def check_raw(raw: bool, flag: str, is_given: bool) -> None:
    if raw and is_given:
        raise OutriderError(f"{flag} needs the chat template, which --raw turns off. Drop one.")


def check_ray(address: str | None, name: str, count: int | None, memory: MemoryFlags) -> None:
    if optional_number(name, count, 1, 10_000) and address is None:
        raise OutriderError(f"--{name} needs --ray. On this machine, give --ray local.")
    if address is not None and (memory.memory or memory.observe):
        raise OutriderError(
            "--memory and --observe serve one engine, so they cannot go with --ray."
        )


def with_flag_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Show typer the fields of each dataclass parameter as flags, and gather them again."""
    groups: dict[str, Any] = {}
    parameters: list[inspect.Parameter] = []
    for name, parameter in inspect.signature(command).parameters.items():
        if parameter.annotation in (SourceFlags, EngineFlags, MemoryFlags, SamplingFlags):
            groups[name] = parameter.annotation
            parameters += inspect.signature(parameter.annotation).parameters.values()
        else:
            parameters.append(parameter)

    @functools.wraps(command)
    def gathered(**values: Any) -> None:
        for name, group in groups.items():
            values[name] = group(**{f.name: values.pop(f.name) for f in dataclasses.fields(group)})
        command(**values)

    keywords = [parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in parameters]
    gathered.__signature__ = inspect.Signature(keywords)  # type: ignore[attr-defined]
    gathered.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return gathered
