"""A store in Ollama's layout. `tests/full/test_ollama.py` has the ones that Ollama writes."""

import hashlib
import json

CHATML = (
    "{{- range .Messages }}<|start|>{{ .Role }}: {{ .Content }}<|end|>{{ end }}<|start|>assistant:"
)


def add_model(store, name, weights, config=(), **texts):
    """`texts` are further layers by their kind: text, a file, or a value to write as JSON."""

    def layer(kind, content):
        data = content.read_bytes() if hasattr(content, "read_bytes") else content
        data = data if isinstance(data, bytes | str) else json.dumps(data)
        data = data.encode() if isinstance(data, str) else data
        digest = hashlib.sha256(data).hexdigest()
        (store / "blobs").mkdir(parents=True, exist_ok=True)
        (store / "blobs" / f"sha256-{digest}").write_bytes(data)
        media = f"application/vnd.ollama.image.{kind}"
        return {"mediaType": media, "digest": f"sha256:{digest}", "size": len(data)}

    path = store / "manifests/registry.ollama.ai/library" / name.replace(":", "/")
    path.parent.mkdir(parents=True, exist_ok=True)
    layers = [layer(kind, content) for kind, content in {"model": weights, **texts}.items()]
    described = {
        "model_format": "gguf",
        "model_family": "llama",
        "file_type": "Q8_0",
        **dict(config),
    }
    path.write_text(json.dumps({"config": layer("config", described), "layers": layers}))
    return path
