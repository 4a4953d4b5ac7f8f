"""What every drafter in the registry must do."""

import functools
import types

import pytest

from outrider import Drafter, Engine, Model, OutriderError, Sampling
from outrider.drafters import Lookahead, SelfDraft, drafter_class, parse_drafter
from outrider.drafters.registry import DRAFTERS
from outrider.engine import parts
from outrider.runners.cpu.programs import Programs
from tests import heads, shipped, tiny
from tests.inside import runner_of

PROMPTS = ["the type of the object is the type of the object", "a", "types " * 20]
FREE = Sampling(max_tokens=30, min_tokens=30, logprobs=1)
# With few tokens to choose from, even heads that have learned nothing are right at times.
NARROW = Sampling(
    max_tokens=50,
    logprobs=1,
    temperature=1,
    seed=4,
    response_format={"type": "lark", "grammar": "start: /[#$%]{99}/"},
)
FURTHER_FORMS = ["self(exits=2+4,confidence=0.1)", "self(skip=3+4)", "all"]


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    model, folder = tiny.RANDOM_MODELS["gemma4_text"](), tmp_path_factory.mktemp("gemma")
    shipped.save_assistant(folder / "assistant", model)
    return tiny.save(model, folder)


@pytest.fixture
def target(name, deep, gemma):
    return gemma if name == "assistant" else deep


@pytest.fixture(scope="module")
def forms(deep_model, deep, gemma, tmp_path_factory):
    folder = tmp_path_factory.mktemp("heads")
    heads.save_medusa(folder / "medusa", "vllm", deep_model)
    heads.save_eagle(folder / "eagle", "speculators", deep_model)
    heads.save_dflash(folder / "dflash", "dspark", deep_model)
    shipped.save_mtp(folder / "mtp", deep_model)
    arguments = {path.name: path for path in [*folder.iterdir(), gemma / "assistant"]}
    arguments["model"] = f"{deep}(weights=q4)"
    named = {name: f"{name}:{arguments[name]}" if name in arguments else name for name in DRAFTERS}
    for_deep = [form for name, form in named.items() if name != "assistant"]
    return named | {"all": ",".join([*for_deep, FURTHER_FORMS[0]])}


@functools.cache
def plain_logprobs(target):
    """Return those of each prompt, for FREE and then for NARROW."""
    plain = Engine(target, drafters="none", threads=1)
    return [[plain.generate(p, sampling).logprobs for p in PROMPTS] for sampling in (FREE, NARROW)]


@pytest.mark.sweep("drafters")
@pytest.mark.parametrize("name", [*DRAFTERS, *FURTHER_FORMS])
def test_the_tokens_are_plain_decodings_alone_and_in_a_batch(target, forms, name):
    engine = Engine(target, drafters=forms.get(name, name), draft_tokens=4, threads=1)
    for sampling, expected in zip((FREE, NARROW), plain_logprobs(target), strict=True):
        found = [engine.generate(PROMPTS[0], sampling), *engine.generate_many(PROMPTS, sampling)]
        assert [r.logprobs for r in found] == [expected[0], *expected]
    for drafter in engine.drafters:
        counts = engine.metrics.drafters[drafter]
        assert 0 < counts.accepted < counts.drafted
    engine.forget()
    assert engine.status().kv_bytes == 0


@pytest.mark.sweep("drafters")
@pytest.mark.parametrize("name", [*DRAFTERS, *FURTHER_FORMS])
def test_the_tokens_are_plain_decodings_with_the_planner_in_charge(
    target, forms, name, monkeypatch, tmp_path
):
    # Time passes only in the target's passes, and rows are cheap, so the plans are always the same.
    now = [0.0]
    monkeypatch.setattr(parts, "time", types.SimpleNamespace(perf_counter=lambda: now[0]))
    model = Model(target, cache_dir=tmp_path)  # so it starts with no other test's estimates
    engine = Engine(model, drafters=forms.get(name, name), threads=1)
    forward = runner_of(engine).forward

    def timed(feeds):
        now[0] += 1 + 0.06 * sum(len(feed.tokens) for feed in feeds)
        return forward(feeds)

    runner_of(engine).forward = timed
    for sampling in (NARROW, FREE):
        expected = engine.generate_many(PROMPTS, sampling, drafters="none")
        found = [engine.generate(PROMPTS[0], sampling), *engine.generate_many(PROMPTS, sampling)]
        assert [r.logprobs for r in found] == [r.logprobs for r in [expected[0], *expected]]
    assert 0 < engine.metrics.accepted < engine.metrics.drafted
    engine.forget()
    assert engine.status().kv_bytes == 0


@pytest.mark.parametrize("name", DRAFTERS)
def test_names_and_classes_convert_both_ways(forms, name):
    drafter = parse_drafter(forms[name])
    assert type(drafter) is drafter_class(name) and type(drafter).name == name
    assert str(drafter) == forms[name]


def test_options_are_typed():
    assert vars(parse_drafter("lookahead(window=4, ngram=5)")).items() >= {"window": 4}.items()
    assert str(Lookahead(window=4, ngram=5)) == "lookahead(window=4,ngram=5)"
    assert parse_drafter(str(SelfDraft(exits=[4, 2], confidence=0.5))).exits == (2, 4)


@pytest.mark.parametrize(
    ("form", "message"),
    [
        ("lookahead(width=4)", "no option 'width'"),
        ("lookahead(window=wide)", "window must be a whole number"),
        ("recycle:x", "takes no argument"),
        ("eagle", "needs a hub name"),
        ("self(exits=6)", "exit layer .* from 1 to 5, not 6"),
        ("self(skip=9)", "to skip"),
    ],
)
def test_a_wrong_form_is_refused_by_name(deep, form, message):
    with pytest.raises(OutriderError, match=message):
        Engine(deep, drafters=form)


def test_lookaheads_window_alone_earns_accepted_guesses(deep):
    engine = Engine(deep, drafters="lookahead(window=8)", draft_tokens=4)
    metrics = engine.generate("the", Sampling(max_tokens=200, min_tokens=200)).metrics
    ((source, counts),) = metrics.drafters["lookahead"].sources.items()
    assert source == "window" and 0 < counts.accepted < counts.drafted and metrics.extra_rows


def test_observed_text_feeds_lookaheads_pool(deep):
    Engine(deep, drafters=(drafter := Lookahead(ngram=4))).observe([5, 6, 7, 8, 9])
    assert (drafter.predict([1, 5]), drafter.predict([40])) == ([6, 7, 8], [])


def test_an_early_exits_layers_are_not_run_again(deep, monkeypatch):
    engine, rows = Engine(deep, drafters="self(exits=4,confidence=0)", draft_tokens=1), []
    run = Programs.run

    def counted(programs, work, stages, *others):
        rows.extend(slot for _, slots in work for slot in slots if 1 in stages)
        return run(programs, work, stages, *others)

    monkeypatch.setattr(Programs, "run", counted)
    metrics = engine.generate([7], Sampling(max_tokens=40, min_tokens=40)).metrics
    assert len(rows) == 1 + metrics.steps + metrics.drafted
    assert metrics.drafters["self(exits=4,confidence=0.0)"].hit_rate_by_source == {"layer 4": 1}


def test_a_drafter_that_is_an_empty_container_keeps_its_abilities(deep):
    class Collector(Drafter, list):
        __hash__ = object.__hash__

        def guess(self, text, path):
            return []

        def review(self, text, review):
            self.append(review)

    Engine(deep, drafters=[collector := Collector()]).generate("a", FREE)
    assert len(collector) == FREE.max_tokens


def test_a_drafter_with_half_of_an_ability_is_told_so(deep, caplog):
    class Half(Drafter):
        def extra_rows(self, text):
            return None

    Engine(deep, drafters=Half())
    assert "all or none of extra_rows and review_extra_rows" in caplog.text
