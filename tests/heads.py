"""Random drafters of the kinds that `transformers` lacks, and their arithmetic in plain torch."""

import functools
import json
import re

import torch
from safetensors.torch import save_file
from torch.nn.functional import rms_norm, scaled_dot_product_attention, silu

from tests.tiny import VOCAB

H, DRAFT_IDS = 64, torch.arange(VOCAB)[torch.arange(VOCAB) % 8 != 3]
MEDUSA_FORMATS = ("original", "shared", "vllm")
_EAGLE_SETTINGS = {
    "original": {},
    "speculators": {"norm_before_residual": True},
    "specforge": {"eagle_config": {"eagle_aux_hidden_state_layer_ids": [0, 1, 3]}},
    "release 0.1": {
        "eagle_config": {"eagle_aux_hidden_state_layer_ids": [1, 2, 4]},
        "outrider": {"version": 1},
    },
    "speculators, Qwen 3": {"model_type": "qwen3"},
    "speculators, window": {"sliding_window": 9, "layer_types": ["sliding_attention"]},
    "speculators, norm_before_fc": {"norm_before_fc": True},
    "speculators, fc_norm": {"fc_norm": True},
    "speculators, norm_output": {"norm_output": True},
}
EAGLE_FORMATS = tuple(_EAGLE_SETTINGS)
_DFLASH_SETTINGS = {
    "dflash": {},
    "scaled": {
        "input_embedding_scale": 2.0,
        "output_multiplier": 0.5,
        "final_logit_softcapping": 2.0,
    },
    "window": {"sliding_window": 12, "layer_types": ["sliding_attention", "full_attention"]},
    "speculators": {},
    "dflash 2": {
        "conv_kernel_size": 2,
        "conv_group_size": 16,
        "selector_rank": 32,
        "selector_top_k": 16,
    },
    "dspark": {"markov_rank": 32},
    "dspark, Liquid": {"markov_rank": 32, "rope_is_neox_style": False},
}
DFLASH_FORMATS = tuple(_DFLASH_SETTINGS)
_HEAD_SIZE = 32
_LAYER_CONFIG = {"vocab_size": VOCAB, "hidden_size": H, "intermediate_size": 96}
_LAYER_CONFIG |= {"head_dim": _HEAD_SIZE, "num_attention_heads": 4, "num_key_value_heads": 2}
_HEAD_NORMS = {"self_attn.q_norm": (_HEAD_SIZE,), "self_attn.k_norm": (_HEAD_SIZE,)}


def _random(shapes):
    values = torch.Generator().manual_seed(2)
    return {
        name: torch.randn(shape, generator=values) * 0.1 + ("norm" in name)
        for name, shape in shapes.items()
    }


def _save(folder, file, tensors, config):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    (save_file if file.endswith("safetensors") else torch.save)(tensors, folder / file)


def save_medusa(folder, format, target):
    """Return a function from the final state and a head's number to its logits."""
    shapes = {f"{i}.{j}.linear.weight": (H, H) for i in range(3) for j in range(2)}
    shapes |= {name.replace("weight", "bias"): (H,) for name in shapes}
    w = _random(shapes | {f"{i}.2.weight": (VOCAB, H) for i in range(3)})
    config = {"medusa_num_heads": 2, "medusa_num_layers": 2}  # as wrong as a published one
    if format == "original":
        _save(folder, "medusa_lm_head.pt", w, config)
    elif format == "shared":
        blocks = {f"medusa_head.{name}": t for name, t in w.items() if "linear" in name}
        _save(folder, "medusa_lm_head.safetensors", blocks, config | {"version": "2"})
        w |= {f"{i}.2.weight": target.lm_head.weight for i in range(3)}
    else:
        w |= {f"{i}.2.weight": w[f"{i}.2.weight"][DRAFT_IDS] for i in range(3)}
        renamed = {"token_map": DRAFT_IDS}
        for name, tensor in w.items():
            i, j, *_, kind = name.split(".")
            renamed[f"lm_heads.{i}.weight" if j == "2" else f"blocks.{i}.layers.{j}.{kind}"] = (
                tensor
            )
        _save(folder, "model.safetensors", renamed, {"vocab_size": VOCAB, "medusa_fc_bias": True})

    def logits(x, i):
        for j in range(2):
            x = x + silu(w[f"{i}.{j}.linear.weight"] @ x + w[f"{i}.{j}.linear.bias"])
        return w[f"{i}.2.weight"] @ x

    return logits


def _layer_shapes(inputs):
    heads = {"q": 4, "k": 2, "v": 2}
    shapes = {f"self_attn.{p}_proj": (n * _HEAD_SIZE, inputs) for p, n in heads.items()}
    shapes |= {"self_attn.o_proj": (H, 4 * _HEAD_SIZE), "mlp.down_proj": (H, 96)}
    shapes |= {"mlp.gate_proj": (96, H), "mlp.up_proj": (96, H)}
    return shapes | {"input_layernorm": (H,), "post_attention_layernorm": (H,)}


def _norm(x, gains):
    return rms_norm(x, gains.shape, gains, 1e-6)


def _attention(w, x, theta, window=None, causal=True, neox=True):
    q, k, v = (
        (x @ w[f"self_attn.{p}_proj"].T).view(len(x), -1, _HEAD_SIZE).transpose(0, 1) for p in "qkv"
    )
    if "self_attn.q_norm" in w:
        q, k = _norm(q, w["self_attn.q_norm"]), _norm(k, w["self_attn.k_norm"])
    positions = torch.arange(len(x))
    angles = positions[:, None] * theta ** -(torch.arange(0, _HEAD_SIZE, 2) / _HEAD_SIZE)
    pairs = (t.chunk(2, dim=-1) if neox else (t[..., ::2], t[..., 1::2]) for t in (q, k))
    turned = (torch.complex(*pair) * torch.exp(1j * angles) for pair in pairs)
    q, k = (torch.cat([t.real, t.imag], dim=-1) for t in turned)
    back = positions[:, None] - positions
    seen = (back < (window or len(x))) & ((back >= 0) | (not causal))
    attended = scaled_dot_product_attention(q, k, v, seen, enable_gqa=True)
    return attended.transpose(0, 1).flatten(1) @ w["self_attn.o_proj"].T


def _mlp(w, x):
    return (silu(x @ w["mlp.gate_proj"].T) * (x @ w["mlp.up_proj"].T)) @ w["mlp.down_proj"].T


@functools.cache
def hidden_states(target, tokens):
    """Many drafters are asked at the same few texts."""
    return target(torch.tensor([tokens]), output_hidden_states=True).hidden_states


def _layer_inputs(target, text, layers):
    inputs = hidden_states(target, tuple(text[:-1]))
    return [inputs[n][0] for n in layers]


def save_eagle(folder, format, target):
    """Return a function from a text and guesses after it to the logits of the next guess.

    With `wrong`, that function reads the layers before the right ones.
    """
    settings, is_nested = _EAGLE_SETTINGS[format], format.startswith("speculators")
    layer = _layer_shapes(2 * H) | {"hidden_norm": (H,)}
    layer |= _HEAD_NORMS if settings.get("model_type") == "qwen3" else {}
    shapes = {"fc": (H, 3 * H), "norm": (H,), "lm_head": (len(DRAFT_IDS), H)}
    shapes |= {"embed_tokens": (VOCAB, H)} if is_nested else {}
    shapes |= {"input_norm": (3 * H,)} if "norm_before_fc" in settings else {}
    shapes |= {f"fc_norm.{n}": (H,) for n in range(3) if "fc_norm" in settings}
    w = _random(shapes | layer)
    prefix = "layers.0." if is_nested else "midlayer."
    tensors = {f"{prefix * (name in layer)}{name}.weight": tensor for name, tensor in w.items()}
    tensors["d2t"] = DRAFT_IDS - torch.arange(len(DRAFT_IDS))
    count = target.config.num_hidden_layers
    layers = [2, count // 2, count - 3] if format == "original" else [1, 2, 4]
    config, theta = _LAYER_CONFIG | {"num_hidden_layers": 1}, 300.0 if is_nested else 10_000.0
    if is_nested:
        switches = {name: value for name, value in settings.items() if value is True}
        own = {name: value for name, value in settings.items() if name not in switches}
        config = {"transformer_layer_config": config | own | {"rope_theta": theta}} | switches
        config |= {"speculators_model_type": "eagle3", "eagle_aux_hidden_state_layer_ids": layers}
    else:
        config |= settings
    config["draft_vocab_size"] = len(DRAFT_IDS)
    _save(
        folder,
        "pytorch_model.bin" if format == "original" else "model.safetensors",
        tensors,
        config,
    )

    def run(states, tokens):
        embedded = w.get("embed_tokens", target.model.embed_tokens.weight)[tokens]
        normed = _norm(states, w["hidden_norm"])
        x = torch.cat([_norm(embedded, w["input_layernorm"]), normed], dim=1)
        y = normed if "norm_before_residual" in settings else states
        y = (y + _attention(w, x, theta, settings.get("sliding_window")))[-1]
        return y + _mlp(w, _norm(y, w["post_attention_layernorm"]))

    def logits(text, path, wrong=False):
        inputs = _layer_inputs(target, text, [layer - wrong for layer in layers])
        if "fc_norm" in settings:
            inputs = [_norm(x, w[f"fc_norm.{n}"]) for n, x in enumerate(inputs)]
        states = torch.cat(inputs, dim=1)
        states = (_norm(states, w["input_norm"]) if "input_norm" in w else states) @ w["fc"].T
        for depth in range(len(path) + 1):
            output = run(states, [*text[1:], *path[:depth]])
            normed = _norm(output, w["norm"])
            states = torch.cat([states, (normed if "norm_output" in settings else output)[None]])
        return w["lm_head"] @ normed

    return logits


def save_dflash(folder, format, target):
    """As `save_eagle`. Tokens that the drafter does not score get -inf."""
    settings, layers, mask, size = _DFLASH_SETTINGS[format], [2, 4], 7, 6
    layer = _layer_shapes(H) | _HEAD_NORMS
    shapes = {"fc": (H, 2 * H), "hidden_norm": (H,), "norm": (H,)}
    if "selector_rank" in settings:
        for conv in ("attention_conv", "mlp_conv"):
            layer |= {f"{conv}.base_kernel": (2, 2, H), f"{conv}.kernel_projection": (H // 4, H)}
        shapes |= {f"candidate_selector.{s}cessor_codebook": (VOCAB, 32) for s in ("prede", "suc")}
        shapes["candidate_selector.hidden_projection"] = (32, H)
    if "markov_rank" in settings:
        shapes |= {f"markov_head.markov_w{n}": (VOCAB, 32) for n in (1, 2)}
    if format == "speculators":
        shapes |= {"embed_tokens": (VOCAB, H), "lm_head": (len(DRAFT_IDS), H)}
    w = _random(shapes | {f"layers.{n}.{name}": s for n in range(2) for name, s in layer.items()})
    w = {n: t * 6 if re.search("codebook|markov|base_kernel", n) else t for n, t in w.items()}
    w = {n: t / 3 if "kernel_projection" in n else t for n, t in w.items()}
    tensors = {n + ".weight" * (not n.endswith(("_kernel", "codebook"))): t for n, t in w.items()}
    config = _LAYER_CONFIG | {"model_type": "qwen3", "num_hidden_layers": 2, "rope_theta": 300.0}
    if format == "speculators":
        tensors["d2t"] = DRAFT_IDS - torch.arange(len(DRAFT_IDS))
        config = {"transformer_layer_config": config, "speculators_model_type": "dflash"}
        config |= {"aux_hidden_state_layer_ids": layers, "draft_vocab_size": len(DRAFT_IDS)}
        config |= {"mask_token_id": mask}
    else:
        own = {"target_layer_ids": [layer - 1 for layer in layers], "mask_token_id": mask}
        config |= {"dflash_config": own | settings, "architectures": ["DFlashDraftModel"]}
        config["num_target_layers"] = target.config.num_hidden_layers
    _save(folder, "model.safetensors", tensors, config | {"block_size": size})

    def convolved(own, conv, x, half):
        if f"{conv}.base_kernel" not in own:
            return half(x)
        deltas = (x @ own[f"{conv}.kernel_projection"].T).view(size, 2, 2, -1)
        kernels = own[f"{conv}.base_kernel"] + deltas.repeat_interleave(16, dim=-1)

        def convolve(side, rows):
            before = torch.cat([torch.zeros(1, H), rows[:-1]])
            return kernels[:, side, 0] * rows + kernels[:, side, 1] * before

        return convolve(1, half(convolve(0, x)))

    def run_layer(n, x, context):
        own = {name: w[f"layers.{n}.{name}"] for name in layer}
        window = settings.get("sliding_window") if n == 0 else None
        rules = 300.0, window, bool(window), settings.get("rope_is_neox_style", True)

        def attend(rows):
            return _attention(own, torch.cat([context, rows]), *rules)[-size:]

        x = x + convolved(own, "attention_conv", _norm(x, own["input_layernorm"]), attend)
        normed = _norm(x, own["post_attention_layernorm"])
        return x + convolved(own, "mlp_conv", normed, lambda rows: _mlp(own, rows))

    def logits(text, path, wrong=False):
        inputs = _layer_inputs(target, text, [layer - wrong for layer in layers])
        context = _norm(torch.cat(inputs, dim=1) @ w["fc"].T, w["hidden_norm"])
        x = w.get("embed_tokens", target.model.embed_tokens.weight)[
            [text[-1], *[mask] * (size - 1)]
        ]
        x = run_layer(
            1, run_layer(0, x * settings.get("input_embedding_scale", 1), context), context
        )
        final = _norm(x, w["norm"])[len(path) + ("markov_rank" not in settings)]
        row = w.get("lm_head", target.lm_head.weight) @ final * settings.get("output_multiplier", 1)
        before = [*text, *path][-1]
        if cap := settings.get("final_logit_softcapping"):
            row = cap * (row / cap).tanh()
        if "markov_rank" in settings:
            row = row + w["markov_head.markov_w2"] @ w["markov_head.markov_w1"][before]
        if "selector_rank" in settings:
            own = {name.removeprefix("candidate_selector."): t for name, t in w.items()}
            code = own["predecessor_codebook"][before] * (own["hidden_projection"] @ final)
            is_candidate = row >= row.topk(16).values[-1]
            row = (row + own["successor_codebook"] @ code).where(is_candidate, -torch.inf)
        return (
            torch.full([VOCAB], -torch.inf).index_put([DRAFT_IDS], row) if "lm_head" in w else row
        )

    return logits
