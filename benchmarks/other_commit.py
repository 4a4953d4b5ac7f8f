"""Another commit of ours, built apart and run in a process of its own.

As a command, it checks that seeded requests get the same tokens and logprobs there as here.
"""

import json
import os
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

from benchmarks.setting import encoded_prompts, parser
from outrider import Engine, Sampling
from outrider.bench.comparison import Answer, Mode

ROOT = Path(__file__).parents[1]

# It uses only the released interface, so that every commit can run it.
_SERVER = """
import json, sys
from outrider import Engine, Sampling

engine = Engine(**json.loads(sys.argv[1]))
for line in sys.stdin:
    prompt, options, drafters, cold = json.loads(line)
    engine.forget(prefixes=cold)
    result = engine.generate(prompt, Sampling(**options), drafters=drafters)
    times = result.metrics.seconds_to_first_token, result.metrics.decode_seconds
    print(json.dumps([result.tokens, repr(result.logprobs), *times]), flush=True)
"""


def python_at(revision: str) -> tuple[list[str], dict[str, str]]:
    """Build a commit, once. Return the command and environment of a Python that imports it."""
    commit = subprocess.check_output(["git", "rev-parse", revision], cwd=ROOT, text=True).strip()
    if not (folder := ROOT / "build/commits" / commit).exists():
        with tempfile.TemporaryDirectory() as source:
            archive = subprocess.check_output(["git", "archive", commit], cwd=ROOT)
            subprocess.run(["tar", "x", "-C", source], input=archive, check=True)
            install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps"]
            subprocess.run([*install, "--target", folder, source], check=True)
    # With -S, the editable install of this checkout is not seen.
    path = os.pathsep.join([str(folder), sysconfig.get_path("purelib")])
    return [sys.executable, "-S"], os.environ | {"PYTHONPATH": path}


class OtherCommit:
    def __init__(self, revision: str, **engine_arguments) -> None:
        python, environment = python_at(revision)
        # Its own cache, as one commit removes the weight files of an earlier layout.
        built = Path(environment["PYTHONPATH"].split(os.pathsep)[0])
        environment["OUTRIDER_CACHE"] = str(built / "cache")
        self._process = subprocess.Popen(
            [*python, "-c", _SERVER, json.dumps(engine_arguments, default=str)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env=environment,
        )

    def __enter__(self) -> "OtherCommit":
        return self

    def __exit__(self, *_: object) -> None:
        self._process.communicate()

    def generate(self, prompt: list[int], options: dict, drafters: str, cold: bool = True) -> list:
        """Return the tokens, the logprobs as text, and the seconds before and after the first."""
        print(json.dumps([prompt, options, drafters, cold]), file=self._process.stdin, flush=True)
        return json.loads(self._process.stdout.readline())

    def mode(self, drafters: str, max_tokens: int, cold: bool = True) -> Mode:
        def answer(prompt: list[int]) -> Answer:
            options = {"temperature": 0, "max_tokens": max_tokens}
            tokens, _, first, decoding = self.generate(prompt, options, drafters, cold)
            return Answer(tokens, first if cold else None, decoding)

        return answer


def main() -> None:
    flags = parser(__doc__, prompts=True)
    flags.add_argument("commit")
    flags.add_argument("--weights", default="q8")
    args = flags.parse_args()
    arguments = {"target": args.model, "weights": args.weights, "threads": args.threads}
    engine, other = Engine(**arguments), OtherCommit(args.commit, **arguments)
    prompts = [tokens for _, tokens in encoded_prompts(engine, args)]
    options = [
        {
            "temperature": seed % 3 / 2,
            "top_p": 0.95,
            "seed": seed,
            "logprobs": 3,
            "max_tokens": args.max_tokens,
        }
        for seed in range(len(prompts))
    ]
    ours, same = engine.generate_many(prompts, [Sampling(**each) for each in options]), 0
    for prompt, each, result in zip(prompts, options, ours, strict=True):
        same += other.generate(prompt, each, "auto")[:2] == [result.tokens, repr(result.logprobs)]
    print(f"{same} of {len(prompts)} requests have the tokens and logprobs of {args.commit}.")
    sys.exit(same < len(prompts))


if __name__ == "__main__":
    main()
