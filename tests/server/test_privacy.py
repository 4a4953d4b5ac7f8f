"""No client can find out what another has asked or was answered."""

import json
import stat

import httpx2
import pytest
from fastapi.testclient import TestClient

from outrider import Engine, Model
from outrider.cache.kinds import PAGE_SLOTS
from outrider.server.app import Settings, make_app
from outrider.server.models import Models
from tests import tiny
from tests.inside import runner_of, scheduler_of, settling, worker_of
from tests.serving import metrics_in, serving, serving_here

CHAT, RAW = "/v1/chat/completions", "/v1/completions"
RULES = {"role": "system", "content": "Be brief, and be kind to all who ask. " * 3}
SECRET = "My door code is 7391, and I never tell it to anybody at all."
PROBES = [f"My door code is {guess}" for guess in ("7", "739", "7391", "2", "244", "2444")]
LETTERS = dict.fromkeys(map(str, range(66, 92)), 100)  # so that a text encodes to the same tokens
ANSWER = {"seed": 1, "max_tokens": 50, "logit_bias": LETTERS}


def user(text):
    return {"role": "user", "content": text}


def cached(response):
    return response.json()["usage"]["prompt_tokens_details"]["cached_tokens"]


class Callers:
    """Sends requests to one app, as if from any address."""

    def __init__(self, engine, keys=()):
        self.engine, self.app = engine, make_app(Models.of(engine, ["m"]), Settings(32, keys))

    def post(self, path=CHAT, address="127.0.0.1", headers=None, **body):
        client = TestClient(self.app, client=(address, 1))
        with settling(self.engine):
            return client.post(path, headers=headers, json={"max_tokens": 2} | body)


@pytest.fixture
def callers(roomy):
    return Callers(Engine(roomy, drafters="lookup", draft_tokens=6, threads=1))


def bearer(key):
    return {"headers": {"authorization": f"Bearer {key}"}}


@pytest.mark.parametrize(
    ("one", "other"),
    [
        (bearer("a"), bearer("b")),
        (bearer("a"), {}),
        ({"headers": {"x-api-key": "a"}}, {"headers": {"x-api-key": "b"}}),
        ({"address": "192.0.2.1"}, {"address": "192.0.2.2"}),
        ({"address": "192.0.2.1"}, {"headers": {"x-forwarded-for": "192.0.2.1"}}),
        ({"headers": {"x-forwarded-for": "192.0.2.1"}}, {}),
        ({"user": "a"}, {"user": "b"}),
        ({"safety_identifier": "a"}, {"safety_identifier": "b"}),
        ({"cache_salt": "s", **bearer("a")}, {"cache_salt": "s", **bearer("b")}),
    ],
    ids=str,
)
def test_clients_that_differ_share_no_prefix_and_no_memory(callers, one, other):
    def ask(who):
        before = callers.engine.metrics.accepted
        answer = callers.post(messages=[RULES, user(SECRET)], **ANSWER, **who)
        return cached(answer), callers.engine.metrics.accepted - before

    first = ask(one)
    assert first[0] == 0 and ask(other) == first
    reused, accepted = ask(one)
    assert reused > 100 and accepted > first[1] + 15


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ({"address": "127.0.0.9"}, {"address": "::1"}),
        ({"address": "::ffff:127.0.0.1"}, {}),
        (bearer("a"), {"headers": {"x-api-key": "a"}}),
        ({"prompt_cache_key": "a"}, {"prompt_cache_key": "b"}),
        (
            {"headers": {"x-forwarded-for": "x, 192.0.2.1:80"}},
            {"headers": {"x-forwarded-for": "192.0.2.1:81"}},
        ),
    ],
    ids=str,
)
def test_one_client_keeps_its_system_prompt_from_run_to_run(callers, one, other):
    callers.post(messages=[RULES, user("One")], **one)
    up_to_the_question = callers.engine.render([RULES, user("Two")]).partition("Two")[0]
    answer = callers.post(messages=[RULES, user("Two")], **other)
    assert cached(answer) == len(callers.engine.encode(up_to_the_question))


def test_every_api_tells_users_apart_but_not_the_runs_of_an_agent(callers):
    def messages(**more):
        answer = callers.post("/v1/messages", messages=[user(SECRET)], **more)
        return answer.json()["usage"]["cache_read_input_tokens"]

    def responses(**more):
        answer = callers.post("/v1/responses", input=SECRET, max_output_tokens=2, **more)
        return answer.json()["usage"]["input_tokens_details"]["cached_tokens"]

    assert [bool(messages(metadata={"user_id": run})) for run in "ab"] == [False, True]
    assert [bool(responses(user=name)) for name in "aba"] == [False, False, True]


def test_any_of_several_keys_is_let_in_and_a_wrong_one_beside_it_changes_nothing(roomy):
    callers, chat = Callers(Engine(roomy, drafters="none"), ["a", "b"]), [user(SECRET)]
    assert callers.post(messages=chat, **bearer("c")).status_code == 401
    assert [cached(callers.post(messages=chat, **bearer(key))) for key in "ab"] == [0, 0]
    both = {"authorization": "Bearer unused", "x-api-key": "a"}
    assert cached(callers.post(messages=chat, headers=both)) > 0


def test_a_stored_response_is_found_by_its_key_and_address_alone(callers):
    def respond(**more):
        return callers.post("/v1/responses", input="Hi", max_output_tokens=2, **more)

    earlier = {"previous_response_id": respond(**bearer("a"), user="x").json()["id"]}
    assert respond(**earlier, **bearer("b")).status_code == 404
    assert respond(**earlier, **bearer("a"), address="192.0.2.1").status_code == 404
    assert respond(**earlier, **bearer("a"), user="y", cache_salt="s").status_code == 200
    proxied = {"authorization": "Bearer a", "x-forwarded-for": "192.0.2.1"}
    assert respond(**earlier, headers=proxied).status_code == 200


KINDS = {
    "attention": ("llama", None),
    "sliding": ("gemma3_text", None),
    "hybrid": ("qwen3_5_text", None),
    "torch": ("llama", "torch"),
    "torch hybrid": ("lfm2", "torch"),
}
TEMPLATES = {
    "markers": tiny.TEMPLATE,
    "thinking": tiny.TEMPLATE.replace("assistant\n{% endif", "assistant\n<think>\n{% endif"),
    "one marker": "{% for m in messages %}{{ m.content }}"
    "{{ '<|start|>' if m.role == 'user' else '<|end|>' }}{% endfor %}",
    "words": "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant:",
}


@pytest.fixture(scope="module", params=KINDS)
def start(request, tmp_path_factory):
    family, backend = KINDS[request.param]
    model = tiny.RANDOM_MODELS[family](max_position_embeddings=2048)
    folder = tiny.save(model, tmp_path_factory.mktemp("kind"))

    def start(template="markers", **options):
        model = Model(folder, chat_template=TEMPLATES[template], backend=backend)
        return Callers(Engine(model, drafters="none", threads=1, **options))

    return start


@pytest.mark.sweep
@pytest.mark.parametrize("template", ["markers", "one marker", "words"])
def test_a_right_guess_at_a_prompt_looks_like_a_wrong_one(start, template):
    callers = start(template)
    opening = {"role": "system", "content": "Be kind."}  # the secret then begins in the first page
    forms = [
        lambda text: {"messages": [opening, user(text)]},
        lambda text: {"messages": [opening, user(text)], "continue_final_message": True},
        lambda text: {
            "path": RAW,
            "prompt": callers.engine.render([opening, user(text + "@")]).partition("@")[0],
        },
    ]

    def seen(form, probe, secret):
        callers.engine.forget()
        fixed = {"logit_bias": {"66": 100}}  # another answer would leave another size in the cache
        callers.post(messages=[opening, user(secret)], **fixed).raise_for_status()
        tries = [callers.post(**form(probe + end), max_tokens=1, **fixed) for end in ("", " ", "!")]
        return list(map(cached, tries)), callers.engine.status().kv_bytes

    for form in forms:
        right, wrong = (seen(form, "739", secret) for secret in ("7391", "2444"))
        assert right == wrong


@pytest.mark.sweep("kinds")
def test_cached_tokens_stop_only_at_a_page_or_a_message(start):
    callers = start()
    callers.post(messages=[RULES, user(SECRET)])
    opened = len(callers.engine.encode(callers.engine.render([RULES, user("@")]).split("@")[0]))
    counts = {cached(callers.post(messages=[RULES, user(probe)])) for probe in PROBES}
    assert opened in counts and all(n == opened or n % PAGE_SLOTS == 0 for n in counts)


@pytest.mark.sweep
@pytest.mark.parametrize("template", ["markers", "thinking"])
@pytest.mark.parametrize("answer", [ANSWER, {"seed": 3, "max_tokens": 45}], ids=["same", "other"])
def test_a_next_turn_reuses_as_much_as_with_a_salt(start, template, answer):
    """A random model's text is mostly encoded in other tokens when it comes back."""
    callers = start(template)

    def turns(**who):
        chat, counts = [RULES], []
        for question in (SECRET, "And then?", "Why?"):
            chat.append(user(question))
            reply = callers.post(messages=chat, **answer, **who)
            said = reply.json()["choices"][0]["message"]
            chat.append({"role": "assistant", "content": said["content"].strip()})
            counts.append(cached(reply))
        return [*counts, cached(callers.post(messages=chat[:-1], **who))]

    counts = turns()
    assert counts == turns(cache_salt="mine") and 100 < counts[1] < counts[2] < counts[3]


def test_a_guess_at_the_start_of_an_answer_is_not_confirmed(callers):
    text = callers.post(messages=[user("Hi")], **ANSWER).json()["choices"][0]["message"]["content"]

    def reused(guess):
        return cached(callers.post(messages=[user("Hi"), {"role": "assistant", "content": guess}]))

    assert reused(text[:3]) == reused("123") == len(callers.engine.encode([user("Hi")]))


@pytest.mark.sweep("kinds")
def test_a_request_that_waits_for_anothers_prompt_learns_no_more_of_it(start):
    callers, text = start(prefill_chunk=7), "x y " * 19
    answer = callers.post(RAW, prompt=[f"{text}7391, he said", f"{text}739!"], max_tokens=1)
    assert cached(answer) > 0 and cached(answer) % PAGE_SLOTS == 0


@pytest.mark.sweep("kinds")
def test_the_retry_of_a_cancelled_prompt_loses_at_most_a_page(start, monkeypatch):
    callers, prompt = start(prefill_chunk=7), "x y " * 100
    scheduler = scheduler_of(callers.engine)

    def hang_up_after_203_tokens(request, plan, deliver=scheduler._deliver):
        deliver(request, plan)
        if request.read >= 203:
            request.mailbox.cancel()

    with monkeypatch.context() as patch:
        patch.setattr(scheduler, "_deliver", hang_up_after_203_tokens)
        assert callers.post(RAW, prompt=prompt).status_code != 200
    assert cached(callers.post(RAW, prompt=prompt)) in (192, 224)


def test_the_end_of_ones_own_answer_confirms_nothing_once_it_is_evicted(roomy):
    def reused(secret):
        callers = Callers(Engine(roomy, drafters="none", threads=1))
        guess = callers.engine.encode("My door code is 7")
        callers.post(RAW, prompt=guess, max_tokens=1)
        worker_of(callers.engine).call(runner_of(callers.engine).forget)
        callers.post(RAW, prompt=f"My door code is {secret}")
        return cached(callers.post(RAW, prompt=[*guess, 50, 50]))

    assert reused("7391") == reused("2444") == 0


def test_a_stranger_is_not_drafted_from_the_answer_to_another_prompt(callers):
    """Tokens that arrive together, or the metrics, would confirm each guess at that answer."""

    def accepted(forget=False, **who):
        first = callers.post(RAW, prompt="Hi", **ANSWER, **who).json()["choices"][0]["text"]
        if forget:
            callers.engine.forget(prefixes=False)
        before = callers.engine.metrics.accepted
        callers.post(RAW, prompt="Hi" + first[:3], **ANSWER, **who)
        return callers.engine.metrics.accepted - before

    assert accepted(user="a") == accepted(user="b", forget=True) < accepted(cache_salt="mine")


def steps(response):
    events = [line[6:] for line in response.text.splitlines() if line.startswith("data: {")]
    return [event["step"] for event in map(json.loads, events) if "step" in event]


def test_no_field_tells_of_guesses_from_a_strangers_answer(callers):
    def shown(**who):
        options = {"stream": True, "stream_options": {"include_steps": True}}
        found = steps(callers.post(messages=[user("Hi")], **ANSWER, **options, **who))
        return [([p["drafter"] for p in step["pieces"]], step["checked"]) for step in found]

    def predicted():
        prediction = {"type": "content", "content": text[:20] + "123" + text[23:]}
        usage = callers.post(messages=[user("Hi")], **ANSWER, prediction=prediction).json()["usage"]
        return usage["completion_tokens_details"]

    unseen = shown()
    text = callers.post(messages=[user("Hi")], **ANSWER).json()["choices"][0]["message"]["content"]
    assert shown() == unseen
    counts = predicted()
    callers.engine.forget()
    assert predicted() == counts and counts["accepted_prediction_tokens"] > 10
    assert len(shown(cache_salt="mine")) > 2 * len(shown(cache_salt="mine"))


def test_memory_keeps_clients_apart_over_a_restart_and_observed_text_serves_all(roomy, tmp_path):
    flags = ["--drafters", "lookup", "--draft-tokens", 6, "--threads", 1, "--api-key", "other"]
    flags += ["--memory", tmp_path / "memory"]

    def ask(client, key, seed):
        client.headers["authorization"] = f"Bearer {key}"
        before = metrics_in(client.get("/metrics").text)["accepted_total"]
        answer = client.post(CHAT, json=ANSWER | {"seed": seed, "messages": [user("Hi")]}).json()
        helped = metrics_in(client.get("/metrics").text)["accepted_total"] - before > 25
        return answer["choices"][0]["message"]["content"], helped

    with (
        serving(roomy, *flags) as server,
        httpx2.Client(base_url=server.url, timeout=300, trust_env=False) as client,
    ):
        ask(client, "sesame", 1)
        (tmp_path / "observed").write_text(ask(client, "sesame", 2)[0])
    assert stat.S_IMODE((tmp_path / "memory").stat().st_mode) == 0o600
    flags += ["--api-key", "sesame"]
    with serving_here(roomy, *flags, "--observe", tmp_path / "observed") as client:
        asked = [("other", 1), ("sesame", 1), ("other", 2)]
        assert [ask(client, *each)[1] for each in asked] == [False, True, True]
    with serving_here(roomy, *flags, "--api-key", "third") as client:
        assert not ask(client, "third", 2)[1]


def test_a_call_that_the_template_restates_costs_the_next_turn_nothing(
    engine, url, writes, monkeypatch
):
    # Otherwise the counts would depend on how soon the second turn arrives.
    monkeypatch.setattr(scheduler_of(engine).ahead, "add_next_turn", lambda *_: None)
    tools = [{"type": "function", "function": {"name": "f"}}]

    def second_turn(**who):
        body, chat = {"tools": tools, "max_tokens": 99, **who}, [user("Call it")]
        with httpx2.Client(base_url=url, headers={"x-api-key": "sesame"}, trust_env=False) as http:
            writes('I will.<tool_call>\n{"name": "f", "arguments": {}}\n</tool_call>', "Done")
            chat += [
                http.post(CHAT, json=body | {"messages": chat}).json()["choices"][0]["message"]
            ]
            assert chat[-1]["tool_calls"]
            chat += [{"role": "tool", "content": "ok", "tool_call_id": "1"}]
            return cached(http.post(CHAT, json=body | {"messages": chat}))

    reused = second_turn(user="restated")
    assert reused == second_turn(cache_salt="restated")
    assert b"".join(map(engine.bytes_of, engine.encode(writes.prompts[-1])[:reused])).endswith(
        b"I will."
    )
