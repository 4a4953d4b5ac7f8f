"""The model that a chat is talking to, which `/model` changes."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

from outrider.cli import flags
from outrider.cli.terminal import Display, note
from outrider.engine.engine import Engine
from outrider.errors import OutriderError
from outrider.models.purpose import wrong_purpose


class Setup(NamedTuple):
    source: str
    drafters: str
    engine_flags: flags.EngineFlags
    memory_flags: flags.MemoryFlags


class CurrentModel:
    def __init__(self, first: Setup, show_guesses: bool, ask: Callable[[str], bool]) -> None:
        self._first, self._show_guesses = first, show_guesses
        self._load(first, ask)

    def change_to(self, source: str) -> None:
        """The old model goes first, as both may not fit. If the new one fails, it comes back.

        Flags that name files or drafters were meant for the first model, so others go without.
        """
        first, before = self._first, self._setup
        engine_flags = dataclasses.replace(
            first.engine_flags, revision=None, tokenizer=None, chat_template=None, adapter=None
        )
        drafters = "none" if first.drafters == "none" else "auto"
        other = Setup(source, drafters, engine_flags, flags.MemoryFlags())
        checkpoint = engine_flags.checkpoint(source)
        if checkpoint.purpose != "completion":
            raise wrong_purpose(checkpoint.short_name, checkpoint.purpose)
        is_first = engine_flags.model(source).name == engine_flags.model(first.source).name
        self.save_memory()
        self.engine.close()
        try:
            self._load(first if is_first else other, engine_flags.ask)
        except (OutriderError, KeyboardInterrupt):
            self._load(before, engine_flags.ask)
            raise
        self.display.introduce()
        note(f"The chat goes on with {self.name}.")

    def save_memory(self) -> None:
        self._setup.memory_flags.save(self.engine)

    def _load(self, setup: Setup, ask: Callable[[str], bool]) -> None:
        source, drafters, engine_flags, memory_flags = setup
        engine: Engine = engine_flags.recipe(source, drafters)(confirm=ask)
        if not engine.chat_template:
            engine.close()
            raise OutriderError(f"{source} has no chat template. Give one with --chat-template.")
        memory_flags.load(engine)
        self.engine, self.name = engine, engine_flags.model(source).name
        self._setup, self.display = setup, Display(engine, self._show_guesses)
