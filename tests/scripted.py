"""A model that writes what a test tells it to, wherever its options and its grammar allow that."""

import asyncio
import contextlib
import json
import threading
import time
from collections import deque

import numpy as np
import tokenizers

from outrider.sampling.logits import ArrayRow
from outrider.sampling.sampler import Sampler

STOP = "<|stop|>"
SPECIAL = [
    *("<|turn|>", STOP, "<think>", "</think>", "<tool_call>", "</tool_call>", "<|other|>"),
    *(
        "<|channel>",
        "<channel|>",
        "<|tool_call>",
        "<tool_call|>",
        '<|"|>',
        "[TOOL_CALLS]",
        "[ARGS]",
        "[CALL_ID]",
    ),
    *("[THINK]", "[/THINK]", "<|channel|>", "<|message|>", "<|end|>", "<|start|>", "<|constrain|>"),
    *("<|eom|>", "<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),
]


def template(told="<tool_call>", thinks="<think>", opening=""):
    """It writes tools with the text `told`, and past calls and results as JSON."""
    return (
        f"{{# {thinks} #}}"
        f"{{% if tools %}}{{{{ tools | tojson }}}} Write {{{{ {json.dumps(told)} }}}} {{% endif %}}"
        "{% for m in messages %}<|turn|>{{ m.role }}: {{ m.content }}"
        f"{{{{ m.tool_calls | tojson if m.tool_calls }}}}{STOP}{{% endfor %}}"
        f"{{% if add_generation_prompt %}}<|turn|>assistant: {opening}{{% endif %}}"
    )


def save_model(folder, context=4096):
    """Its tokens are bytes, and the marks of every family."""
    from tests import tiny  # only here, so that a scripted command starts without torch

    pieces = [*SPECIAL, *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
    vocabulary = {piece: token for token, piece in enumerate(pieces)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL)
    tiny.save(tiny.random_llama(max_position_embeddings=context), folder, tokenizer)
    tiny.edit_json(folder / "tokenizer_config.json", eos_token=STOP, chat_template=template())
    return folder


class Script:
    """Each request takes the next text, or list of tokens. `prompts` has what each one read.

    Set `answer` to a function of the prompt where the order of the requests is not known.
    """

    def __init__(self, engine, monkeypatch):
        self._texts, self.prompts = deque(), []
        self.answer = lambda prompt: self._texts.popleft() if self._texts else None
        start, process = Sampler.__init__, Sampler.process

        def starting(sampler, options, seed, prompt, *others):
            start(sampler, options, seed, prompt, *others)
            self.prompts.append(b"".join(map(engine.tokenizer.spelt_bytes, prompt)).decode())
            script = self.answer(self.prompts[-1])
            tokens = [] if script is None else [*engine.encode(script), *engine.encode(STOP)]
            sampler.script = iter(tokens)

        def preferring(sampler, row):
            if (token := next(sampler.script, None)) is not None:
                row = ArrayRow(row.take(np.arange(len(row))))
                row.values[token] += 1000
            return process(sampler, row)

        monkeypatch.setattr(Sampler, "__init__", starting)
        monkeypatch.setattr(Sampler, "process", preferring)

    def __call__(self, *texts):
        self._texts.extend(texts)


@contextlib.contextmanager
def served_here(models, settings=None):
    """Serve from a thread of this process, so that a script reaches it. Yield the address."""
    import uvicorn  # only here, so that a scripted command starts without the server

    from outrider.server.app import Settings, make_app
    from outrider.server.models import Models
    from outrider.server.process import bound_socket

    models = models if isinstance(models, Models) else Models.of(models, ["m"])
    app = make_app(models, settings or Settings(32, ["sesame"]))
    server = uvicorn.Server(uvicorn.Config(app, lifespan="off", log_level="warning"))
    done = threading.Event()
    server.main_loop = lambda: asyncio.to_thread(done.wait)  # its own looks only every 0.1 s
    with bound_socket("127.0.0.1", 0) as listener:
        thread = threading.Thread(target=server.run, args=[[listener]], daemon=True)
        address = f"http://127.0.0.1:{listener.getsockname()[1]}"
        thread.start()
        while not server.started:
            time.sleep(0.005)
        try:
            yield address
        finally:
            done.set()
            thread.join()
