"""The files that a model may have, and which of several GGUF files is meant."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path, PurePosixPath

WEIGHT_FILES = (  # the first that is there is used
    "model.safetensors.index.json",
    "model.safetensors",
    "pytorch_model.bin.index.json",
    "pytorch_model.bin",
)
TOOL_TEMPLATE_FILE = "additional_chat_templates/tool_use.jinja"
ADAPTER_CONFIG = "adapter_config.json"
SENTENCE_FILES = ("modules.json", "config_sentence_transformers.json")  # of embedders and rerankers
SMALL_FILES = (
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    TOOL_TEMPLATE_FILE,
    "README.md",  # for its base_model
    ADAPTER_CONFIG,
    *SENTENCE_FILES,
)
IMAGE_SETTINGS = ("processor_config.json", "preprocessor_config.json")  # fetched for a first image
ENCODER_TENSOR = re.compile(  # how the names of an image or sound encoder's tensors begin
    r"(model\.)?(visual|(vision|audio)_(tower|model)|embed_(vision|audio)"
    r"|multi_modal_projector|connector)\."
)

# As in llama.cpp, Q4_K_M and then Q8_0. Then come the other types that run at their own size.
PREFERRED_TAGS = ["Q4_K_M", "Q8_0", "Q4_K_S", "Q5_K_M", "Q5_K_S", "Q4_0", "Q6_K"]
PREFERRED_TAGS += ["IQ4_XS", "IQ4_NL", "MXFP4", "Q5_0", "Q4_1", "Q5_1", "Q3_K_M", "Q2_K"]
_NOT_A_MODEL = re.compile(r"mmproj|imatrix|^(mtp|dflash|dspark|eagle3)-", re.IGNORECASE)
_FLOATS = re.compile(r"[-._]b?f(16|32)[-.]", re.IGNORECASE)
_PART = re.compile(r"-\d{5}-of-(?!00000)(00\d{3})(?=\.gguf$)")
_OWNER = re.compile(r"^(mtp-)?([a-z-]+_)?(meta-)?")  # as in google_gemma-4 and Meta-Llama-3.1
_PACKAGING = re.compile(
    r"[-._](gguf|ud|qat|mtp|i?q\d|b?fp?(8|16|32)|[mn][xv]fp4|\d{5}-of)([-._].*)?$"
)
_LONGEST_LISTING = 600  # characters


def is_gguf(name: str) -> bool:
    return name.lower().endswith(".gguf")


def parts_of(name: str) -> list[str]:
    """Given any part of a split GGUF file, name them all. Any other file is its only part."""
    if (split := _PART.search(name)) is None:
        return [name]
    return [_PART.sub(f"-{n + 1:05}-of-{split[1]}", name) for n in range(int(split[1]))]


def is_first_gguf(name: str) -> bool:
    """Tell whether this is a whole GGUF file, or the first part of a split one."""
    return is_gguf(name) and name == parts_of(name)[0]


def gguf_models(names: Iterable[str]) -> list[str]:
    """Keep the GGUF files that hold a language model, each by its first part."""
    files = filter(is_first_gguf, names)
    return sorted(name for name in files if not _NOT_A_MODEL.search(PurePosixPath(name).name))


def matching_gguf(names: Iterable[str], tag: str | None) -> list[str]:
    """Return the files that a tag such as Q4_K_M, or a file's name, may mean: the best first."""
    if tag and is_gguf(tag):
        wanted = parts_of(tag.lower())[0]
        return [name for name in names if f"/{name.lower()}".endswith(f"/{wanted}")]
    # Unquantised files are the largest, so they come last. Q4_K_M comes before UD-Q4_K_M.
    models = sorted(gguf_models(names), key=lambda name: (bool(_FLOATS.search(name)), len(name)))
    patterns = [rf"(^|[-._/]){re.escape(each)}[-./]" for each in ([tag] if tag else PREFERRED_TAGS)]
    tagged = [name for p in patterns for name in models if re.search(p, name, re.IGNORECASE)]
    return list(dict.fromkeys(tagged if tag else tagged + models))


def mtp_files(names: Iterable[str]) -> list[str]:
    """Keep the GGUF files that hold only an MTP layer. Those of the preferred types come first."""
    own = {
        name.lower().replace("mtp-", "", 1): name
        for name in names
        if PurePosixPath(name).name.lower().startswith("mtp-")
    }
    return [own[name] for name in matching_gguf(own, None)]


def projectors_of(model: str, names: Sequence[str], is_its_own_folder: bool) -> list[str]:
    """Return the mmproj files that belong to a GGUF file, the most exact first.

    Many are named only by their type. Those count if the folder has no other model.
    """
    own = plain_name(model)
    files = [name for name in names if "mmproj" in name.lower() and is_gguf(name)]
    found = [name for name in files if _model_of(name) == own]
    if not found and is_its_own_folder:
        found = files
    elif not found and set(map(plain_name, gguf_models(names))) <= {own}:
        found = [name for name in files if not _model_of(name)]
    return sorted(found, key=lambda name: (not re.search(r"(?i)[-._]f16", name), name))


def _model_of(projector: str) -> str:
    """Return the model's `plain_name`, or "" if the file's name has only a type."""
    rest = re.sub(r"[-._]?mmproj(-model)?", "", projector.lower())
    return plain_name(_PACKAGING.sub("", rest).strip("-._"))


def plain_name(name: str) -> str:
    """Return a model's name in lower case, without its owner or the way in which it is stored."""
    last = name.lower().replace(" ", "-").rpartition("/")[2][:200]
    return _PACKAGING.sub("", _OWNER.sub("", last))


def usual_gguf_names(repository: str, tag: str | None) -> list[str]:
    """Return the names that a file with this tag usually has, for a mirror that lists nothing."""
    stem = re.sub(r"[-_.]gguf$", "", repository.rpartition("/")[2], flags=re.IGNORECASE)
    tags = [tag.upper()] if tag else PREFERRED_TAGS[:2]
    names = [f"{stem}{mark}{each}.gguf" for each in tags for mark in "-."]
    return [form for name in names for form in (name, name.lower())]


def files_in(folder: Path) -> list[str]:
    return [path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()]


def described(names: Sequence[str]) -> str:
    """Return a sentence that lists files, for an error."""
    visible = sorted(name for name in names if not name.startswith("."))
    return f"It has: {listed(visible)}." if visible else "It is empty."


def listed(names: Sequence[str]) -> str:
    """Join the names with commas, and only count those that would make the text too long."""
    text = ", ".join(names)
    if len(text) <= _LONGEST_LISTING:
        return text
    shown = text[:_LONGEST_LISTING].rpartition(", ")[0]
    return f"{shown} and {len(names) - shown.count(', ') - 1:,} more"
