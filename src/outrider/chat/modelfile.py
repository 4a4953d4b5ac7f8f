"""The chat templates of a model in Ollama's store, with its SYSTEM and MESSAGE lines built in."""

import logging
from collections.abc import Mapping

from outrider.chat.go_templates import as_jinja, literal
from outrider.errors import OutriderError
from outrider.models.ollama_store import OllamaModel

log = logging.getLogger("outrider")

_NO_TEMPLATE = "{{ .Prompt }}"


def templates_of(model: OllamaModel, in_file: Mapping[str, str]) -> dict[str, str]:
    """Choose between its Go template and the Jinja templates that its GGUF file may have.

    The Go template gives Ollama's prompts, and may be the user's own. But Ollama often fills in a
    bare one. So the maker's is taken for chats with tools, and wherever only it can think.
    """
    makers, own = in_file.get("default"), model.template.strip() not in ("", _NO_TEMPLATE)
    if model.config.get("renderer") or (makers and not own):  # Ollama has this format built in
        return dict(in_file)
    if makers and "think" in makers and "think" not in model.template.lower():
        return dict(in_file)
    try:
        translated = as_jinja(model.template or _NO_TEMPLATE)
    except OutriderError as error:
        way_out = "Its GGUF file's is used" if makers else "To chat, give a chat_template"
        log.warning("The template of %s cannot be translated: %s. %s.", model.name, error, way_out)
        return dict(in_file)
    for_tools = in_file.get("tool_use") or (makers if "tools" in (makers or "") else None)
    return {"default": translated} | ({"tool_use": for_tools} if for_tools else {})


def with_opening(model: OllamaModel, sources: Mapping[str, str]) -> dict[str, str]:
    """As in Ollama, a chat's own system message takes the place of the model's."""
    if not (model.system or model.messages):
        return dict(sources)
    system = literal([{"role": "system", "content": model.system}] if model.system else [])
    messages = f'([] if messages[0].role == "system" else {system}) + {literal(model.messages)}'
    opening = f"{{% set messages = {messages} + messages %}}\n"  # Jinja drops this line end
    return {name: opening + source for name, source in sources.items()}
