"""`mtp`: a layer for multi-token prediction, as Qwen3.5 and later carry in their checkpoints.

It reads the target's final state, and borrows the target's embedding and output head.
"""

import dataclasses
from pathlib import Path
from typing import Self

from outrider.architectures import architecture_of
from outrider.architectures.drafters.mtp import MtpLayer
from outrider.architectures.drafters.protocol import DraftPorts
from outrider.drafters.forms import Form, parameters_of, typed
from outrider.drafters.learned.autoregressive import Autoregressive
from outrider.drafters.learned.draft_cache import DraftCache, states_of
from outrider.drafters.learned.on_device import OnDevice
from outrider.drafters.learned.subset import SubsetHead
from outrider.drafters.learned.trained import find_heads, trained_heads
from outrider.drafters.protocol import Target
from outrider.errors import OutriderError
from outrider.models.checkpoint import Checkpoint
from outrider.models.model import Model, PathName
from outrider.models.weights import mtp_files
from outrider.runners.abilities import DraftNetwork, RunsOwnMtp
from outrider.runners.cpu.weight_cache import cached_weights


class Mtp(Autoregressive):
    """Args:
    source: A hub name, a folder or a GGUF file. By default, the target's own layer.
    weights: "q8" or "q4". By default, as the target's are, or as a GGUF file has them.
    revision: A branch, tag or commit on the hub.
    """

    name = "mtp"

    def __init__(
        self,
        source: PathName | None = None,
        *,
        weights: str | None = None,
        revision: str | None = None,
    ) -> None:
        if source is None and revision is not None:
            raise OutriderError(
                "mtp's revision is that of a hub name. Write mtp:NAME(revision=...)."
            )
        self._is_named, self._format = source is not None, weights
        super().__init__(
            "The MTP layer" if source is None else source,
            weights=weights or "q8",
            revision=revision,
        )

    @classmethod
    def from_form(cls, form: Form) -> Self:
        options = parameters_of(cls)[1]
        del options["source"]
        if form.argument == "":
            raise OutriderError(f"mtp: needs a name after its colon. Write {cls.usage()}.")
        return cls(form.argument, **typed(form, options))

    @classmethod
    def usage(cls) -> str:
        return "mtp[:PATH](weights=,revision=)"

    def __str__(self) -> str:
        options = {"weights": self._format, "revision": self.revision}
        given = {name: value for name, value in options.items() if value}
        return str(Form(type(self).name, self.source if self._is_named else None, given))

    def is_published_with(self, target: Checkpoint, cache: Path) -> bool:
        return not self._is_named and mtp_files.comes_with_mtp(target, cache)

    def prefetch_weights(self, target: Target) -> None:
        host = target.host_for(self)
        if not isinstance(host.runner, RunsOwnMtp) or self._loaded:
            return super().prefetch_weights(target)
        self._host = host
        self._files = self._checkpoint() if self._is_named else self._targets_own()
        self._files.shards()

    def load(self, target: Target) -> None:
        host = target.host_for(self)
        if not isinstance(host.runner, RunsOwnMtp):
            return super().load(target)
        self.prefetch_weights(target)
        layer = host.runner.mtp_layer(None if self._files is host.checkpoint else self._files)
        self._stand_in = OnDevice(self.name, host, layer, None)
        self._loaded = True

    def _fetch(self) -> None:
        host, runner = self._host, self._runner
        files = self._checkpoint() if self._is_named else self._targets_own()
        self._layer = MtpLayer(architecture_of(files, runner.max_context))
        self._check_fits(self._layer.made_for)
        if not mtp_files.has_mtp(files):
            raise OutriderError(f"{self.source} has no MTP layer: it lacks the tensors mtp.*.")
        format = self._format or ("q4" if runner.format == "q4" else None)
        files = dataclasses.replace(files, prefix=mtp_files.PREFIX)
        self._weights = cached_weights(
            files, self._layer.weights(), format, host.cache, host.runtime
        )

    def _targets_own(self) -> Checkpoint:
        target, cache = self._host.checkpoint, self._host.cache
        if published := mtp_files.own_mtp(target, cache):
            return published
        if isinstance(self._host.runner, RunsOwnMtp):
            raise OutriderError(f"{target.short_name} has no MTP layer that llama.cpp can run.")
        if trained := trained_heads(cache, target, ["mtp"]):
            return find_heads(Model(trained[1]), offline=True)
        if mtp_files.is_published_with_mtp(target):
            raise OutriderError(mtp_files.how_to_get_mtp(target))
        raise OutriderError(
            f"{target.short_name} has no MTP layer. Make one with `outrider train mtp`."
        )

    def _build(self) -> None:
        host, runner, layer = self._host, self._runner, self._layer
        runner.keep_states([runner.layers])
        network = DraftNetwork(
            layer.model,
            [layer.number],
            [runner.layers],
            layer.weights(),
            self._weights,
            lambda program, weights: DraftPorts(layer.list_operations(program, weights)),
        )
        if not layer.has_experts and self._moves_to_device(network):  # only our core has experts
            return
        self._embedding = runner.embedding
        self._head = SubsetHead([runner.output_head()], None, runner.vocab_size, host.runtime)
        self._cache = DraftCache(host, self._layer.caches, states_of([runner.layers]), shift=1)
        self._program = self._cache.program(self._layer.attention.heads)
        self._ports = self._layer.list_operations(self._program, self._weights)
