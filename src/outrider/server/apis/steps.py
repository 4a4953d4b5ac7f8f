"""A step's tree, as the playground shows it."""

from outrider.engine.engine import Engine
from outrider.engine.results import Chunk
from outrider.server.errors import Json


def step_of(engine: Engine, chunk: Chunk, seconds: float) -> Json:
    """A rejected guess from memory may be another client's text, so its subtree is left out."""
    tree: list[Json] = []
    places = {-1: -1}  # of the nodes that are shown, by their place in the chunk's tree
    for number, node in enumerate(chunk.tree):
        if node.parent in places and (node.accepted or number not in chunk.from_memory):
            places[number], text = len(tree), engine.bytes_of(node.token).decode(errors="replace")
            tree.append(node._asdict() | {"parent": places[node.parent], "text": text})
    pieces = [{"text": piece.text, "drafter": piece.drafter} for piece in chunk.pieces]
    return {"seconds": seconds, "pieces": pieces, "tree": tree}
