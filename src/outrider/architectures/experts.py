"""A mixture of experts, in place of a layer's feed-forward block or beside it."""

from collections.abc import Sequence
from dataclasses import dataclass

from outrider import _core
from outrider.architectures.listing import Listing
from outrider.architectures.weight import Slice, Weight
from outrider.errors import Unsupported

MOST_EXPERTS = 1024


@dataclass(frozen=True)
class Experts:
    block: str  # the checkpoint's name for the module that holds the experts
    router: str  # and for the router
    projections: tuple[str, str, str]  # and for an expert's gate, up and down
    count: int
    chosen: int
    inner: int
    normalise: bool = True
    sigmoid: bool = False  # see Routing and Activation in csrc/ops/experts.h
    gelu: bool = False
    clamp: tuple[float, float] = (0, 0)
    biased: bool = False
    scale: float = 1  # of each expert's result, unless `mixture` is given one for each

    def __post_init__(self) -> None:
        if self.inner % 8:
            raise Unsupported(f"An expert's intermediate size is {self.inner}, no multiple of 8.")

    def replace(self, dense: dict[str, Weight], hidden: int) -> dict[str, Weight]:
        others = {name: w for name, w in dense.items() if name not in ("gate_up", "down")}
        return others | self.weights(hidden)

    def weights(self, hidden: int) -> dict[str, Weight]:
        # A small error in the router would choose another expert.
        weights = {"router": Weight({self.router: self.count}, hidden, exact=True)}
        for n in range(self.count):
            weights |= {f"{n}.{name}": w for name, w in self.expert_weights(n, hidden).items()}
        return weights

    def expert_weights(self, n: int, hidden: int) -> dict[str, Weight]:
        """A checkpoint has a tensor for each expert, or two that hold them all."""
        gate, up, down = (f"{self.block}.{n}.{name}" for name in self.projections)
        inner = self.inner
        first = Slice(
            f"{self.block}.gate_up_proj", (self.count, 2 * inner, hidden), range(inner), n
        )
        second = Slice(f"{self.block}.down_proj", (self.count, hidden, inner), range(hidden), n)
        slices = {gate: first, up: first._replace(rows=range(inner, 2 * inner))}
        return {
            "gate_up": Weight({gate: inner, up: inner}, hidden, slices=slices),
            "down": Weight({down: hidden}, inner, slices={down: second}),
        }

    def mixture(
        self,
        p: Listing,
        layer: int,
        scales: Sequence[float] = (),
        preferences: Sequence[float] = (),
    ) -> _core.Mixture:
        def expert(n: int) -> _core.Expert:
            names = f"{layer}.{n}.gate_up", f"{layer}.{n}.down"
            gate_up, down = map(p.weights.stack, names)
            biases = [p.weights.vector(f"{name}.bias") if self.biased else [] for name in names]
            scale = scales[n] if scales else self.scale
            return _core.Expert(gate_up, down, biases[0], biases[1], scale)

        routing = _core.Routing(self.chosen, self.normalise, self.sigmoid, preferences)
        activation = _core.Activation(self.gelu, *self.clamp)
        return _core.Mixture([expert(n) for n in range(self.count)], routing, activation)

    def feed_forward(self, p: Listing, layer: int, preferences: Sequence[float] = ()) -> None:
        mixture = self.mixture(p, layer, preferences=preferences)
        p.program.mix(p.normed, p.linear(p.normed, f"{layer}.router"), mixture, p.residual, True)
