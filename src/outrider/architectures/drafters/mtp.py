"""Qwen's layer for multi-token prediction: one more layer of the target's own architecture."""

from outrider import _core
from outrider.architectures.caches import Caches, KeyValues
from outrider.architectures.drafters.protocol import MadeFor, StepPorts
from outrider.architectures.gemma4 import Gemma4
from outrider.architectures.listing import Listing
from outrider.architectures.llama import Llama
from outrider.architectures.protocol import Architecture, Weights
from outrider.architectures.weight import Weight
from outrider.errors import OutriderError

PREFIX = "mtp."  # of its tensors in a checkpoint


class MtpLayer:
    def __init__(self, target: Architecture) -> None:
        # One layer must be able to stand alone, and Gemma 4's need further inputs.
        if not isinstance(target, Llama) or isinstance(target, Gemma4):
            raise OutriderError(f"{type(target).__name__} has no MTP layer of its own kind.")
        attending = {n: c for n, c in enumerate(target.caches.layers) if isinstance(c, KeyValues)}
        if not attending:
            raise OutriderError(f"{target.config.path} has no layer of attention, as MTP needs.")
        # It is built like the target's last layer of attention, if possible one with no window.
        self.number = max(attending, key=lambda n: (not attending[n].window, n))
        self.model, self.attention = target, target.attention
        self.caches = Caches([*[None] * self.number, attending[self.number]], target.context)
        self.made_for = MadeFor(target.hidden_size, target.vocab_size, target.attention.layers)

    @property
    def has_experts(self) -> bool:
        return any(name.startswith(f"{self.number}.0.") for name in self.weights())

    def weights(self) -> dict[str, Weight]:
        hidden = self.model.hidden_size
        around = {
            "input_norms": Weight({"pre_fc_norm_embedding": hidden, "pre_fc_norm_hidden": hidden}),
            "fc": Weight({"fc": hidden}, 2 * hidden, sensitive=True),
            "norm": Weight({"norm": hidden}),
        }
        layer = self.model.layer_weights_under(f"{PREFIX}layers.0.", self.number)
        return {name: weight.under(PREFIX) for name, weight in around.items()} | layer

    def list_operations(self, program: _core.Program, weights: Weights) -> StepPorts:
        model, hidden = self.model, self.model.hidden_size
        p = Listing(program, weights, hidden, model.biased(), model.rules, self.caches)
        joined = p.buffer("joined", 2 * hidden)
        program.rms_norm_heads(joined, hidden, model.gains(p, "input_norms"), model.epsilon)
        program.multiply(joined, weights.stack("fc"), p.residual)
        model.layer(p, self.number)
        model.norm(p, "norm", p.residual, p.normed)
        return StepPorts(joined, fed_back=p.normed, normed=p.normed)
