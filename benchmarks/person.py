"""A person in a chat: the time from Enter to the first token, with and without reading ahead.

The person pastes a text, types a question at 60 words a minute, reads the answer at 240, and types
a second question. The same turns are then sent at Enter alone, to Outrider and to Ollama.
"""

import contextlib
import random
import statistics
import time
from pathlib import Path

from benchmarks.gguf_files import gguf_file
from benchmarks.ollama_peer import ollama_mode
from benchmarks.setting import DATE, parser, real_text
from outrider import Engine, Model, Result, Sampling
from outrider.tables import markdown

PASTED_TOKENS, SECONDS_A_WORD, READ_A_SECOND, PAUSE = 1500, 1.0, 4, 0.3
OLLAMAS_ANSWER = 64  # tokens at most; only its first is timed
QUESTIONS = [
    "I do not know this part of Python well. Could you tell me in a few plain sentences what "
    "the text above is mainly about?",
    "Thanks. What should I remember most?",
]


def pasted(engine: Engine, number: int) -> str:
    """Each round has another text, as Ollama cannot be told to forget."""
    tokens = engine.encode(real_text())[number * 500 :][:PASTED_TOKENS]
    return b"".join(map(engine.bytes_of, tokens)).decode(errors="ignore") + "\n\n"


def typing(engine: Engine, chat: list[dict], begun: str, question: str) -> None:
    """Tell the engine of the draft as often as `outrider chat` does, until the last key."""
    start, seconds = time.perf_counter(), SECONDS_A_WORD * len(question.split())
    while (share := (time.perf_counter() - start) / seconds) < 1:
        draft = begun + question[: int(share * len(question))]
        engine.prefill([*chat, {"role": "user", "content": draft}])
        time.sleep(min(PAUSE, seconds * (1 - share)))


def answer(engine: Engine, chat: list[dict], sampling: Sampling, **options) -> tuple[float, Result]:
    enter = time.perf_counter()
    stream = engine.stream(chat, sampling, **options)
    next(stream)
    return time.perf_counter() - enter, stream.result()


def conversation(engine: Engine, text: str, sampling: Sampling, ollama) -> list[dict[str, float]]:
    chat, turns, chats, results = [], [], [], []
    engine.forget()
    for begun, question in zip((text, ""), QUESTIONS, strict=True):
        if results:
            time.sleep(len(results[-1].content.split()) / READ_A_SECOND)
        typing(engine, chat, begun, question)
        chats.append([*chat, {"role": "user", "content": begun + question}])
        seconds, result = answer(engine, chats[-1], sampling)
        turns.append({"reading ahead": seconds})
        results.append(result)
        chat = [*chats[-1], result.message]
    engine.forget()
    for turn, chat, expected in zip(turns, chats, results, strict=True):
        turn["at Enter"], result = answer(engine, chat, sampling, read_ahead=False)
        assert result.tokens == expected.tokens, "the text differs"
    for turn, chat in zip(turns, chats, strict=True) if ollama else ():
        turn["Ollama, at Enter"] = ollama(engine.encode(chat)).seconds_to_first_token
    return turns


def person(engine: Engine, file: Path, args) -> None:
    sampling = Sampling(temperature=0, max_tokens=args.max_tokens)
    with contextlib.ExitStack() as running:
        given = file, engine.tokenizer, args.threads, 4096, min(args.max_tokens, OLLAMAS_ANSWER)
        ollama = args.ollama and running.enter_context(ollama_mode(args.ollama, *given))
        if ollama:
            ollama(engine.encode([{"role": "user", "content": "Say hello."}]))
        rounds = [
            conversation(engine, pasted(engine, n), sampling, ollama) for n in range(args.rounds)
        ]
    rows = [["first token, s", *rounds[0][0], "against at Enter"]]
    for number, name in enumerate(("after the paste", "the next turn")):
        medians = {
            mode: statistics.median(r[number][mode] for r in rounds) for mode in rounds[0][0]
        }
        ratio = medians["reading ahead"] / medians["at Enter"]
        rows.append([name, *(f"{each:.2f}" for each in medians.values()), f"{ratio:.3f}x"])
    print(markdown(rows), "\nThe texts are the same.", flush=True)


def interruption(engine: Engine, file: Path, args) -> None:
    """A short request comes at a random moment, in turn to an idle engine and to one that reads."""
    chance, waits, short = random.Random(0), {False: [], True: []}, Sampling(max_tokens=1)
    plain = engine.generate("Count:", Sampling(max_tokens=40, min_tokens=40), drafters="none")
    one_pass = 1 / plain.metrics.decode_tokens_per_second
    for number in range(40):
        engine.forget()
        if is_reading := bool(number % 2):
            engine.prefill(pasted(engine, 0))
        time.sleep(chance.uniform(0.3, 1.5) if is_reading else 0.05)
        waits[is_reading].append(answer(engine, "Hi there", short)[0])
    later = [(wait - statistics.median(waits[False])) / one_pass for wait in waits[True]]
    print(
        f"Beside reading ahead, the first token is later by {statistics.median(later):.1f} plain "
        f"passes in the median, and by {max(later):.1f} at most."
    )


def idle(engine: Engine, file: Path, args) -> None:
    engine.forget()
    engine.prefill("Nothing follows this.").wait()
    time.sleep(0.1)
    before = time.process_time()
    time.sleep(3)
    print(
        f"With nothing left to read: {1e3 * (time.process_time() - before):.1f} ms of CPU in 3 s."
    )


if __name__ == "__main__":
    measures = {"person": person, "interruption": interruption, "idle": idle}
    flags = parser(__doc__)
    flags.add_argument("--weights", default="Q4_K_M")
    flags.add_argument("--rounds", type=int, default=3)
    flags.add_argument("--max-tokens", type=int, default=64)
    flags.add_argument("--think", action="store_true")
    flags.add_argument("--ollama", type=Path, help="also this Ollama program")
    flags.add_argument("--measures", nargs="+", choices=measures, default=list(measures))
    arguments = flags.parse_args()
    path = gguf_file(arguments.model, arguments.weights)
    model = Model(path, think=arguments.think or None, date=DATE)
    with Engine(model, threads=arguments.threads) as opened:
        opened.generate("Say hello.", Sampling(max_tokens=32, min_tokens=32))
        for measure in arguments.measures:
            measures[measure](opened, path, arguments)
