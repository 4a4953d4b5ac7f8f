"""Where Ollama's GGUF files differ from llama.cpp's.

Ollama has a converter of its own. It spells some keys and tensors otherwise, and leaves out or
misstates some facts that its engine has built in. `DIFFERENCES` lists these, and `translated`
gives the header that llama.cpp would have written. No key says who wrote a file, so each entry
acts only on what the file shows.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from outrider.files.config import Config
from outrider.models.gguf.header import Stored

MetadataAndTensors = tuple[Config, Mapping[str, Stored]]

_ARCHITECTURE, _TEMPLATE = "general.architecture", "tokenizer.chat_template"
_TOKENIZER = "tokenizer.ggml."
_GEMMA3_TEMPLATE = (  # a system message opens the user's next turn
    "{{ bos_token }}{% set held = namespace(text='') %}{% for message in messages %}"
    "{% if message.role == 'system' %}{% set held.text = held.text + message.content + '\\n\\n' %}"
    "{% else %}<start_of_turn>{{ 'model' if message.role == 'assistant' else 'user' }}\n"
    "{{ held.text + message.content | trim }}<end_of_turn>\n{% set held.text = '' %}{% endif %}"
    "{% endfor %}{% if add_generation_prompt %}<start_of_turn>model\n{% endif %}"
)


@dataclass
class Contents:
    """A file's header, while it is translated."""

    path: Path
    metadata: dict[str, Any]  # all but the architecture's own keys
    own: dict[str, Any]  # those, without the architecture's name in front
    tensors: dict[str, Stored]
    config: dict[str, Any] = field(default_factory=dict)  # what llama.cpp has no key for

    def count(self, key: str, default: int | None = None) -> int:
        return Config(self.path, self.own).count(key, default)

    def tokenizer(self, key: str) -> Any:
        return self.metadata.get(_TOKENIZER + key)

    def pieces(self) -> list[Any]:
        return pieces if isinstance(pieces := self.tokenizer("tokens"), list) else []

    def has_ollamas_bpe(self) -> bool:
        """Recognise a BPE tokenizer that Ollama wrote: it has scores, which BPE never uses."""
        has_keys = self.tokenizer("pre") is not None and self.tokenizer("scores") is not None
        return has_keys and self.tokenizer("model") == "gpt2"

    def first(self, role: str) -> Stored | None:
        """Return the tensor that has this role in some layer."""
        return next((t for name, t in self.tensors.items() if name.endswith(f".{role}")), None)


@dataclass(frozen=True)
class Differences:
    architecture: str | None = None  # llama.cpp's name for it
    pre_tokenizer: str | None = None  # what `default` stands for
    keys: Mapping[str, str] = field(default_factory=dict)  # Ollama's, and llama.cpp's
    config: Mapping[str, str] = field(default_factory=dict)  # Ollama's, and config.json's
    ignored: Sequence[str] = ()  # keys that change nothing for text
    tensors: Mapping[str, str] = field(default_factory=dict)  # the starts of names, within a layer
    corrections: Sequence[Callable[[Contents], None]] = ()


def _llama_pre_tokenizer(file: Contents) -> None:
    """Ollama writes `default` for any pattern that it does not know, and for GPT-2's."""
    if file.tokenizer("model") != "gpt2" or file.tokenizer("pre") not in (None, "", "default"):
        return
    if "<|start_header_id|>" in file.pieces() and "<|eot_id|>" in file.pieces():
        file.metadata[f"{_TOKENIZER}pre"] = "llama-bpe"
    elif file.has_ollamas_bpe():
        joins_digits = any(re.fullmatch("\u0120?[0-9]{2,}", str(each)) for each in file.pieces())
        file.metadata[f"{_TOKENIZER}pre"] = "gpt-2" if joins_digits else "smollm"


def _whole_heads_turn(file: Contents) -> None:
    """Ollama takes RoPE's width from the hidden size, even where heads have a size of their own."""
    if size := file.own.pop("attention.head_dim", None):
        file.own["rope.dimension_count"] = size
        for key in ("attention.key_length", "attention.value_length"):
            file.own.setdefault(key, size)


def _mixtral_projections(file: Contents) -> None:
    """Ollama gives each of `up` and `down` the other's name, which their shapes give away."""
    up = file.first("ffn_up_exps.weight")
    if up and up.shape[-1] != file.count("embedding_length"):
        _rename_tensors(file, {"ffn_up_exps": "ffn_down_exps", "ffn_down_exps": "ffn_up_exps"})


def _no_space_prefix(file: Contents) -> None:
    file.metadata.setdefault(f"{_TOKENIZER}add_space_prefix", False)


def _gemma3_omissions(file: Contents) -> None:
    is_ollamas = (
        file.own.keys() & {"mm.tokens_per_image", "rope.global.freq_base", "rope.local.freq_base"}
        or "attention.layer_norm_rms_epsilon" not in file.own
        or any(file.tokenizer(f"add_{role}_token") is not None for role in ("padding", "unknown"))
        or any(name.startswith(("v.", "mm.")) for name in file.tensors)
    )
    if not is_ollamas:
        return
    layers, context = file.count("block_count"), file.count("context_length", 131_072)
    if "rope.scaling.type" not in file.own and (context >= 131_072 or layers in (34, 48, 62)):
        file.own["rope.scaling.type"] = "linear"  # the 4B, the 12B and the 27B
        file.own.setdefault("rope.scaling.factor", 8.0)
    if layers == 26:  # the 1B is given Gemma 2's cap
        file.own.pop("final_logit_softcapping", None)
    if "<start_of_turn>" in file.pieces():  # Ollama keeps its own template in another file
        file.metadata.setdefault(_TEMPLATE, _GEMMA3_TEMPLATE)
    if embedding := file.tensors.get("token_embd.weight"):  # the token for images may have no row
        file.own["vocab_size"] = embedding.shape[0]
        for key in ("tokens", "scores", "token_type"):
            if isinstance(items := file.tokenizer(key), list):
                file.metadata[_TOKENIZER + key] = items[: embedding.shape[0]]


def _gemma4_tokenizer(file: Contents) -> None:
    """Its BPE is labelled as SentencePiece, which has no merges."""
    has_merges = file.tokenizer("merges") or file.tokenizer("pre") == "gemma4"
    if has_merges and file.tokenizer("model") == "llama":
        file.metadata[f"{_TOKENIZER}model"] = "gemma4"


def _gpt_oss_omissions(file: Contents) -> None:
    file.own.setdefault("rope.scaling.type", "yarn")
    if gate := file.first("ffn_gate_exps.weight"):
        file.own.setdefault("feed_forward_length", _outputs(gate))


def _lfm_width(file: Contents) -> None:
    """The key may hold config.json's number, which LFM2 shrinks by a third."""
    if gate := file.first("ffn_gate.weight"):
        file.own["feed_forward_length"] = _outputs(gate)


def _mistral_mscale(file: Contents) -> None:
    if file.own.get("rope.scaling.mscale") == 1:  # llama.cpp assumes it; any other is refused
        del file.own["rope.scaling.mscale"]


def _phi_rope_width(file: Contents) -> None:
    """Ollama says that the whole head turns, but Phi-4-mini has factors for only a part."""
    if factors := file.tensors.get("rope_factors_long.weight"):
        file.own["rope.dimension_count"] = 2 * factors.shape[-1]


def _qwen_hybrid(file: Contents) -> None:
    if isinstance(file.own.get("attention.head_count_kv"), list):  # with 0 for a recurrent layer
        stated = Config(file.path, file.own)
        heads = stated.per_layer("attention.head_count_kv", stated.count("block_count", most=1024))
        file.own["attention.head_count_kv"] = max(heads)
        if not all(heads):
            file.own.setdefault("attention.recurrent_layers", [not count for count in heads])
    if file.own.get("feed_forward_length") == 0:  # all layers have experts
        del file.own["feed_forward_length"]
    if file.first("ssm_ba.weight") and file.metadata[_ARCHITECTURE] == "qwen35moe":
        file.metadata[_ARCHITECTURE] = "qwen3next"  # which Ollama writes as Qwen3.5
        if file.tokenizer("pre") == "qwen35":
            file.metadata[f"{_TOKENIZER}pre"] = "qwen2"


def _qwen_mtp_layer(file: Contents) -> None:
    """Ollama leaves it under mtp.*, and renames only the tensors that other layers have too."""
    if "mtp.fc.weight" not in file.tensors or file.own.get("nextn_predict_layers"):
        return
    layers = file.count("block_count")
    file.own |= {"block_count": layers + 1, "nextn_predict_layers": 1}
    renamed = re.compile(r"^mtp\.layers\.0\.(?!mlp\.)")
    file.tensors = {renamed.sub(f"blk.{layers}.", name): t for name, t in file.tensors.items()}


_LFM = Differences(
    pre_tokenizer="lfm2",
    config={"norm_top_k_prob": "norm_topk_prob"},
    tensors={"output_norm": "token_embd_norm", "attn_out": "attn_output"},
    corrections=[_lfm_width],
)
_QWEN = Differences(pre_tokenizer="qwen2", config={"norm_top_k_prob": "norm_topk_prob"})


def _hybrid(pre_tokenizer: str) -> Differences:
    return Differences(
        pre_tokenizer=pre_tokenizer,
        config={"norm_top_k_prob": "norm_topk_prob", "ssm.v_head_reordered": "tiled_value_heads"},
        ignored=(
            *("mrope_sections", "rope.mrope_section", "rope.mrope_interleaved"),
            *("image_token_id", "vision_start_token_id", "vision_end_token_id"),
        ),
        tensors={"ssm_dt": "ssm_dt.bias"},
        corrections=[_qwen_hybrid, _qwen_mtp_layer],
    )


DIFFERENCES = {  # by the file's architecture
    "gemma2": Differences(corrections=[_no_space_prefix]),
    "gemma3": Differences(
        keys={
            "rope.global.freq_base": "rope.freq_base",
            "rope.local.freq_base": "rope.freq_base_swa",
        },
        corrections=[_gemma3_omissions, _no_space_prefix],
    ),
    "gemma4": Differences(
        keys={"rope.local.freq_base": "rope.freq_base_swa"},
        tensors={
            "layer_scalar": "layer_output_scale.weight",
            "ffn_gate_inp.per_expert_scale": "ffn_down_exps.scale",
        },
        corrections=[_gemma4_tokenizer],
    ),
    "gptoss": Differences(
        architecture="gpt-oss",
        pre_tokenizer="gpt-4o",
        tensors={
            "attn_out": "attn_output",
            "attn_sinks": "attn_sinks.weight",
            "ffn_norm": "post_attention_norm",
        },
        corrections=[_gpt_oss_omissions],
    ),
    "gpt-oss": Differences(pre_tokenizer="gpt-4o"),
    "lfm2": _LFM,
    "lfm2moe": _LFM,
    "llama": Differences(
        corrections=[_llama_pre_tokenizer, _whole_heads_turn, _mixtral_projections]
    ),
    "mistral3": Differences(
        pre_tokenizer="tekken",
        keys={
            "rope.scaling.beta_fast": "rope.scaling.yarn_beta_fast",
            "rope.scaling.beta_slow": "rope.scaling.yarn_beta_slow",
            "rope.scaling.mscale_all_dim": "rope.scaling.yarn_log_multiplier",
            "rope.scaling_beta": "attention.temperature_scale",
        },
        ignored=("image_token_index", "spatial_merge_size"),
        corrections=[_mistral_mscale],
    ),
    "phi3": Differences(pre_tokenizer="gpt-4o", corrections=[_phi_rope_width]),
    "qwen2": _QWEN,
    "qwen3": _QWEN,
    "qwen3moe": _QWEN,
    "qwen3next": _hybrid("qwen2"),
    "qwen35": _hybrid("qwen35"),
    "qwen35moe": _hybrid("qwen35"),
}


def translated(
    metadata: Config, tensors: Mapping[str, Stored]
) -> tuple[Config, dict[str, Stored], dict[str, Any]]:
    """Return llama.cpp's metadata and tensors, and any settings that it has no key for."""
    name = metadata.get(_ARCHITECTURE)
    differences, prefix = DIFFERENCES.get(str(name), Differences()), f"{name}."
    file = Contents(metadata.path, {}, {}, dict(tensors))
    for key, value in metadata.values.items():
        (file.own if key.startswith(prefix) else file.metadata)[key.removeprefix(prefix)] = value

    file.metadata[_ARCHITECTURE] = differences.architecture or name
    if differences.pre_tokenizer and file.tokenizer("pre") in (None, "", "default"):
        file.metadata[f"{_TOKENIZER}pre"] = differences.pre_tokenizer
    for correct in (*differences.corrections, _correct_any_family):
        correct(file)
    for theirs in differences.keys.keys() & file.own.keys():
        file.own.setdefault(differences.keys[theirs], file.own.pop(theirs))
    for theirs in differences.config.keys() & file.own.keys():
        file.config[differences.config[theirs]] = file.own.pop(theirs)
    _rename_tensors(file, differences.tensors)

    kept = {key: value for key, value in file.own.items() if key not in differences.ignored}
    own = {f"{file.metadata[_ARCHITECTURE]}.{key}": value for key, value in kept.items()}
    return Config(metadata.path, file.metadata | own), file.tensors, file.config


def changes_model(before: MetadataAndTensors, after: MetadataAndTensors) -> bool:
    """Tell whether `translated` has changed more than the tokenizer, which llama.cpp would miss."""

    def gist(metadata: Config, tensors: Mapping[str, Stored]) -> object:
        unimportant = re.compile(r"tokenizer\.|.*\.expert_feed_forward_length")
        return {k: v for k, v in metadata.values.items() if not unimportant.match(k)}, tensors

    return gist(*before) != gist(*after)


def _correct_any_family(file: Contents) -> None:
    if file.tokenizer("pre") == "gemma4":
        _gemma4_tokenizer(file)
    if file.own.get("rope.scaling.type") == "":
        del file.own["rope.scaling.type"]
    if gate := file.first("ffn_gate_exps.weight"):
        file.own.setdefault("expert_feed_forward_length", _outputs(gate))
    # Ollama writes false where tokenizer_config.json says nothing, as Llama 3's does.
    template = str(file.metadata.get(_TEMPLATE, "bos_token"))
    if file.has_ollamas_bpe() and not file.tokenizer("add_bos_token") and "bos_token" in template:
        file.metadata.pop(f"{_TOKENIZER}add_bos_token", None)


def _rename_tensors(file: Contents, names: Mapping[str, str]) -> None:
    def renamed(name: str) -> str:
        found = re.fullmatch(r"(blk\.\d+\.|)(.*?)(\.weight|\.bias|)", name, re.DOTALL)
        if not found or (ours := names.get(found[2])) is None:
            return name
        return found[1] + ours + ("" if "." in ours else found[3])

    file.tensors = {renamed(name): tensor for name, tensor in file.tensors.items()}


def _outputs(matrix: Stored) -> int:
    return matrix.shape[-2:][0]
