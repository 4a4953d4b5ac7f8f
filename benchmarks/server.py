"""Decode speed through the server against `Engine.stream`, and guessing under a JSON schema."""

import time

from benchmarks.setting import encoded_prompts, parser
from outrider import Engine, Sampling
from outrider.bench.comparison import Answer, Comparison, engine_mode, interleave, markdown
from tests.serving import serving

NOTES = [
    "Marta Kowalczyk, 34, is a marine biologist in Gdansk. Write to marta.k@example.org.",
    "Our new plumber is called Idris Okafor (idris@example.com). He is 51 and lives in Leeds.",
    "At 27, Hana Suzuki of Sapporo works as a pastry chef; her address is hana.s@example.net.",
    "Contact: Paulo Ferreira, architect, Porto, aged 45, paulo.ferreira@example.org",
]
FIELDS = {"name": "string", "age": "integer", "job": "string", "city": "string", "email": "string"}
SCHEMA = {
    "type": "object",
    "properties": {name: {"type": kind} for name, kind in FIELDS.items()},
    "required": list(FIELDS),
    "additionalProperties": False,
}


def timed(chunks, tokens_of) -> Answer:
    arrivals = [(time.perf_counter(), chunk) for chunk in chunks]
    return Answer(tokens_of(arrivals[-1][1]), None, arrivals[-1][0] - arrivals[0][0])


def through_the_server(engine: Engine, args) -> None:
    """Both decode plainly, as two planners would choose different guesses."""
    sampling = Sampling(temperature=0, max_tokens=args.max_tokens)

    def direct(prompt):
        stream = engine.stream(prompt, sampling, drafters="none")
        return timed(stream, lambda _: [0] * len(stream.result().tokens))

    def served(prompt):
        options = {"temperature": 0, "max_tokens": args.max_tokens, "stream": True}
        chunks = server.client.completions.create(
            model="m", prompt=prompt, stream_options={"include_usage": True}, **options
        )
        return timed(chunks, lambda last: [0] * last.usage.completion_tokens)

    with serving(args.model, "--threads", args.threads, "--drafters", "none") as server:
        prompts = encoded_prompts(engine, args)
        speed = Comparison(list(interleave({"direct": direct, "served": served}, prompts))).speed
    print(f"Through the server: {speed('served') / speed('direct'):.2f}x Engine.stream", flush=True)


def extraction(engine: Engine, args) -> None:
    sampling = Sampling(temperature=0, max_tokens=args.max_tokens, response_format=SCHEMA)
    questions = [f"Extract the person's details as JSON.\n\n{note}" for note in NOTES]
    prompts = [("json", engine.encode([{"role": "user", "content": q}])) for q in questions]
    modes = {name: engine_mode(engine, name, sampling, name == "none") for name in ("none", "auto")}
    modes["auto"](engine.encode([{"role": "user", "content": "Make up a person."}]))
    print(markdown(Comparison(list(interleave(modes, prompts))).table(lambda _: "none")))


if __name__ == "__main__":
    arguments = parser(__doc__, prompts=True).parse_args()
    loaded = Engine(arguments.model, threads=arguments.threads)
    through_the_server(loaded, arguments)
    extraction(loaded, arguments)
