"""The torch backend on a device: its tokens against `transformers`', and its speed beside that."""

import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, cast

import torch
import transformers

from outrider.convert.random_model import LLAMA_8B, write_tokenizer
from outrider.engine.engine import Engine
from outrider.models.model import Model
from outrider.runners.transformers.loading import wait_for
from outrider.runners.transformers.runner import TransformersRunner
from outrider.sampling.options import Sampling
from outrider.selftest.guessing import PROMPTS, SAMPLINGS, KnownAnswers, check_same
from outrider.selftest.report import Report
from outrider.speculation.runner import Feed

_TINY = {"vocab_size": 320, "hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2}
_TINY |= {"num_attention_heads": 4, "num_key_value_heads": 2}
_SMOLLM2_135M = {"vocab_size": 49_152, "hidden_size": 576, "intermediate_size": 1536}
_SMOLLM2_135M |= {"num_hidden_layers": 30, "num_attention_heads": 9, "num_key_value_heads": 3}
_LAYER_BYTES, _OTHER_BYTES = 440e6, 5e9  # of Llama-3.1-8B in bfloat16, with room to run it
_FIRST_TOKEN = 1000  # of the answer that is timed
_ROUNDS, _DEADLINE = 5, 80  # no round begins after so many seconds, unless it is compiling


def check_tokens(report: Report, folder: Path, device: torch.device) -> None:
    torch.manual_seed(0)
    module = _llama(_TINY | {"initializer_range": 0.1}, torch.float32, torch.device("cpu"))
    with _engine(module, folder, drafters="none") as on_host:
        sampled = on_host.generate(PROMPTS[1], SAMPLINGS[1]).tokens
    module.to(device)
    greedy = _generated(module, PROMPTS[0], len(sampled), repetition_penalty=1.5)
    with _engine(
        module, folder, drafters=KnownAnswers([greedy, sampled]), draft_tokens=7
    ) as engine:
        same = engine.generate(PROMPTS[0], SAMPLINGS[0]).tokens == greedy
        check_same(report, "Greedy in float32: the tokens of transformers", same, engine)
        same = engine.generate(PROMPTS[1], SAMPLINGS[1]).tokens == sampled
        report.check(same, "Sampled: the tokens of the host's sampler")
        both = [result.tokens for result in engine.generate_many(PROMPTS, SAMPLINGS)]
        report.check(both == [greedy, sampled], "The same in one batch, from the prefix cache")
        if device.type == "cuda":
            report.check(bool(_runner(engine).fixed_step), "Steps are captured as CUDA graphs")


def time_steps(report: Report, folder: Path, device: torch.device, compiles: bool) -> None:
    module, described = _counting_model(device)
    with _engine(module, folder) as engine:
        if fixed_step := _runner(engine).fixed_step:
            fixed_step.compiles_by_itself = False  # which would fall into the timings
            if compiles:
                fixed_step.compile()
        if device.type == "cuda":
            report.check(bool(fixed_step), "This model's steps are captured too")
        race = _Race(engine, module, 256 if device.type == "cuda" else 64, compiles)
        modes = {
            "none": lambda: race.ours("none", temperature=0),
            "none, sampled": lambda: race.ours("none", temperature=0.7, top_p=0.9),
            "auto": lambda: race.ours("auto", temperature=0),
            "transformers" + ", compiled" * compiles: race.transformers,
        }
        rounds = [[mode() for mode in modes.values()]]  # the first only warms up
        while len(rounds) < 2 or (
            len(rounds) <= _ROUNDS and (compiles or report.seconds < _DEADLINE)
        ):
            rounds.append([mode() for mode in modes.values()])
        steps = [statistics.median(seconds) for seconds in zip(*rounds[1:], strict=True)]
        passes = race.pass_seconds()
    report.show(
        f"{described} Half of the answer is in the prompt. Each figure is the median of "
        f"{len(rounds) - 1} rounds.\n"
    )
    speeds = [
        [n, f"{1 / s:.1f}", f"{steps[0] / s:.2f}x"] for n, s in zip(modes, steps, strict=True)
    ]
    report.table([["mode", "tokens per second", "against none"], *speeds])
    report.show("")
    costs = [[str(rows), f"{1000 * s:.2f}", f"{s / passes[1]:.2f}x"] for rows, s in passes.items()]
    report.table([["rows", "a pass, ms", "against 1 row"], *costs])
    if fixed_step:  # otherwise a pass's time holds Python's launching too
        report.show(f"\nOutside the device: {1 - passes[1] / steps[0]:.1%} of a plain step.")


class _Race:
    """The seconds for each token of one answer. Every other eighth of it is in the prompt."""

    def __init__(self, engine: Engine, module: Any, length: int, compiles: bool) -> None:
        self._engine, self._module = engine, module
        self._answer = list(range(_FIRST_TOKEN, _FIRST_TOKEN + length))
        copied = [token for n, token in enumerate(self._answer) if 8 * n // length % 2]
        self._prompt = [*copied, _FIRST_TOKEN - 1]
        self._options = {"cache_implementation": "static", "max_cache_len": 512} if compiles else {}

    def ours(self, drafters: str, **options: Any) -> float:
        self._engine.forget()
        sampling = Sampling(max_tokens=len(self._answer), **options)
        result = self._engine.generate(self._prompt, sampling, drafters=drafters)
        if result.tokens != self._answer:
            raise ValueError(f"the tokens with {drafters} are wrong")
        return result.metrics.decode_seconds / (len(self._answer) - 1)

    def transformers(self) -> float:
        def seconds(count: int) -> float:
            return self._timed(
                lambda: _generated(self._module, self._prompt, count, **self._options)
            )

        return (seconds(len(self._answer)) - seconds(1)) / (len(self._answer) - 1)

    def pass_seconds(self) -> dict[int, float]:
        """The device's own time for a binary tree of each size: passes are queued with no wait."""
        runner, queued = _runner(self._engine), len(self._answer) // 16
        state = runner.open([])
        runner.forward([Feed.chain(state, self._prompt)])
        state.commit(range(len(self._prompt)))

        def seconds(rows: int) -> float:
            def run() -> None:
                for _ in range(queued):
                    parents = [(row - 1) // 2 for row in range(rows)]
                    runner.forward([Feed(state, range(rows), parents, rows)])
                    state.commit([])

            return self._timed(run) / queued

        sizes = (1, 8, 16, 32, 64)
        rounds = [list(map(seconds, sizes)) for _ in range(4)][1:]
        state.close(share=False)
        return dict(zip(sizes, map(statistics.median, zip(*rounds, strict=True)), strict=True))

    def _timed(self, work: Callable[[], object]) -> float:
        wait_for(self._module.device)
        start = time.perf_counter()
        work()
        wait_for(self._module.device)
        return time.perf_counter() - start


def _counting_model(device: torch.device) -> tuple[Any, str]:
    """Its layers do all their work, but add so little that token n is always followed by n + 1."""
    if device.type == "cuda":
        free = torch.cuda.mem_get_info(device)[0]
        layers = max(1, min(32, int((free - _OTHER_BYTES) / _LAYER_BYTES)))
        module = _llama(LLAMA_8B | {"num_hidden_layers": layers}, torch.bfloat16, device)
        described = f"{layers} of Llama-3.1-8B's 32 layers in bfloat16, on "
        described += f"{torch.cuda.get_device_name(device)}."
    else:
        module = _llama(_SMOLLM2_135M, torch.float32, device)
        described = "SmolLM2-135M's shape in float32."
    with torch.no_grad():
        embeddings = module.get_input_embeddings().weight.normal_(0, 30)
        # Each right logit comes out near 40, so even a sampled answer is the same.
        module.lm_head.weight.copy_(embeddings.roll(1, 0) * (40 / 30 / embeddings.shape[1]))
    return module, described


def _llama(shape: dict[str, Any], dtype: torch.dtype, device: torch.device) -> Any:
    library: Any = transformers
    config = library.LlamaConfig(**shape, max_position_embeddings=8192, eos_token_id=None)
    with device:
        return library.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()


def _engine(module: Any, folder: Path, **options: Any) -> Engine:
    write_tokenizer(folder)
    return Engine(Model(module, tokenizer=folder, cache_dir=folder), offline=True, **options)


def _runner(engine: Engine) -> TransformersRunner:
    return cast(TransformersRunner, engine._parts.runner)


def _generated(module: Any, prompt: list[int], count: int, **options: Any) -> list[int]:
    ids = torch.tensor([prompt], device=module.device)
    found = module.generate(ids, attention_mask=ids >= 0, max_new_tokens=count, **options)
    return list(found[0, len(prompt) :].tolist())
