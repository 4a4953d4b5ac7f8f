"""Random drafters of the kinds that `transformers` has, with its modules as their references.

Each `save_` returns a function from a text and guesses after it to the logits of the next guess.
With `wrong`, that function makes the likeliest mistake in reading the target's states.
"""

import copy
import functools
import json

import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.modeling_layers import MtpLayer

from tests import heads, tiny

_MTP_NAMES = {
    "enorm": "pre_fc_norm_embedding",
    "hnorm": "pre_fc_norm_hidden",
    "eh_proj": "fc",
    "mtp_block": "layers.0",
    "post_norm": "norm",
}


def _random(module):
    return tiny.rounded(tiny.randomised(module)).requires_grad_(False)


@functools.cache
def _read(target, tokens, before_norm, **options):
    """Return the target's output for these tokens, and its final states."""
    unnormed = []
    with target.model.norm.register_forward_pre_hook(lambda _, args: unnormed.extend(args)):
        output = target.model(torch.tensor([tokens]), **options)
    return output, unnormed[0] if before_norm else output.last_hidden_state


def save_mtp(folder, target):
    """Add the layer to the checkpoint in `folder`, or else save it there alone."""
    config = copy.deepcopy(target.config)
    config.layer_types = ["full_attention"] * config.num_hidden_layers
    layer = _random(MtpLayer(config, type(target.model.layers[0]), type(target.model.norm), 0))
    tensors = {}
    for name, tensor in layer.state_dict().items():
        module, _, rest = name.partition(".")
        tensors[f"mtp.{_MTP_NAMES[module]}.{rest}"] = tensor
    if (file := folder / "model.safetensors").exists():
        tensors |= load_file(file)
    else:
        target.config.save_pretrained(folder)
    save_file(tensors, file, {"format": "pt"})
    tiny.edit_json(folder / "config.json", mtp_num_hidden_layers=1)

    def logits(text, path, wrong=False):
        _, states = _read(target, tuple(text[:-1]), before_norm=wrong)
        for depth in range(len(path) + 1):
            embedded = target.model.embed_tokens(torch.tensor([[*text[1:], *path[:depth]]]))
            count = embedded.shape[1]
            positions = torch.arange(1, count + 1)[None]
            is_multimodal = config.model_type.startswith("qwen3_5")
            angles = target.model.rotary_emb(
                embedded, positions.expand(3, 1, -1) if is_multimodal else positions
            )
            mask = torch.full((1, 1, count, count), -torch.inf).triu(1)
            own = layer(embedded, states, angles, mask, positions, None)
            states = torch.cat([states, own[:, -1:]], dim=1)
        return target.lm_head(states[0, -1])

    return logits


def save_assistant(folder, target, clustered=False):
    own = json.loads(json.dumps(tiny.QUIRKS[target.config.model_type])) | {
        "vocab_size": tiny.VOCAB,
        "hidden_size": 32,
        "intermediate_size": 64,
        "num_hidden_layers": 2,
        "layer_types": ["sliding_attention", "full_attention"],
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "num_kv_shared_layers": 2,
        "rope_parameters": copy.deepcopy(target.config.rope_parameters),
        "hidden_size_per_layer_input": 0,
        "vocab_size_per_layer_input": 0,
        "enable_moe_block": False,
        "use_double_wide_mlp": False,
    }
    config = transformers.AutoConfig.for_model(
        target.config.model_type.replace("text", "assistant"),
        text_config=own | {"model_type": target.config.model_type},
        backbone_hidden_size=target.config.hidden_size,
        use_ordered_embeddings=clustered,
        num_centroids=10,
        centroid_intermediate_top_k=6,
    )
    model = _random(
        transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    )
    if clustered:
        order = torch.randperm(tiny.VOCAB, generator=torch.Generator().manual_seed(0))
        model.masked_embedding.token_ordering.copy_(order)
    model.save_pretrained(folder)

    def logits(text, path, wrong=False):
        read, states = _read(
            target, tuple(text[:-1]), before_norm=wrong, return_shared_kv_states=True
        )
        state = states[:, -1:]
        for token in [text[-1], *path]:
            output = model(
                inputs_embeds=torch.cat(
                    [target.model.embed_tokens(torch.tensor([[token]])), state], dim=-1
                ),
                position_ids=torch.tensor([[len(text) - 1]]),
                shared_kv_states=read.shared_kv_states,
            )
            state = output.last_hidden_state
        row = output.logits[0, 0]
        return row.masked_fill(row == row.min(), -torch.inf) if clustered else row

    return logits


def save_muse_glimmer(folder, target):
    """Muse Glimmer's assistant is a DFlash."""
    layers, mask, size = [1, 3], 7, 6
    config = transformers.MuseGlimmerAssistantConfig(
        hidden_size=64,
        intermediate_size=96,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=32,
        sliding_window=12,
        layer_types=["sliding_attention", "full_attention"],
        block_size=size,
        mask_token_id=mask,
        target_layer_ids=layers,
        attn_implementation="eager",
    )
    model = _random(transformers.MuseGlimmerAssistantModel(config))
    model.save_pretrained(folder)

    def logits(text, path, wrong=False):
        states = heads.hidden_states(target, tuple(text[:-1]))
        context = torch.cat([states[layer + (not wrong)] for layer in layers], dim=-1)
        block = target.model.embed_tokens(torch.tensor([[text[-1], *[mask] * (size - 1)]]))
        positions = torch.arange(len(text) - 1 + size)
        far = (positions[-size:, None] - positions).abs() > config.sliding_window
        sliding = torch.zeros(far.shape).masked_fill(far, -torch.inf)[None, None]
        masks = {"sliding_attention": sliding, "full_attention": None}
        output = model(block, context, attention_mask=masks)
        return target.lm_head(output.last_hidden_state[0, 1 + len(path)])

    return logits
