"""The chosen pair, as another engine is told of it."""

import enum
import json
import shlex

from outrider.architectures import architecture_of
from outrider.chat.tokenizer import ChatTokenizer
from outrider.errors import OutriderError
from outrider.models.checkpoint import Checkpoint
from outrider.models.model import Model
from outrider.pairing.automatic import chosen_source

_GUESSES = 4  # a start; unlike Outrider, these engines do not find the number themselves


class Peer(enum.StrEnum):
    LLAMA_CPP = "llama.cpp"
    VLLM = "vllm"
    SGLANG = "sglang"
    TRANSFORMERS = "transformers"


def exported(peer: Peer, model: Model, source: str | None, offline: bool) -> str:
    target = Checkpoint.find(model, offline)
    tokenizer = ChatTokenizer.load(model, target, offline)
    if source is None:
        source, reason = chosen_source(target, tokenizer, model, offline)
        if source is None:
            raise OutriderError(f"There is no pair to export: {reason}. Name one with --candidate.")
    draft_model = Model(source, cache_dir=model.cache)
    draft = Checkpoint.find(draft_model, offline)
    draft_tokenizer = ChatTokenizer.load(draft_model, draft, offline)
    same = _same_ids(tokenizer, draft_tokenizer)
    padding = abs(_rows(target, tokenizer) - _rows(draft, draft_tokenizer))
    if obstacle := _obstacle(peer, same, padding, bool(target.gguf or draft.gguf)):
        raise OutriderError(f"{peer} cannot use {draft.name} for {target.name}: {obstacle}.")
    if peer is Peer.LLAMA_CPP:
        return _llama_cpp(target, draft)
    if peer is Peer.TRANSFORMERS:
        return _transformers(target.name, draft.name, not padding)
    if peer is Peer.VLLM:
        config = {"method": "draft_model", "model": draft.name, "num_speculative_tokens": _GUESSES}
        return shlex.join(
            ["vllm", "serve", target.name, "--speculative-config", json.dumps(config)]
        )
    return (
        f"python -m sglang.launch_server --model-path {shlex.quote(target.name)} "
        f"--speculative-algorithm STANDALONE "
        f"--speculative-draft-model-path {shlex.quote(draft.name)} "
        f"--speculative-num-steps {_GUESSES} --speculative-eagle-topk 1 "
        f"--speculative-num-draft-tokens {_GUESSES + 1}"
    )


def _rows(checkpoint: Checkpoint, tokenizer: ChatTokenizer) -> int:
    """Count the embedding's rows. A config may leave that to its family's default."""
    try:
        return architecture_of(checkpoint).vocab_size
    except OutriderError:
        return checkpoint.config.text_model().count("vocab_size", tokenizer.size)


def _same_ids(one: ChatTokenizer, other: ChatTokenizer) -> bool:
    return all(one.spelling(t) == other.spelling(t) for t in range(min(one.size, other.size)))


def _obstacle(peer: Peer, same: bool, padding: int, gguf: bool) -> str | None:
    if gguf and peer is not Peer.LLAMA_CPP:
        return "it pairs checkpoints, not GGUF files. Name the originals"
    if peer is Peer.TRANSFORMERS:
        return None if same or padding else "it takes two vocabularies of one size to be the same"
    if not same:
        return "it needs one vocabulary for both. Only transformers translates between two"
    if padding > (128 if peer is Peer.LLAMA_CPP else 0):
        return f"their embeddings differ by {padding:,} rows"
    return None


def _llama_cpp(target: Checkpoint, draft: Checkpoint) -> str:
    commands, files = [], []
    for role, each in (("target", target), ("draft", draft)):
        files.append(str(each.gguf.paths[0]) if each.gguf else f"{role}.gguf")
        commands += [] if each.gguf else [["outrider", "convert", each.name, files[-1]]]
    drafting = ["--spec-type", "draft-simple", "--spec-draft-n-max", str(_GUESSES)]
    commands.append(["llama-server", "-m", files[0], "-md", files[1], *drafting])
    return "\n".join(map(shlex.join, commands))


def _transformers(target: str, draft: str, same: bool) -> str:
    tokenizers = (
        f", tokenizer=tokenizer, assistant_tokenizer=AutoTokenizer.from_pretrained({draft!r})"
    )
    more = "" if same else tokenizers
    return f"""from transformers import AutoModelForCausalLM, AutoTokenizer

tokenizer = AutoTokenizer.from_pretrained({target!r})
model = AutoModelForCausalLM.from_pretrained({target!r})
assistant = AutoModelForCausalLM.from_pretrained({draft!r})
inputs = tokenizer("Once upon a time", return_tensors="pt")
output = model.generate(**inputs, max_new_tokens=32, assistant_model=assistant{more})
print(tokenizer.decode(output[0]))"""
