"""Draws one real step's tree, for the docs."""

import matplotlib
from matplotlib.figure import Figure

from benchmarks.setting import parser
from outrider import Engine, Sampling

QUESTION = (
    "Write a Python function that checks whether a number is prime, and explain how it works."
)


def main() -> None:
    args = parser(__doc__).parse_args()
    engine = Engine(args.model, draft_tokens=7, threads=args.threads)
    chunks = list(engine.stream([{"role": "user", "content": QUESTION}], Sampling(max_tokens=150)))

    def interest(number: int) -> tuple[bool, int]:
        tree, accepted = chunks[number].tree, len(chunks[number].tokens) - 1
        return accepted == 3, len(tree) - len({node.parent for node in tree})

    number = max(range(3, len(chunks)), key=interest)
    tree, before = chunks[number].tree, "".join(chunk.text for chunk in chunks[:number])
    matplotlib.rcParams.update({"text.parse_math": False, "svg.fonttype": "none"})
    axes = Figure(figsize=(8, 3), layout="constrained").subplots()

    def box(place, parent, text: str, note: str, colour: str) -> None:
        shown = text.replace(" ", "·").replace("\n", "↵")
        style = {"boxstyle": "round", "facecolor": colour, "edgecolor": "#555555"}
        axes.plot(*zip(parent, place, strict=True), color="#999999")
        axes.text(*place, f"{shown}\n{note}", ha="center", va="center", fontsize=9, bbox=style)

    places, last, lanes = {-1: (0, 0)}, -1, 0
    box((0, 0), (0, 0), engine.bytes_of(chunks[number - 1].tokens[-1]).decode(), "root", "white")
    for index, node in enumerate(tree):
        lanes += node.parent != index - 1
        places[index], last = (places[node.parent][0] + 1, -lanes), index if node.accepted else last
        note = f"{node.drafter.partition(':')[0]} {node.chance:.0%}"
        colour = "#bfe8c9" if node.accepted else "#e6e6e6"
        box(places[index], places[node.parent], engine.bytes_of(node.token).decode(), note, colour)
    own = (places[last][0] + 1, places[last][1] + 0.5 if last < len(tree) - 1 else places[last][1])
    box(own, places[last], chunks[number].pieces[-1].text, "the target's own", "#f9d3b0")
    axes.set_title(f"After {before[-48:]!r}. Green was accepted.", fontsize=10, pad=16)
    axes.margins(0.1, 0.15)
    axes.set_axis_off()
    axes.figure.savefig("docs/tree.svg")


if __name__ == "__main__":
    main()
