"""Beside the real Ollama: its store, its prompts, the shapes of its answers, and its command."""

import subprocess
import sys

import httpx2
import numpy as np
import pytest
from huggingface_hub import snapshot_download

from outrider import Embedder, Engine, Model, Reranker
from outrider.convert.job import write_gguf
from tests.full import converters
from tests.full.fetched import llama_cpp_source
from tests.models.test_lora import ALL, adapted, logits_of
from tests.runners.test_cpu import TOKENS, TOLERANCE, error
from tests.server.test_embeddings import EMBEDDER, LONG, QUERY, RERANKER, TEXTS, cosines
from tests.serving import serving
from tests.test_real_models import SMALL

pytestmark = [pytest.mark.full, pytest.mark.download]

PIRATE = """SYSTEM You are a pirate.
PARAMETER temperature 0
PARAMETER stop "Arr!"
MESSAGE user Hello
MESSAGE assistant Ahoy
LICENSE free
"""
TEMPLATES = {
    "older": "{{ if .System }}### {{ .System }}\n{{ end }}Q: {{ .Prompt }}\nA: {{ .Response }}\n\n",
    "tools": """{{- $user := -1 }}
{{- range $i, $m := .Messages }}{{ if eq $m.Role "user" }}{{ $user = $i }}{{ end }}{{ end }}
{{- if or .System .Tools }}SYSTEM {{ .System }}
{{- range .Tools }}
{{ .Function.Name }}: {{ .Function.Description }}
{{- range $name, $p := .Function.Parameters.Properties }} {{ $name }}{{ end }}
{{- end }}
{{ end }}
{{- range $i, $_ := .Messages }}
{{- $last := eq (len (slice $.Messages $i)) 1 -}}
{{- if eq .Role "system" }}{{ continue }}{{ end }}
{{- .Role }}{{ if and (ge $i $user) (ne .Role "tool") }}*{{ end }}: {{ .Content }}
{{- range .ToolCalls }}{"name": "{{ .Function.Name }}", "arguments": {{ .Function.Arguments }}}
{{- end }}
{{ if $last }}assistant:{{ end }}
{{- end }}""",
}
USER, SYSTEM = {"role": "user", "content": "Why?"}, {"role": "system", "content": "Be brief."}
CHATS = [[USER], [SYSTEM, USER], [USER, {"role": "assistant", "content": "So."}, USER, USER]]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    root = tmp_path_factory.mktemp("files")
    write_gguf(Model(SMALL), root / "small.gguf")
    wanted = ["*.json", "*.txt", "model.safetensors"]
    folders = [snapshot_download(name, allow_patterns=wanted) for name in (EMBEDDER, RERANKER)]
    outputs = (["--outfile", root / name] for name in ("mini.gguf", "rank.gguf"))
    converters.convert_hf_to_gguf(
        [([folder, *output], "default") for folder, output in zip(folders, outputs, strict=True)]
    )
    return root


@pytest.fixture(scope="module")
def theirs(files, tmp_path_factory):
    home = tmp_path_factory.mktemp("ollama")
    with converters.ollama_server(home) as environment, pytest.MonkeyPatch.context() as patch:
        lines = {"pirate": f"FROM {files}/small.gguf\n{PIRATE}", "mini": f"FROM {files}/mini.gguf"}
        for name, template in TEMPLATES.items():
            lines[name] = f'FROM {files}/small.gguf\nTEMPLATE """{template}"""'
        for name, text in lines.items():
            (home / "Modelfile").write_text(text)
            command(environment, "create", name, "-f", home / "Modelfile")
        patch.setenv("OLLAMA_MODELS", environment["OLLAMA_MODELS"])
        yield environment


@pytest.fixture(scope="module")
def ours(theirs):
    with serving(None, key=None, name=None) as server:
        yield theirs | {"OLLAMA_HOST": f"127.0.0.1:{server.port}"}


def command(environment, *arguments, check=True):
    program = [converters.ollama_program(), *arguments]
    ended = subprocess.run(program, env=environment, input="", capture_output=True, text=True)
    assert not (check and ended.returncode), ended.stderr
    return ended.stdout + ended.stderr


def call(environment, path, **body):
    url = f"http://{environment['OLLAMA_HOST']}/api/{path}"
    return httpx2.request("POST" if body else "GET", url, json=body or None, timeout=120)


def shape(value):
    if isinstance(value, dict):
        return {key: "object" if key == "model_info" else shape(v) for key, v in value.items()}
    return [shape(each) for each in value[:1]] if isinstance(value, list) else type(value).__name__


@pytest.mark.parametrize("name", ["pirate", *TEMPLATES])
def test_a_model_gets_the_prompt_that_it_gets_in_ollama(name, theirs):
    engine = Engine(f"ollama:{name}", drafters="none")
    for chat in CHATS:
        debug = call(theirs, "chat", model=name, messages=chat, _debug_render_only=True).json()
        assert engine.render(chat) == debug["_debug_info"]["rendered_template"]
    body = {"model": name, "prompt": USER["content"], "options": {"num_predict": 1}}
    answer = call(theirs, "generate", stream=False, **body).json()
    # Ollama tokenizes its context anew, so the prompt's last token may have joined the answer's.
    *tokens, _ = answer["context"][: answer["prompt_eval_count"]]
    assert tokens == engine.encode([USER])[:-1]


def test_so_does_a_chat_with_tools(theirs):
    properties = {"port": {"type": "string"}, "day": {"type": "integer"}}
    function = {"name": "tide", "description": "Its height"}
    tools = [
        {"type": "function", "function": function | {"parameters": {"properties": properties}}}
    ]
    called = [{"function": {"name": "tide", "arguments": {"port": "Cork"}}}]
    chat = [USER, {"role": "assistant", "content": "", "tool_calls": called}]
    chat += [{"role": "tool", "content": "1 m"}]
    debug = call(theirs, "chat", model="tools", messages=chat, tools=tools, _debug_render_only=True)
    template = Engine("ollama:tools", drafters="none").tokenizer.template
    expected = debug.json()["_debug_info"]["rendered_template"]
    assert template.render(chat, {"tools": tools}) == expected


def test_our_answers_have_the_fields_and_types_of_ollamas(ours, theirs):
    few = {"model": "pirate", "options": {"num_predict": 3}}
    for path, body in [
        ("chat", few | {"messages": [USER], "stream": False, "logprobs": True, "top_logprobs": 1}),
        ("chat", few | {"messages": [USER]}),
        ("generate", few | {"prompt": "Why?"}),
        ("generate", few | {"prompt": "One, two,", "raw": True, "stream": False}),
        ("ps", {}),
        ("tags", {}),
        ("version", {}),
        ("show", {"model": "pirate"}),
        ("show", {"model": "mini"}),
        ("show", {"model": "nothing"}),
        ("embed", {"model": "mini", "input": ["a", "b"]}),
        ("embed", {"model": "mini"}),
        ("embeddings", {"model": "mini", "prompt": "a"}),
        ("chat", {"model": "pirate"}),
        ("generate", {"model": "pirate", "keep_alive": 0}),
    ]:
        shapes = []
        for reply in (call(each, path, **body) for each in (ours, theirs)):
            lines = [httpx2.Response(200, text=line).json() for line in reply.text.splitlines()]
            kind = reply.headers["content-type"].partition(";")[0]
            shapes.append((reply.status_code, kind, shape(lines[0]), shape(lines[-1])))
        assert shapes[0] == shapes[1], (path, body)


def test_its_command_works_against_our_server(ours):
    assert "pirate:latest" in command(ours, "list")
    assert "You are a pirate." in command(ours, "show", "pirate")
    said = command(ours, "run", "pirate", "--verbose", "What is the capital of France?")
    assert "Paris" in said and "eval rate" in said
    assert "minutes from now" in command(ours, "ps")
    command(ours, "stop", "pirate")
    assert "pirate" not in command(ours, "ps")
    assert "outrider pull" in command(ours, "pull", "other", check=False)
    assert "outrider rm" in command(ours, "rm", "older", check=False)


def test_gguf_files_embed_and_rank_as_their_originals_do(files, theirs):
    expected = Embedder(EMBEDDER).embed(TEXTS)
    assert cosines(Embedder("ollama:mini").embed(TEXTS), expected).min() > 0.999
    long = call(theirs, "embed", model="mini", input=LONG).json()["embeddings"]
    assert cosines(Embedder("ollama:mini").embed([LONG], truncate=True), np.array(long)) > 0.999
    assert Reranker(files / "rank.gguf").rank(QUERY, TEXTS)[0].position in (1, 3)
    after_a_long_query = Reranker(files / "rank.gguf").rank(LONG, TEXTS, truncate=True)
    assert len({each.score for each in after_a_long_query}) == len(TEXTS)


def test_llama_cpps_adapter_gives_pefts_logits_on_both_backends(tmp_path):
    base, model = adapted("llama", tmp_path, **ALL)
    write_gguf(Model(tmp_path / "base", weights="f32"), file := tmp_path / "base.gguf")
    arguments = [
        tmp_path / "adapter",
        "--base",
        tmp_path / "base",
        "--outfile",
        tmp_path / "a.gguf",
    ]
    convert = [sys.executable, "convert_lora_to_gguf.py", "--outtype", "f32", *arguments]
    subprocess.run(convert, cwd=llama_cpp_source(), check=True, capture_output=True)
    for source in (file, tmp_path / "base"):
        merged = logits_of(source, adapter=tmp_path / "a.gguf", weights="bf16")
        assert error(merged, model) < 5 * TOLERANCE < error(merged, base) / 3
    engine = Engine(Model(file, adapter=tmp_path / "a.gguf", backend="llama.cpp"), drafters="none")
    on_torch = Engine(tmp_path / "adapter", backend="torch", drafters="none")
    assert engine.score(TOKENS[:50]).total == pytest.approx(on_torch.score(TOKENS[:50]).total, 1e-3)
