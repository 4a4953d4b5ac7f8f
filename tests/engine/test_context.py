import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from outrider import Engine, OutriderError, Sampling
from tests.sweeps import quick_and_full

SAMPLING = Sampling(temperature=0.9, seed=3, max_tokens=9, logprobs=1)
OPERATIONS = ["append", "generate", "checkpoint", "restore", "rewind", "fork", "interrupt"]


@quick_and_full("examples", 15, 40)
def test_any_series_of_operations_continues_as_a_fresh_run_does(target, draft, plain, examples):
    engine = Engine(target, drafters=f"lookup,model:{draft}", draft_tokens=4)

    @settings(max_examples=examples)
    @given(st.lists(st.tuples(st.sampled_from(OPERATIONS), st.integers(2, 300)), max_size=11))
    def check(operations):
        context, mirror = engine.context([5, 6]), [5, 6]
        saved, left_behind = [(context.checkpoint(), [5, 6])], []
        for operation, number in operations:
            if operation == "append":
                context.append([number] * (number % 20))
                mirror = mirror + [number] * (number % 20)
            elif operation == "generate":
                mirror = mirror + context.generate(SAMPLING).tokens
            elif operation == "interrupt":
                mirror = mirror + next(context.stream(SAMPLING)).tokens
            elif operation == "checkpoint":
                saved.append((context.checkpoint(), mirror))
            elif operation == "restore":
                checkpoint, mirror = saved[number % len(saved)]
                context.restore(checkpoint)
            elif operation == "rewind":
                mirror = mirror[: 1 + number % len(mirror)]
                context.rewind(len(mirror))
            else:
                left_behind.append((context, mirror))
                context = context.fork()
                saved = [(context.checkpoint(), mirror)]
        for each, tokens in [*left_behind, (context, mirror)]:
            assert each.tokens == tokens
            plain.forget()
            assert each.generate(SAMPLING).logprobs == plain.generate(tokens, SAMPLING).logprobs

    check()
    assert 0 < engine.metrics.accepted < engine.metrics.drafted
    assert engine.metrics.cached_tokens > engine.metrics.prompt_tokens / 2


@pytest.mark.parametrize("answer", ["Yes", "Yes<|end|>"])
def test_appended_messages_continue_the_conversation(plain, answer):
    turns = [("user", "Hi"), ("assistant", "Yes"), ("user", "Why?")]
    messages = [{"role": role, "content": content} for role, content in turns]
    context = plain.context(messages[:1])
    context.append(answer)
    context.append(messages[2:])
    assert context.tokens == plain.encode(messages)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda context: context.restore(context.fork().checkpoint()), "not from this context"),
        (lambda context: context.restore(3), "not from this context"),
        (lambda context: context.rewind(4), "from 0 to 3"),
        (lambda context: context.rewind(-1), "from 0 to 3"),
        (lambda context: context.append([5] * 300), "holds 256"),
        (lambda context: context.append([9999]), "token id"),
    ],
)
def test_a_mistake_is_named_and_changes_nothing(plain, mistake, message):
    context = plain.context([5, 6, 7])
    with pytest.raises(OutriderError, match=message):
        mistake(context)
    assert context.generate(SAMPLING).tokens == plain.generate([5, 6, 7], SAMPLING).tokens
