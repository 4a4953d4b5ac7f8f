"""The model that a chat is talking to, which `/model` changes."""

import dataclasses
from collections.abc import Callable

from outrider.cli import flags
from outrider.cli.terminal import Display, note
from outrider.engine.engine import Engine
from outrider.errors import OutriderError
from outrider.models.checkpoint import Checkpoint
from outrider.models.purpose import wrong_purpose


class CurrentModel:
    def __init__(
        self,
        source: str,
        drafters: str,
        engine_flags: flags.EngineFlags,
        memory_flags: flags.MemoryFlags,
        show_guesses: bool,
        ask: Callable[[str], bool],
    ) -> None:
        self._first, self._show_guesses = (
            (source, drafters, engine_flags, memory_flags),
            show_guesses,
        )
        self._load(*self._first, ask)

    def change_to(self, source: str) -> None:
        """The old model goes first, as both may not fit. If the new one fails, it comes back.

        Flags that name files or drafters were meant for the first model, so others go without.
        """
        first, drafters, engine_flags, _ = self._first
        own = dataclasses.replace(
            engine_flags, revision=None, tokenizer=None, chat_template=None, adapter=None
        )
        wanted = (source, "none" if drafters == "none" else "auto", own, flags.MemoryFlags())
        checkpoint = Checkpoint.find(own.model(source), own.offline)
        if checkpoint.purpose != "completion":
            raise wrong_purpose(checkpoint.short_name, checkpoint.purpose)
        is_first, before = own.model(source).name == own.model(first).name, self._loaded
        self.save_memory()
        self.engine.close()
        try:
            self._load(*(self._first if is_first else wanted), own.ask)
        except (OutriderError, KeyboardInterrupt):
            self._load(*before, own.ask)
            raise
        self.display.introduce()
        note(f"The chat goes on with {self.name}.")

    def save_memory(self) -> None:
        self._loaded[3].save(self.engine)

    def _load(
        self,
        source: str,
        drafters: str,
        engine_flags: flags.EngineFlags,
        memory_flags: flags.MemoryFlags,
        ask: Callable[[str], bool],
    ) -> None:
        engine: Engine = engine_flags.recipe(source, drafters)(confirm=ask)
        if not engine.chat_template:
            engine.close()
            raise OutriderError(f"{source} has no chat template. Give one with --chat-template.")
        memory_flags.load(engine)
        self.engine, self.name = engine, engine_flags.model(source).name
        self.display = Display(engine, self._show_guesses)
        self._loaded = source, drafters, engine_flags, memory_flags
