"""A `custom_generate` function for `transformers`."""

import weakref
from typing import Any

import torch
from torch import Tensor
from transformers.generation.utils import GenerateDecoderOnlyOutput

from outrider.engine.speculator import Speculator
from outrider.errors import OutriderError
from outrider.runners.host import Callbacks
from outrider.runners.transformers.chains import OwnCache
from outrider.runners.transformers.network import Network
from outrider.runners.transformers.probe import probe
from outrider.speculation.undo import Undo

_UNDO: weakref.WeakKeyDictionary[Any, Undo] = weakref.WeakKeyDictionary()  # probed once per model
_EXTRA_OUTPUTS = ("output_scores", "output_logits", "output_attentions", "output_hidden_states")


def speculate(
    model: Any,
    input_ids: Tensor,
    logits_processor: Any,
    stopping_criteria: Any,
    generation_config: Any,
    speculator: Speculator | None = None,
    **model_inputs: Any,
) -> Any:
    """Call as `model.generate(ids, custom_generate=speculate, speculator=Speculator(name))`.

    Processors, stopping criteria and torch's random numbers are used as in plain `generate`, once
    for each token that is kept. So a seed gives the same text.
    """
    _check(model, input_ids, generation_config, model_inputs)
    network, speculator = Network(model), speculator or Speculator()
    if model not in _UNDO:
        _UNDO[model] = probe(network, type(model).__name__, trees=False)[1].undo
    memory, ids, done = OwnCache(network), input_ids, False
    positions: list[int] = []

    def sample(guesses: list[int]) -> list[int]:
        nonlocal ids, done
        logits = memory.read(ids[0].tolist() + guesses, positions[0], len(guesses) + 1).logits
        positions.clear()
        tokens = []
        for row, guess in zip(logits, [*guesses, None], strict=True):
            scores = logits_processor(ids, row[None].to(ids.device))
            if generation_config.do_sample:
                token = torch.multinomial(scores.softmax(dim=-1), 1)
            else:
                token = scores.argmax(dim=-1, keepdim=True)
            ids = torch.cat([ids, token], dim=1)
            tokens.append(int(token))
            done = bool(stopping_criteria(ids, scores))
            if done or tokens[-1] != guess:
                break
        return tokens

    callbacks = Callbacks(
        undo=_UNDO[model],
        add=lambda token, position, logits: positions.append(position),
        sample=sample,
        remove=memory.remove,
        create_checkpoint=memory.create_checkpoint,
        restore_checkpoint=memory.restore_checkpoint,
        delete_checkpoint=memory.delete_checkpoint,
    )
    speculator.begin(input_ids[0].tolist(), callbacks)
    while not done:
        speculator.step(max(0, generation_config.max_length - ids.shape[1] - 1))
    if generation_config.return_dict_in_generate:
        return GenerateDecoderOnlyOutput(sequences=ids)  # type: ignore[arg-type]
    return ids


def _check(model: Any, input_ids: Tensor, config: Any, inputs: dict[str, Any]) -> None:
    mask = inputs.get("attention_mask")
    own = ("attention_mask", "position_ids", "cache_position")
    refused = {
        "an encoder-decoder model": model.config.is_encoder_decoder,
        "a batch or beams": input_ids.shape[0] != 1,
        "padding": mask is not None and not bool(mask.all()),
        **{name: getattr(config, name, False) for name in _EXTRA_OUTPUTS},
        **{name: torch.is_tensor(value) for name, value in inputs.items() if name not in own},
    }
    for what, given in refused.items():
        if given:
            raise OutriderError(f"speculate cannot serve {what}. Call generate without it.")
