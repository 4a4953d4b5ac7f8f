"""The llama.cpp runner, on files that llama.cpp's converter wrote, against its plain decoding."""

import ctypes
import json
import logging
import shutil
import subprocess
import sys

import gguf
import numpy as np
import pytest

from outrider import Engine, Model, OutriderError, Sampling
from outrider.drafters import Drafter, Guess
from outrider.models.gguf import llama_library
from outrider.runners.llama_cpp import context, loading
from outrider.runners.llama_cpp.mtp import MtpState
from tests import published, shipped, tiny
from tests.cli.test_housekeeping import outrider
from tests.full import converters
from tests.inside import budget_of, runner_of, settle
from tests.llama_cells import work_at_random
from tests.models.test_tensor_types import INPUTS, ROWS, file, with_blocks  # noqa: F401

pytestmark = [pytest.mark.full, pytest.mark.download]

_LONG = {"vocab_size": published.VOCAB, "max_position_embeddings": 2048}
_HYBRID = {"num_hidden_layers": 4, "layer_types": ["linear_attention"] * 3 + ["full_attention"]}
_MAMBA = {"state_size": 8, "time_step_rank": 4, "intermediate_size": 128}
FAMILIES = {  # each with its tokenizer and settings
    "llama": ("llama-bpe", {}),
    "gemma2": ("sentencepiece of Gemma", tiny.QUIRKS["gemma2"]),  # sliding
    "qwen3_5_text": ("qwen35", tiny.QUIRKS["qwen3_5_text"] | _HYBRID),  # rolls back
    "lfm3": ("lfm2", tiny.QUIRKS["lfm3"]),  # sliding and recurrent
    "qwen3_moe": ("qwen2", tiny.QUIRKS["qwen3_moe"] | {"norm_topk_prob": True}),
    # Our kernels lack these two.
    "olmo2": ("gpt-2", {}),
    "mamba": ("gpt-2", _MAMBA),
}
PROMPTS = [[3 + (7 * n * n + length) % 700 for n in range(length)] for length in (300, 5, 70)]
GREEDY = Sampling(max_tokens=40, min_tokens=40, temperature=0)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    root, jobs = tmp_path_factory.mktemp("llama"), []
    for family, (tokenizer, settings) in FAMILIES.items():
        model, folder = tiny.random_model(family, **settings | _LONG), root / family
        is_qwen = family == "qwen3_5_text"
        published.save_model(published.wrapped(model, "qwen3_5") if is_qwen else model, folder)
        if is_qwen:
            shipped.save_mtp(folder, model)
        published.save_tokenizer(tokenizer, folder)
        jobs.append(([folder, "--outtype", "f32", "--outfile", f"{folder}.gguf"], tokenizer))
    log = converters.convert_hf_to_gguf(jobs)
    paths = {family: root / f"{family}.gguf" for family in FAMILIES}
    assert all(path.exists() for path in paths.values()), log[-3000:]
    return paths


class Plain:
    """llama.cpp as its own examples use it: one sequence, and one token after another."""

    def __init__(self, path):
        self.llama = llama = llama_library.library()
        self.model = llama_library.load_model([path], [])
        params = llama.llama_context_default_params()
        params.n_ctx, params.n_threads, params.n_threads_batch = 2048, 1, 1
        params.type_k = params.type_v = llama.GGML_TYPE_F32
        params.flash_attn_type = llama.LLAMA_FLASH_ATTN_TYPE_DISABLED
        self.context = llama.llama_init_from_model(self.model, params)

    def logits(self, tokens, afresh=True):
        if afresh:
            self.llama.llama_memory_clear(self.llama.llama_get_memory(self.context), True)
        ids = (ctypes.c_int32 * len(tokens))(*tokens)
        assert not self.llama.llama_decode(
            self.context, self.llama.llama_batch_get_one(ids, len(ids))
        )
        return np.array(self.llama.llama_get_logits_ith(self.context, -1)[: published.VOCAB])

    def answer(self, prompt, ends):
        tokens = []
        while len(tokens) < GREEDY.max_tokens:
            logits = self.logits(tokens[-1:] or prompt, afresh=not tokens)
            logits[list(ends)] = -np.inf
            tokens.append(int(logits.argmax()))
        return tokens


class Known(Drafter):
    """One of its two guesses is wrong. The other is right, but is missing at every fifth token."""

    def __init__(self, answers):
        self.texts = {len(p): p + answer for p, answer in zip(PROMPTS, answers, strict=True)}

    def guess(self, text, path):
        position = len(text.tokens) + len(path)
        right = self.texts[text.prompt_length][position : position + 1]
        return [Guess(t ^ 1, 0.2) for t in right] + [Guess(t, 0.7) for t in right if position % 5]


def engine_on(path, **options):
    return Engine(path, backend="llama.cpp", threads=1, **{"drafters": "none"} | options)


def plain_answers(path):
    plain, ends = Plain(path), engine_on(path).end_tokens
    return [plain.answer(prompt, ends) for prompt in PROMPTS]


def assert_some_accepted(engine):
    assert 0 < engine.metrics.accepted < engine.metrics.drafted


@pytest.mark.parametrize("guesses", [3, 9])
@pytest.mark.parametrize("family", FAMILIES)
def test_guessing_gives_llama_cpps_tokens_alone_in_a_batch_and_from_the_cache(
    family, guesses, files
):
    answers = plain_answers(files[family])
    engine = engine_on(files[family], drafters=Known(answers), draft_tokens=guesses)
    assert [engine.generate(prompt, GREEDY).tokens for prompt in PROMPTS] == answers
    again = engine.generate(PROMPTS[0], GREEDY)
    assert again.tokens == answers[0] and again.metrics.cached_tokens == len(PROMPTS[0]) - 1
    engine.forget()
    assert [each.tokens for each in engine.generate_many(PROMPTS * 2, GREEDY)] == answers * 2
    assert_some_accepted(engine)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_tokens_are_the_same_after_eviction_and_cancelling(family, files):
    answers, allocation = (
        plain_answers(files[family]),
        runner_of(engine_on(files[family])).allocation,
    )
    room = allocation.layout.bytes_for(allocation.memory.size._replace(cells=512, ids=2))
    engine = engine_on(files[family], drafters=Known(answers), draft_tokens=5, kv_memory=room)
    for number in range(4):
        with engine.stream([number + 3, *PROMPTS[0][1:]], GREEDY) as stream:
            next(iter(stream))
    assert [each.tokens for each in engine.generate_many(PROMPTS * 2, GREEDY)] == answers * 2
    assert engine.generate([3, *PROMPTS[0][1:]], GREEDY).metrics.cached_tokens < 100
    assert budget_of(engine).used <= room
    assert_some_accepted(engine)


@pytest.mark.parametrize("family", FAMILIES)
def test_every_row_has_llama_cpps_logits_whatever_came_before(family, files):
    plain, runner = Plain(files[family]), runner_of(engine_on(files[family]))

    def check(text, logits):
        np.testing.assert_allclose(logits, plain.logits(text), atol=0.02)

    assert work_at_random(runner, check, seed=0, steps=40) > 0


def test_a_sliding_window_survives_rejections_long_after_its_cache_is_full(files):
    path, sampling = files["gemma2"], Sampling(max_tokens=1500, min_tokens=1500, seed=1)
    guessing = engine_on(path, drafters="lookup,recycle", draft_tokens=6)
    plain = engine_on(path).generate(PROMPTS[1], sampling)
    assert guessing.generate(PROMPTS[1], sampling).tokens == plain.tokens
    assert guessing.metrics.replayed_tokens == 0
    assert_some_accepted(guessing)


@pytest.mark.parametrize("drafter", ["lookup", "recycle", "lookahead", "native", "llama.cpp"])
@pytest.mark.parametrize("family", ["llama", "gemma2", "qwen3_5_text"])
def test_each_drafter_leaves_the_tokens_unchanged(family, drafter, files):
    if drafter == "lookahead" and family == "qwen3_5_text":
        pytest.skip("Chains have no place for its rows.")
    if drafter in ("native", "llama.cpp"):
        drafter = f"model:{files[family]}(backend={drafter})"
    sampling = Sampling(max_tokens=200, min_tokens=200, temperature=0.1, seed=0)
    engine, prompts = engine_on(files[family], drafters=drafter, draft_tokens=6), PROMPTS * 2
    expected = engine_on(files[family]).generate_many(prompts, sampling)
    for _ in range(2):
        found = engine.generate_many(prompts, sampling)
        assert [each.tokens for each in found] == [each.tokens for each in expected]
    assert_some_accepted(engine)


def test_the_mtp_layer_guesses_as_transformers_does(files, tmp_path, monkeypatch):
    path, settings = files["qwen3_5_text"], FAMILIES["qwen3_5_text"][1] | _LONG
    model = tiny.rounded(tiny.random_model("qwen3_5_text", **settings)).requires_grad_(False)
    reference = shipped.save_mtp(tmp_path, model)
    assert "mtp" in engine_on(path, drafters="auto").drafters
    engine = engine_on(path, drafters="mtp", draft_tokens=3)
    assert [each.tokens for each in engine.generate_many(PROMPTS, GREEDY)] == plain_answers(path)
    errors, logits = [], MtpState.logits

    def compared(state, target, tokens, paths):
        rows = logits(state, target, tokens, paths)
        for path, row in rows.items():
            errors.append((len(path), abs(row.values - reference(tokens, path).numpy()).max()))
        return rows

    monkeypatch.setattr(MtpState, "logits", compared)
    engine.generate_many(PROMPTS, Sampling(max_tokens=8, temperature=0))
    assert {depth for depth, _ in errors} == {0, 1, 2}
    assert max(error for _, error in errors) < 0.01


@pytest.mark.parametrize("drafter", ["self", "eagle:somewhere", "medusa:somewhere"])
def test_a_drafter_that_needs_more_is_refused_by_name(drafter, files):
    with pytest.raises(OutriderError, match=f"^{drafter} needs"):
        engine_on(files["llama"], drafters=drafter)


@pytest.mark.parametrize("family", ["olmo2", "mamba"])
def test_scores_schemas_and_reading_ahead_work(family, files):
    engine, plain = engine_on(files[family], drafters="auto"), Plain(files[family])
    logits = plain.logits(PROMPTS[0][:-1])
    expected = logits[PROMPTS[0][-1]] - np.log(np.exp(logits).sum())
    assert engine.score(PROMPTS[0]).logprobs[-1].logprob == pytest.approx(expected, abs=0.02)
    schema = {"type": "object", "properties": {"a": {"type": "boolean"}}, "required": ["a"]}
    format = schema | {"additionalProperties": False}
    answer = engine.generate("x", Sampling(response_format=format, max_tokens=200, seed=0))
    assert json.loads(answer.text)["a"] in (True, False)
    engine.prefill(PROMPTS[2])
    settle(engine)
    assert engine.generate(PROMPTS[2], GREEDY).metrics.used_ahead_tokens == len(PROMPTS[2]) - 1


def test_a_family_that_we_lack_goes_there_unasked_with_one_line(files, caplog, capfd):
    caplog.set_level(logging.INFO, "outrider.progress")
    assert "llama.cpp" in Engine(files["olmo2"], drafters="none").compatibility.reason
    (line,) = [message for message in caplog.messages if "backend" in message]
    assert line.endswith("which the native backend lacks. Using the llama.cpp backend.")
    assert not capfd.readouterr().err


def test_a_checkpoint_is_converted_once_and_again_when_it_changes(folder, caplog):
    caplog.set_level(logging.INFO, "outrider.progress")
    prompt, options = [4, 5, 6], {"weights": "f32"}
    for _ in range(2):
        found = engine_on(folder, **options).generate(prompt, GREEDY).tokens
    assert found == Engine(folder, backend="torch", **options).generate(prompt, GREEDY).tokens
    tiny.save(tiny.random_llama(noise=1), folder)
    assert engine_on(folder, **options).generate(prompt, GREEDY).tokens != found
    assert sum("Converting" in message for message in caplog.messages) == 2


def edited(path, copy, key, value):
    reader = gguf.GGUFReader(shutil.copy(path, copy), "r+")
    field = reader.fields[key]
    field.parts[field.data[0]][:] = value
    reader.data.flush()
    return copy


def test_an_unknown_pre_tokenizer_is_left_to_llama_cpp(files, monkeypatch, tmp_path):
    texts = [*published.TEXTS, "<eos> a<eos>", tiny.topics["types"] * 2]
    chat = [{"role": "user", "content": "naïve <eos> 漢"}]
    known = Engine(files["qwen3_moe"], drafters="none")
    monkeypatch.delitem(sys.modules["outrider.models.gguf.vocabulary"].PRE_TOKENIZERS, "qwen2")
    unknown = Engine(Model(files["qwen3_moe"], cache_dir=tmp_path), drafters="none")
    assert "unknown" in unknown.tokenizer.path.with_name("tokenizer_config.json").read_text()
    for prompt in (*texts, chat):
        assert unknown.encode(prompt) == known.encode(prompt)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("block_count", 3),
        ("block_count", 100_000),
        ("attention.head_count", 0),
        ("attention.head_count_kv", 3),
        ("embedding_length", 63),
    ],
)
def test_a_damaged_file_gets_an_error_and_no_abort(key, value, files, tmp_path):
    path = edited(files["olmo2"], tmp_path / "m.gguf", f"olmo2.{key}", value)
    with pytest.raises(OutriderError, match=r"llama.cpp cannot run .*m.gguf: \w"):
        Engine(path)


def test_a_matrix_of_whole_numbers_gets_an_error_and_no_crash(file, tmp_path):  # noqa: F811
    blocks = np.zeros((ROWS, INPUTS), np.uint8)
    path = with_blocks(file, tmp_path / "m.gguf", int(gguf.GGMLQuantizationType.I8), blocks)
    with pytest.raises(OutriderError, match=r"tensor type 24.*llama.cpp cannot run"):
        Engine(path)


def test_an_old_binding_is_refused_by_name(files, monkeypatch):
    monkeypatch.delattr(llama_library.library(), "llama_process")
    llama_library.library.cache_clear()
    with pytest.raises(OutriderError, match=r"llama-cpp-python 0\.\S+ lacks llama_process"):
        engine_on(files["llama"])


@pytest.fixture
def gpu(monkeypatch):
    """Let the CPU pass for a GPU. The list has its free bytes, and each load's layers."""
    seen = [1 << 30]

    def load(paths, gpus, **options):
        seen.append(options.pop("n_gpu_layers", None))
        return llama_library.load_model(paths, [], **options)

    monkeypatch.setattr(llama_library, "may_see_gpu", lambda: True)
    monkeypatch.setattr(llama_library, "gpus", lambda: [llama_library.Gpu(0, "a test GPU")])
    monkeypatch.setattr(loading, "free_memory", lambda _: seen[0])
    monkeypatch.setattr(context, "load_model", load)
    return seen


def test_a_gpu_is_taken_unasked_unless_something_needs_our_kernels(gpu, files, target, caplog):
    def on_gpu(model, drafters="none", **options):
        return runner_of(Engine(model, drafters=drafters, **options)).on_gpu

    caplog.set_level(logging.INFO, "outrider.progress")
    path = files["llama"]
    assert on_gpu(path) and gpu[1:] == [3]
    assert "llama.cpp sees a test GPU. Using the llama.cpp backend." in caplog.messages
    assert on_gpu(target) and on_gpu(files["qwen3_5_text"], "mtp")
    assert on_gpu(files["olmo2"], prompt_cache=1)
    assert not on_gpu(Model(path, device="cpu")) and not on_gpu(path, backend="native")
    assert not on_gpu(path, prompt_cache=1) and not on_gpu(path, weights="q4")
    assert not on_gpu(path, "self(skip=1)")


def test_a_draft_follows_its_target_to_a_named_gpu(gpu, files):
    path = files["llama"]
    Engine(Model(path, device="cuda:0"), drafters=f"model:{path.with_suffix('')}")
    assert gpu[1:] == [3, 3]


def test_a_small_gpu_gets_the_layers_that_fit(gpu, files, caplog):
    caplog.set_level(logging.INFO, "outrider.progress")
    gpu[0] = 1_500_000
    engine = Engine(files["llama"], drafters="none")
    assert gpu[1:] == [2] and "1 of the 2 layers of llama fit on the GPU" in caplog.text
    assert engine.generate(PROMPTS[0], GREEDY).tokens == plain_answers(files["llama"])[0]


def test_a_job_goes_on_with_the_runner_that_it_began_on(files, tmp_path, request):
    (rows := tmp_path / "rows.csv").write_text("prompt\na\nb\n")
    options = ["--max-tokens", "2", "--drafters", "none"]
    outrider("batch", files["llama"], rows, tmp_path / "old.jsonl", "--limit", "1", *options)
    loads = request.getfixturevalue("gpu")
    outrider("batch", files["llama"], rows, tmp_path / "old.jsonl", *options)
    assert not loads[1:]
    outrider("batch", files["llama"], rows, tmp_path / "new.jsonl", *options)
    assert loads[1:]


def test_a_process_ends_cleanly_in_the_middle_of_an_answer(files):
    script = "import sys, outrider as o; next(iter(o.Engine(sys.argv[1]).stream('a')))"
    ended = subprocess.run([sys.executable, "-c", script, files["olmo2"]], capture_output=True)
    assert (ended.returncode, ended.stderr) == (0, b"")
