"""Tiny random models that see, each with its family's own processor and encoder."""

import base64
import copy
import io

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from transformers.models.auto.processing_auto import PROCESSOR_MAPPING

from tests import tiny

VOCAB = 400
_TOWER = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
_TOWER |= {"num_attention_heads": 2}
_QWEN = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "patch_size": 4}
_QWEN |= {"out_hidden_size": 64, "num_position_embeddings": 16}
_LFM = _TOWER | {"num_hidden_layers": 3, "num_key_value_heads": 2, "patch_size": 4}
_QWEN_IMAGES = {"patch_size": 4, "size": {"shortest_edge": 64, "longest_edge": 64 * 48}}
_MARKS = {"image_token": "<image>", "boi_token": "<boi>", "eoi_token": "<eoi>"}
_MARKS |= {"audio_token": "<audio>", "boa_token": "<boa>", "eoa_token": "<eoa>"}
_GEMMA4_IMAGES = {"patch_size": 4, "max_soft_tokens": 70, "pooling_kernel_size": 3}
_SPECIAL = [
    *_MARKS.values(),
    *("<fake_token_around_image>", "<global-img>", "<end_of_utterance>", "<|video|>"),
    *("<|image_start|>", "<|image_end|>", "<|img_thumbnail|>", "[IMG_BREAK]", "[IMG_END]"),
    *(f"<row_{r}_col_{c}>" for r in (1, 2) for c in (1, 2)),
]

# By family: its text model, its config, its image processor with settings, and its processor's.
FAMILIES = {
    "idefics3": (
        "llama",
        {"vision_config": _TOWER | {"image_size": 16, "patch_size": 2}, "scale_factor": 2},
        ("Idefics3", {"size": {"longest_edge": 32}, "max_image_size": {"longest_edge": 16}}),
        {"image_seq_len": 16},
    ),
    "qwen3_5": ("qwen3_5_text", {"vision_config": _QWEN}, ("Qwen2VL", _QWEN_IMAGES), {}),
    "qwen3_5_moe": ("qwen3_5_moe_text", {"vision_config": _QWEN}, ("Qwen2VL", _QWEN_IMAGES), {}),
    "gemma3": (
        "gemma3_text",
        {"vision_config": _TOWER | {"image_size": 24, "patch_size": 2}, "mm_tokens_per_image": 36},
        ("Gemma3", {"size": {"height": 24, "width": 24}}),
        {"image_seq_length": 36},
    ),
    "gemma4": (
        "gemma4_text",
        {"vision_config": _TOWER | {"patch_size": 4, "num_key_value_heads": 2, "head_dim": 16}},
        ("Gemma4", _GEMMA4_IMAGES),
        {},
    ),
    "mistral3": (
        "ministral3",
        {"vision_config": _TOWER | {"model_type": "pixtral", "patch_size": 4, "image_size": 48}},
        ("Pixtral", {"size": {"longest_edge": 48}, "patch_size": {"height": 4, "width": 4}}),
        {"patch_size": 4, "spatial_merge_size": 2, "image_token": "<image>"},
    ),
    "lfm3_vl": ("lfm3", {"vision_config": _LFM}, ("Qwen2VL", _QWEN_IMAGES), {}),
    "lfm2_vl": (
        "lfm2",
        {"vision_config": _TOWER | {"num_patches": 16}, "projector_hidden_size": 32},
        ("Lfm2Vl", {"min_image_tokens": 8, "max_image_tokens": 32, "do_image_splitting": False}),
        {},
    ),
    "gemma4_unified": (
        "gemma4_unified_text",
        {"vision_config": {"patch_size": 4, "mm_embed_dim": 32, "output_proj_dims": 32}},
        ("Gemma4Unified", _GEMMA4_IMAGES),
        {},
    ),
}
_NEED_TORCHVISION = ("mistral3", "lfm2_vl", "gemma4_unified")


def template(placeholder):
    return (
        "{% for m in messages %}<|start|>{{ m.role }}\n{% if m.content is string %}{{ m.content }}"
        "{% else %}{% for part in m.content %}{% if part.type == 'image' %}"
        f"{placeholder}"
        "{% else %}{{ part.text }}{% endif %}{% endfor %}{% endif %}<|end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
    )


def seeing_model(family, folder, **text_settings):
    """Save one, and return it with its processor."""
    if family in _NEED_TORCHVISION:
        pytest.importorskip("torchvision")
    text_family, own, (kind, images), processing = copy.deepcopy(FAMILIES[family])
    inner = tiny.byte_level_tokenizer()
    inner.add_special_tokens(_SPECIAL)
    placeholder = {"gemma3": "<boi>"}.get(family, "<image>")
    placeholder = "<boi><image><eoi>" if kind == "Qwen2VL" else placeholder
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, eos_token="<|end|>", pad_token="<|start|>", **_MARKS
    )
    tokenizer.chat_template = template(placeholder)

    sizes = {"vocab_size": VOCAB, "max_position_embeddings": 1024, "pad_token_id": 0}
    sizes |= {"vocab_size_per_layer_input": VOCAB} if family == "gemma4" else {}
    text = tiny.RANDOM_MODELS[text_family](**sizes | text_settings).config.to_dict()
    key = "image_token_index" if family in ("gemma3", "mistral3") else "image_token_id"
    own |= {key: tokenizer.image_token_id, "text_config": text}
    own |= {"audio_config": None} if "gemma4" in family else {}
    config = transformers.AutoConfig.for_model(family, **own)
    model = transformers.AutoModelForImageTextToText.from_config(
        config, attn_implementation="eager"
    )
    tiny.rounded(tiny.randomised(model)).save_pretrained(folder)

    name = f"{kind}ImageProcessor" + "Pil" * (not transformers.utils.is_torchvision_available())
    image_processor, whole = getattr(transformers, name)(**images), PROCESSOR_MAPPING[type(config)]
    parts = dict.fromkeys(whole.get_attributes())
    parts |= {"tokenizer": tokenizer, "image_processor": image_processor}
    unchecked = type(whole.__name__, (whole,), {"check_argument_for_proper_class": lambda *_: None})
    processor = unchecked(**parts, **processing)
    tokenizer.save_pretrained(folder)
    image_processor.save_pretrained(folder)
    (folder / "processor_config.json").write_text("{}")
    tiny.edit_json(folder / "processor_config.json", **processing)
    return model, processor


def noise(seed, width=48, height=32):
    blocks = np.random.default_rng(seed).integers(0, 256, (4, 4, 3), np.uint8)
    return Image.fromarray(blocks).resize((width, height))


def asking(*parts):
    content = [
        {"type": "text", "text": part}
        if isinstance(part, str)
        else {"type": "image", "image": part}
        for part in parts
    ]
    return [{"role": "user", "content": content}]


def their_logits(model, processor, chat):
    """Return the tokens and the logits that `transformers` has for a chat."""
    text = processor.tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
    images = [part["image"] for part in chat[0]["content"] if part["type"] == "image"]
    inputs = processor(text=[text], images=[images], add_special_tokens=False, return_tensors="pt")
    if model.config.model_type == "gemma4_unified":
        # Its `forward` lets full layers see both ways too. `generate` does not, and nor do we.
        embedded = model.get_input_embeddings()(inputs["input_ids"])
        inputs["attention_mask"] = model.create_masks_for_generate(
            model.config, embedded, None, None, None, inputs["mm_token_type_ids"]
        )
    with torch.no_grad():
        return inputs["input_ids"][0].tolist(), model(**inputs).logits[0].numpy()


def saved_as(image, format="PNG", **options):
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def in_base64(image):
    return base64.b64encode(saved_as(image)).decode()


def bodies(data, question):
    """Return, by route, a body that asks about an image, and a way to its answer."""
    url, text = f"data:image/png;base64,{data}", {"type": "text", "text": question}
    source = {"type": "base64", "media_type": "image/png", "data": data}
    usual = {"model": "m", "temperature": 0, "stream": False}

    def said(*parts):
        return [{"role": "user", "content": list(parts)}]

    chat = {"messages": said({"type": "image_url", "image_url": {"url": url}}, text)}
    given = said({"type": "input_image", "image_url": url}, text | {"type": "input_text"})
    ollama = {"messages": [{"role": "user", "content": question, "images": [data]}]}
    return {
        "/v1/chat/completions": (
            usual | chat | {"max_tokens": 16},
            lambda reply: reply["choices"][0]["message"]["content"],
        ),
        "/v1/responses": (
            usual | {"input": given, "max_output_tokens": 16},
            lambda reply: reply["output"][0]["content"][0]["text"],
        ),
        "/v1/messages": (
            usual | {"messages": said({"type": "image", "source": source}, text), "max_tokens": 16},
            lambda reply: reply["content"][0]["text"],
        ),
        "/api/chat": (
            usual | ollama | {"options": {"num_predict": 16}},
            lambda reply: reply["message"]["content"],
        ),
    }
