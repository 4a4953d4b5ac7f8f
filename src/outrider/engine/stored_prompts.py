"""Which prompts an engine keeps on the disk: all long ones, common system prompts, or none."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import Literal

from outrider import stored
from outrider.cache import instructions
from outrider.cache.disk import PromptFiles
from outrider.engine.scheduling.sequence import RequestSequence
from outrider.models.checkpoint import Checkpoint
from outrider.runners.abilities import KeepsPromptsOnDisk
from outrider.runners.protocol import ModelRunner

log = logging.getLogger("outrider")

PromptCache = float | Literal["system"]  # gigabytes for all prompts, or only system prompts
KeepInstructions = Callable[[RequestSequence], None]


def keep_prompts(
    runner: ModelRunner, checkpoint: Checkpoint, cache: Path, size: PromptCache
) -> KeepInstructions | None:
    """Set the runner up. If only system prompts are kept, return what to call after a request."""
    if not (size and isinstance(runner, KeepsPromptsOnDisk)):
        if size and size != "system":
            log.warning("Only the native backend can keep prompts on the disk.")
        return None
    # All that the keys and values depend on. Some models' RoPE depends on the context.
    identity = ascii((checkpoint.label, checkpoint.version(), runner.setting, runner.max_context))
    if size != "system":
        files = PromptFiles(stored.prompts_folder(cache), int(size * 1e9), identity)
        files.prepare()
        runner.keep_prompts_in(files, writes_all=True)
        return None
    folder = stored.prompts_folder(cache, stored.INSTRUCTIONS)
    files = PromptFiles(folder, instructions.LARGEST_FOLDER, identity, instructions.SHARE_OF_DISK)
    runner.keep_prompts_in(files, writes_all=False)
    seen = instructions.SeenInstructions(folder, files.warn_once)

    def keep_if_common(request: RequestSequence) -> None:
        if found := request.instructions:
            tokens = request.text.tokens[: found.length]
            if seen.is_common(tokens, request.salt, found.conversation):
                runner.keep_on_disk(tokens, request.salt, request.text.prompt_length)

    return keep_if_common
