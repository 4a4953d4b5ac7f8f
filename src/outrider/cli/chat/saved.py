"""A saved chat: JSON with `version`, the `model`, its `settings`, and `messages` as in the APIs."""

import json
from pathlib import Path

from outrider import stored
from outrider.cli.chat import settings
from outrider.cli.chat.conversation import Conversation, Turn
from outrider.errors import OutriderError, first_line
from outrider.files.text import read_text
from outrider.sampling.options import Sampling


def save(conversation: Conversation, model: str, path: Path) -> None:
    chosen = settings.settings_of(conversation)
    chosen.pop("system", None)  # it is the first message
    saved = {"version": stored.SAVED_CHAT.version, "model": model, "settings": chosen}
    text = json.dumps(saved | {"messages": conversation.messages()}, ensure_ascii=False, indent=2)
    stored.SAVED_CHAT.write(path, f"{text}\n".encode(errors="backslashreplace"))


def load(path: Path) -> Conversation:
    text = read_text(path)
    try:
        match saved := json.loads(text):
            case {"version": int(version)}:
                stored.SAVED_CHAT.check_version("it", version)
                saved |= stored.SAVED_CHAT.migrations.get(version, {})
                if isinstance(messages := saved.get("messages"), list):
                    return _conversation(messages, saved.get("settings", {}))
        raise ValueError("it lacks version or messages")
    except (ValueError, RecursionError, OutriderError) as error:
        raise OutriderError(f"{path} cannot be read as a chat: {first_line(error)}.") from error


def _conversation(messages: list[object], chosen: object) -> Conversation:
    conversation, texts = Conversation(Sampling()), list[str]()
    if not isinstance(chosen, dict):
        raise ValueError("its settings are no object")
    settings.apply(conversation, chosen)
    for number, message in enumerate(messages, 1):
        expected = "assistant" if len(texts) % 2 else "user"
        match message:
            case {"role": "system", "content": str(text)} if number == 1:
                conversation.system = text
            case {"role": role, "content": str(text)} if role == expected:
                texts.append(text)
            case _:
                raise ValueError(f"message {number} should be a text of the {expected}'s")
    if len(texts) % 2:
        raise ValueError("its last question has no answer")
    conversation.turns = list(map(Turn, texts[::2], texts[1::2]))
    return conversation
