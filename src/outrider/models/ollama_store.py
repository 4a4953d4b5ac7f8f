"""Reading Ollama's store. Nothing in it is ever written.

A model is a manifest, at manifests/HOST/NAMESPACE/NAME/TAG. It lists layers by their digests: the
GGUF file, and small ones for its Modelfile's lines. Each is a file in blobs/.
"""

import functools
import hashlib
import json
import logging
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from outrider.errors import OutriderError, first_line
from outrider.models.hub.short_names import expanded, suggestion

log = logging.getLogger("outrider")

PREFIX = "ollama:"
_USUAL_FOLDERS = (
    "~/.ollama/models",
    "/usr/share/ollama/.ollama/models",  # of its service on Linux
    "/var/lib/ollama/.ollama/models",
    "/var/lib/ollama",
)
_LAYER = "application/vnd.ollama.image."
_DIGEST = re.compile(r"sha256[:-]([0-9a-f]{64})")
_LARGEST_TEXT = 4 << 20  # bytes, of a manifest or a small layer
USUAL_SAMPLING = {"temperature": 0.8, "top_k": 40, "top_p": 0.9}  # in Ollama
_UNSET = USUAL_SAMPLING | {"repetition_window": 64}
_SAME_NAMES = ("temperature", "top_k", "top_p", "min_p", "presence_penalty", "frequency_penalty")
_OUR_NAMES = {name: name for name in (*_SAME_NAMES, "seed", "stop")} | {
    "num_predict": "max_tokens",
    "repeat_penalty": "repetition_penalty",
    "repeat_last_n": "repetition_window",
}


@dataclass(frozen=True)
class OllamaModel:
    name: str  # as `ollama list` gives it, such as "qwen3:8b"
    digest: str  # of the manifest
    modified: float
    size: int
    weights: Path
    adapters: list[Path]
    projectors: list[Path]
    config: dict[str, Any]
    template: str  # in Go's syntax
    system: str
    license: str
    parameters: dict[str, Any]
    messages: list[dict[str, str]]

    @property
    def source(self) -> str:
        """Its name for Outrider."""
        return PREFIX + self.name.removesuffix(":latest")

    @property
    def sampling(self) -> dict[str, Any]:
        """Its parameters as a generation_config.json, with Ollama's defaults for the unset ones."""
        return _UNSET | {_OUR_NAMES[k]: v for k, v in self.parameters.items() if k in _OUR_NAMES}

    @property
    def origins(self) -> list[str]:
        """Our short names mostly are Ollama's, so they tell which checkpoint this is."""
        try:
            return [full] if (full := expanded(self.name)) != self.name else []
        except OutriderError:
            return []


def ollama_models() -> list[OllamaModel]:
    """List those that can be read. Each of the others costs one line in the log, once."""
    models = []
    for name, manifest in _manifests().items():
        try:
            models.append(_read(name, manifest))
        except OutriderError as error:
            _report(str(error))
    return models


def find_in_store(name: str) -> OllamaModel:
    """The name is only compared with those that are listed, so it never becomes a path."""
    manifests = _manifests()
    for own, manifest in manifests.items():
        if is_named(own, name):
            return _read(own, manifest)
    nearest = suggestion(name, (own.removesuffix(":latest") for own in manifests))
    where = " or ".join(map(str, _folders())) or "any of its usual folders"
    raise OutriderError(
        f"Ollama has no model {name[:100]} in {where}.{nearest} If its models are elsewhere, set "
        "OLLAMA_MODELS."
    )


def is_named(own: str, asked: str) -> bool:
    asked = asked.lower().removeprefix("registry.ollama.ai/").removeprefix("library/")
    return own.lower() in (asked, f"{asked}:latest")


def _folders() -> list[Path]:
    named = os.environ.get("OLLAMA_MODELS", "").strip("\"' ")
    paths = (Path(os.path.expanduser(each)) for each in ([named] if named else _USUAL_FOLDERS))
    return [path for path in paths if named or os.path.isdir(path)]


def _manifests() -> dict[str, Path]:
    found: dict[str, Path] = {}
    for folder in _folders():
        for path in _files(folder / "manifests", depth=4):
            host, namespace, name, tag = path.parts[-4:]
            name = f"{host}/{namespace}/{name}:{tag}".removeprefix("registry.ollama.ai/")
            found.setdefault(name.removeprefix("library/"), path)
    return found


def _files(folder: Path, depth: int) -> Iterator[Path]:
    try:
        paths = sorted(path for path in folder.iterdir() if not path.name.startswith("."))
    except (FileNotFoundError, NotADirectoryError):
        return
    except OSError as error:
        return _report(f"Ollama's models in {folder} cannot be read: {first_line(error)}.")
    for path in paths:
        yield from _files(path, depth - 1) if depth > 1 else [path]


@functools.cache  # so that each line is logged once
def _report(line: str) -> None:
    log.warning("%s", line)


def _read(name: str, manifest: Path) -> OllamaModel:
    try:
        return _parsed(name, manifest)
    except OSError as error:
        cause = f"{Path(error.filename or manifest).name[:20]}: {first_line(error)}"
    except OutriderError as error:
        cause = str(error)
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        cause = "its manifest or one of its small files is damaged"
    raise OutriderError(f"Ollama's {name} cannot be used ({cause}).")


def _parsed(name: str, path: Path) -> OllamaModel:
    manifest = json.loads(text := _small(path))
    layers = manifest["layers"] or []

    def blob(layer: dict[str, Any]) -> Path:
        if not (digest := _DIGEST.fullmatch(layer["digest"])):
            raise OutriderError("its manifest has a malformed digest")
        (file := path.parents[4] / "blobs" / f"sha256-{digest[1]}").open("rb").close()
        return file

    def blobs(kind: str) -> list[Path]:
        return [blob(layer) for layer in layers if layer["mediaType"] == _LAYER + kind]

    def texts(*kinds: str) -> list[str]:
        return [_small(file).decode() for kind in kinds for file in blobs(kind)]

    config = dict(json.loads(_small(blob(manifest["config"]))))
    if not (weights := blobs("model")):
        raise OutriderError(
            "it runs in the cloud" if config.get("remote_host") else "it is no GGUF"
        )
    messages = [each for text in texts("messages") for each in json.loads(text)]
    return OllamaModel(
        name,
        hashlib.sha256(text).hexdigest(),
        path.stat().st_mtime,
        sum(int(layer["size"]) for layer in (manifest["config"], *layers)),
        weights[0],
        blobs("adapter"),
        blobs("projector"),
        config,
        "".join(texts("prompt", "template")[-1:]),
        "".join(texts("system")[-1:]),
        "\n".join(texts("license")),
        {key: value for text in texts("params") for key, value in json.loads(text).items()},
        [{"role": str(each["role"]), "content": str(each["content"])} for each in messages],
    )


def _small(path: Path) -> bytes:
    if not path.is_file() or path.stat().st_size > _LARGEST_TEXT:
        raise OutriderError(f"{path.name[:20]} is no small file")
    return path.read_bytes()
