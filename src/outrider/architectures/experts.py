"""A mixture of experts, in place of a layer's feed-forward block."""

from dataclasses import dataclass

from outrider import _core
from outrider.architectures.listing import Listing
from outrider.architectures.protocol import Weight
from outrider.errors import NotNative

MOST_EXPERTS = 1024


@dataclass(frozen=True)
class Experts:
    block: str  # as the checkpoint names it
    projections: tuple[str, str, str]  # its names for gate, up and down
    count: int
    chosen: int
    inner: int
    normalise: bool

    def __post_init__(self) -> None:
        if self.inner % 8:
            raise NotNative(f"An expert's intermediate size is {self.inner}, no multiple of 8.")

    def replace(self, dense: dict[str, Weight], hidden: int) -> dict[str, Weight]:
        weights = {name: w for name, w in dense.items() if name not in ("gate_up", "down")}
        # A small error in the router would choose another expert.
        weights["router"] = Weight({f"{self.block}.gate": self.count}, hidden, exact=True)
        for n in range(self.count):
            gate, up, down = (f"{self.block}.experts.{n}.{name}" for name in self.projections)
            weights[f"{n}.gate_up"] = Weight({gate: self.inner, up: self.inner}, hidden)
            weights[f"{n}.down"] = Weight({down: hidden}, self.inner)
        return weights

    def feed_forward(self, p: Listing, layer: int) -> None:
        stems = (f"{layer}.{n}" for n in range(self.count))
        experts = [
            _core.Expert(p.weights.stack(f"{s}.gate_up"), p.weights.matrix(f"{s}.down"))
            for s in stems
        ]
        p.linear(p.normed, f"{layer}.router", routes := p.buffer("routes", self.count))
        mixture = _core.Mixture(experts, self.chosen, self.normalise)
        p.program.mix(p.normed, routes, mixture, p.residual)
