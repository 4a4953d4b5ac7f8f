"""Random heads in each published format, and their arithmetic in plain torch."""

import json

import torch
from safetensors.torch import save_file
from torch.nn.functional import rms_norm, silu

from tests.tiny import VOCAB

H, DRAFT_IDS = 64, torch.arange(VOCAB)[torch.arange(VOCAB) % 8 != 3]
MEDUSA_FORMATS = ("original", "shared", "vllm")
EAGLE_FORMATS = ("original", "speculators")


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


def save_eagle(folder, format, target):
    """Return a function from a text and guesses after it to the logits of the next guess."""
    size, other = 32, format == "speculators"
    layer = {f"self_attn.{p}_proj": (4 * size if p == "q" else 2 * size, 2 * H) for p in "qkv"}
    layer |= {"self_attn.o_proj": (H, 4 * size), "mlp.down_proj": (H, 96)}
    layer |= {"mlp.gate_proj": (96, H), "mlp.up_proj": (96, H)}
    layer |= dict.fromkeys(("input_layernorm", "hidden_norm", "post_attention_layernorm"), (H,))
    shapes = {"fc": (H, 3 * H), "norm": (H,), "lm_head": (len(DRAFT_IDS), H)}
    w = _random(shapes | layer | ({"embed_tokens": (VOCAB, H)} if other else {}))
    prefix = "layers.0." if other else "midlayer."
    tensors = {f"{prefix * (name in layer)}{name}.weight": tensor for name, tensor in w.items()}
    tensors["d2t"] = DRAFT_IDS - torch.arange(len(DRAFT_IDS))
    config = {"vocab_size": VOCAB, "hidden_size": H, "intermediate_size": 96, "head_dim": size}
    config |= {"num_hidden_layers": 1, "num_attention_heads": 4, "num_key_value_heads": 2}
    count = target.config.num_hidden_layers
    layers, theta = ([0, 1, 3], 300.0) if other else ([2, count // 2, count - 3], 10_000.0)
    if other:
        config = {"transformer_layer_config": config | {"rope_theta": theta}}
        config |= {"speculators_model_type": "eagle3", "norm_before_residual": True}
        config |= {"eagle_aux_hidden_state_layer_ids": layers}
    config["draft_vocab_size"] = len(DRAFT_IDS)
    _save(folder, "model.safetensors" if other else "pytorch_model.bin", tensors, config)

    def norm(x, name):
        return rms_norm(x, (H,), w[name], 1e-6)

    def run(states, tokens):
        embedded = w.get("embed_tokens", target.model.embed_tokens.weight)[tokens]
        x = torch.cat([norm(embedded, "input_layernorm"), norm(states, "hidden_norm")], dim=1)
        q, k, v = (
            (x @ w[f"self_attn.{p}_proj"].T).view(len(x), -1, size).transpose(0, 1) for p in "qkv"
        )
        angles = torch.arange(len(x))[:, None] * theta ** -(torch.arange(0, size, 2) / size)
        turned = (torch.complex(*t.chunk(2, dim=-1)) * torch.exp(1j * angles) for t in (q, k))
        q, k = (torch.cat([t.real, t.imag], dim=-1) for t in turned)
        attended = torch.nn.functional.scaled_dot_product_attention(
            q, k, v, is_causal=True, enable_gqa=True
        )
        y = (x[-1, H:] if other else states[-1]) + w["self_attn.o_proj"] @ attended[:, -1].flatten()
        z = norm(y, "post_attention_layernorm")
        return y + w["mlp.down_proj"] @ (silu(w["mlp.gate_proj"] @ z) * (w["mlp.up_proj"] @ z))

    def logits(text, path):
        inputs = target(torch.tensor([text[:-1]]), output_hidden_states=True).hidden_states
        states = torch.cat([inputs[n][0] for n in layers], dim=1) @ w["fc"].T
        for depth in range(len(path) + 1):
            states = torch.cat([states, run(states, [*text[1:], *path[:depth]])[None]])
        return w["lm_head"] @ norm(states[-1], "norm")

    return logits
