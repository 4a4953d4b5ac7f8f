"""A step's tree, as the playground shows it."""

from outrider.engine.answer.results import Chunk
from outrider.engine.engine import Engine
from outrider.server.errors import Json


def step_of(engine: Engine, chunk: Chunk, seconds: float) -> Json:
    """A rejected guess from memory may quote an observed file, so its subtree is left out."""
    tree: list[Json] = []
    places = {-1: -1}  # of the nodes that are shown, by their place in the chunk's tree
    for number, node in enumerate(chunk.tree):
        if node.parent in places and (node.accepted or number not in chunk.from_memory):
            places[number], text = len(tree), engine.bytes_of(node.token).decode(errors="replace")
            label = _label(engine, node.token)
            tree.append(
                node._asdict() | {"parent": places[node.parent], "text": text, "label": label}
            )
    pieces = [
        {"text": piece.text, "drafter": piece.drafter, "label": _label(engine, piece.token)}
        for piece in chunk.pieces
    ]
    return {"seconds": seconds, "pieces": pieces, "tree": tree, "checked": len(chunk.tree)}


def _label(engine: Engine, token: int) -> str:
    """Name a token by itself. A special one is spelt out, and part of a character is `\\xe4`."""
    return engine.tokenizer.spelt_bytes(token).decode(errors="backslashreplace")
