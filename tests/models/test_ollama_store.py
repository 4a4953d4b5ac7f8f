"""Models in Ollama's store run by their names, with what their Modelfiles said."""

import json

import pytest

from outrider import Engine, Model, OutriderError, Sampling
from outrider.convert.job import write_gguf
from outrider.models.ollama_store import ollama_models
from tests.cli.test_commands import HELLO, invoke
from tests.ollama_store import CHATML, add_model


@pytest.fixture(scope="module")
def file(target, tmp_path_factory):
    write_gguf(Model(target), path := tmp_path_factory.mktemp("file") / "m.gguf")
    return path


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path / "store"))
    monkeypatch.setenv("OUTRIDER_CACHE", str(tmp_path / "cache"))
    return tmp_path / "store"


def contents(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*")}


def test_a_model_has_its_template_system_messages_and_parameters(store, file):
    example = [{"role": "user", "content": "a"}, {"role": "assistant", "content": 'b "{{ c }}"'}]
    params = {"temperature": 0, "num_predict": 3, "stop": ["<|start|>", "zz"], "num_ctx": 9}
    add_model(
        store, "p:latest", file, template=CHATML, system="Arr.", messages=example, params=params
    )
    before, engine = contents(store), Engine("ollama:P")
    turns = '<|start|>user: a<|end|><|start|>assistant: b "{{ c }}"<|end|>'
    asked = "<|start|>user: Hello<|end|><|start|>assistant:"
    assert engine.render(HELLO) == f"<|start|>system: Arr.<|end|>{turns}{asked}"
    own = [{"role": "system", "content": "S"}, *HELLO]
    assert engine.render(own) == f"{turns}<|start|>system: S<|end|>{asked}"
    assert (engine.default_sampling.stop, 0 in engine.end_tokens) == (("zz",), True)
    expected = Engine(file).generate(engine.encode(HELLO), Sampling(max_tokens=3))
    assert engine.generate(HELLO).tokens == expected.tokens
    assert "ollama:p " in invoke("list").stdout
    assert "stays in Ollama's store" in invoke("rm", "ollama:p:latest").stderr
    assert contents(store) == before


def test_unset_parameters_are_ollamas_and_without_a_template_the_files_is_used(store, file):
    add_model(store, "p:1b", file, system="Arr.")
    engine = Engine("ollama:p:1b")
    assert (engine.default_sampling.temperature, engine.default_sampling.top_k) == (0.8, 40)
    assert engine.render(HELLO).startswith("<|start|>system\nArr.<|end|>\n<|start|>user\nHello")


@pytest.mark.parametrize(
    ("template", "prompt"),
    [
        (
            "{{ if .System }}[{{ .System }}]{{ end }}Q:{{ .Prompt }} A:{{ .Response }}.",
            "[S]Q:a A:b.Q:c\n\nd A:",
        ),
        ("{{ .System }} {{ .Prompt }}>", "S a>b c\n\nd>"),
        ("{{/* no .Messages */}}{{ .Prompt }}>", "a>bc\n\nd>"),
        ("{{ .Prompt }}>{{ if .Response }}{{ .Response }}{{ end }}</s>", "a>b</s>c\n\nd>"),
        (
            '{{ $all := "" }}{{ range .Messages }}{{ $all = printf "%s\\n%s" $all .Content }}'
            "{{ end }}{{ $all }}",
            "\nS\na\nb\nc\n\nd",
        ),
        (
            "{{- range $i, $m := .Messages }} {{- /* } */ -}}\n"
            "{{ $last := eq (len (slice $.Messages $i)) 1 }}"
            '{{ if eq .Role "system" "tool" }}{{ continue }}{{ else if not $last }}{{ $i }}'
            '{{ else }}{{ (index $.Messages 0).Role }}{{ `"}}` }}{{ end }}{{ $m.Content | json }}'
            "{{ end }}",
            '1"a"2"b"system"}}"c\\n\\nd"',
        ),
        (
            '{{ $seen := "" }}{{ range .Messages }}{{ $seen = .Role }}{{ end }}'
            "{{ with .System }}{{ . }}{{ end }}{{ $seen }}"
            "{{ range .Messages }}{{ .Content }}{{ end }}",
            "SuserSabc\n\nd",
        ),
    ],
)  # fmt: skip
def test_go_templates_are_translated(template, prompt, store, file):
    add_model(store, "p:latest", file, template=template)
    said = zip(("system", "user", "assistant", "user", "user"), "Sabcd", strict=True)
    chat = [{"role": role, "content": text} for role, text in said]
    assert Engine("ollama:p", drafters="none").tokenizer.template.render(chat) == prompt


@pytest.mark.parametrize("template", ["{{ printf 1 }}", "{{ if .System }}", "{{ .Odd }}{{ end }}"])
def test_a_template_that_cannot_be_translated_is_not_guessed_at_in_silence(
    template, store, file, caplog
):
    add_model(store, "p:latest", file, template=template)
    assert Engine("ollama:p", drafters="none").render(HELLO).startswith("<|start|>user\nHello")
    assert "template of p:latest cannot be translated" in caplog.text


def test_each_damaged_model_costs_one_line_and_hides_no_other(store, file, tmp_path, caplog):
    def edited(name, edit):
        manifest = json.loads((path := add_model(store, name, file)).read_text())
        edit(manifest["layers"][0])
        path.write_text(json.dumps(manifest))

    (tmp_path / "outside").write_bytes(file.read_bytes())
    add_model(store, "cut:latest", file).write_text('{"layers": [')
    edited("lost:latest", lambda layer: layer.update(digest="sha256:" + "0" * 64))
    edited("out:latest", lambda layer: layer.update(digest="sha256:/../../../outside"))
    add_model(store, "odd:latest", file, params=[1])
    add_model(store, "sound:latest", file)
    for _ in range(2):
        assert [model.name for model in ollama_models()] == ["sound:latest"]
    assert len(caplog.messages) == 4 and all("\n" not in line for line in caplog.messages)
    with pytest.raises(OutriderError, match="out:latest cannot be used"):
        Engine("ollama:out")
    with pytest.raises(OutriderError, match="Ollama has no model"):
        Engine("ollama:../library/sound")


def test_before_a_download_a_line_says_that_the_store_has_its_like(
    store, file, hub, folder, caplog
):
    hub.repositories["HuggingFaceTB/SmolLM2-135M-Instruct"] = folder
    add_model(store, "smollm2:135m", file)
    for _ in range(2):
        Engine("smollm2:135m", drafters="none")
    assert caplog.text.count("name ollama:smollm2:135m") == 1
