"""The command or code that runs the chosen pair in another engine."""

import enum
import json
import shlex
from typing import NamedTuple

from outrider.architectures import architecture_of
from outrider.architectures.drafters.protocol import flattened
from outrider.chat.tokenizer import ChatTokenizer
from outrider.errors import OutriderError
from outrider.models.checkpoint import Checkpoint
from outrider.models.model import Model
from outrider.models.weights import mtp_files
from outrider.pairing.automatic import chosen_source
from outrider.pairing.candidates import Candidate
from outrider.pairing.choices import stored_choice
from outrider.pairing.shipped import Shipped

_GUESSES = 4  # a start; unlike Outrider, these engines do not find the number themselves


class Peer(enum.StrEnum):
    LLAMA_CPP = "llama.cpp"
    VLLM = "vllm"
    SGLANG = "sglang"
    TRANSFORMERS = "transformers"


class _Method(NamedTuple):
    """What each engine calls a kind of drafter."""

    llama_cpp: str
    vllm: str
    sglang: str


_METHODS = {
    "model": _Method("draft-simple", "draft_model", "STANDALONE"),
    "mtp": _Method("draft-mtp", "mtp", "NEXTN"),
    "assistant": _Method("draft-mtp", "mtp", "NEXTN"),
    "eagle": _Method("draft-eagle3", "eagle3", "EAGLE3"),
    "dflash": _Method("draft-dflash", "dflash", "DFLASH"),
    "dspark": _Method("draft-dflash", "dspark", "DSPARK"),
}


def exported(peer: Peer, model: Model, pair: Candidate | None, offline: bool) -> str:
    target = Checkpoint.find(model, offline)
    tokenizer = ChatTokenizer.load(model, target, offline)
    refusals = []
    for each in [pair] if pair else _automatic(target, tokenizer, model, offline):
        try:
            if each.kind == "model":
                return _draft_model(peer, target, tokenizer, each, model, offline)
            return _learned(peer, target, each, model, offline)
        except OutriderError as error:
            refusals.append(error)
    raise refusals[0]


def _draft_model(
    peer: Peer,
    target: Checkpoint,
    tokenizer: ChatTokenizer,
    pair: Candidate,
    model: Model,
    offline: bool,
) -> str:
    draft_model = Model(pair.source, cache_dir=model.cache)
    draft = Checkpoint.find(draft_model, offline)
    draft_tokenizer = ChatTokenizer.load(draft_model, draft, offline)
    same = _same_ids(tokenizer, draft_tokenizer)
    padding = abs(_rows(target, tokenizer) - _rows(draft, draft_tokenizer))
    if obstacle := _obstacle(peer, same, padding, bool(target.gguf or draft.gguf)):
        raise OutriderError(f"{peer} cannot use {draft.name} for {target.name}: {obstacle}.")
    return _command(peer, target, draft, _METHODS["model"], _GUESSES, same_size=not padding)


def _automatic(
    target: Checkpoint, tokenizer: ChatTokenizer, model: Model, offline: bool
) -> list[Candidate]:
    """List the pairs to try. Other engines take one drafter, so a measured choice goes first."""
    choice, pairs = stored_choice(target, model), Shipped(target, model, offline).wanted()
    if choice and choice.draft:
        return [Candidate(choice.draft, choice.reason, choice.kind), *pairs]
    try:
        source, reason = chosen_source(target, tokenizer, model, offline)
    except OutriderError:
        if pairs:
            return pairs
        raise
    if source is None and not pairs:
        raise OutriderError(f"There is no pair to export: {reason}. Name one with --candidate.")
    return [*pairs, Candidate(source, reason)] if source else pairs


def _learned(peer: Peer, target: Checkpoint, pair: Candidate, model: Model, offline: bool) -> str:
    draft = Shipped(target, model, offline).files(pair) if pair.source else None
    if pair.kind == "mtp" and draft is None:
        if not mtp_files.comes_with_mtp(target, model.cache):
            raise OutriderError(f"{target.short_name} has no MTP layer of its own to export.")
        if target.gguf and not mtp_files.has_mtp(target):
            draft = mtp_files.own_mtp(target, model.cache)
    if obstacle := _obstacle_to_learned(peer, pair.kind, target, draft):
        raise OutriderError(f"{peer} cannot use {pair} for {target.name}: {obstacle}.")
    method, guesses = _METHODS[pair.kind], _GUESSES
    if draft and pair.kind == "dflash":
        config = flattened(draft.config)
        guesses = config.count("block_size") - 1
        method = _METHODS["dspark"] if config.get("markov_rank") else method
    return _command(peer, target, draft, method, guesses)


def _command(
    peer: Peer,
    target: Checkpoint,
    draft: Checkpoint | None,
    method: _Method,
    guesses: int,
    same_size: bool = True,
) -> str:
    if peer is Peer.LLAMA_CPP:
        return _llama_cpp(target, draft, method.llama_cpp, guesses)
    if peer is Peer.VLLM:
        return _vllm(target, draft, method.vllm, guesses)
    if peer is Peer.SGLANG:
        return _sglang(target, draft, method.sglang, guesses)
    assert draft is not None
    return _transformers(target.name, draft.name, same_size)


def _obstacle_to_learned(
    peer: Peer, kind: str, target: Checkpoint, draft: Checkpoint | None
) -> str | None:
    if kind == "mtp" and draft and not (draft.gguf and peer is Peer.LLAMA_CPP):
        return "it reads an MTP layer only as that was published with the model"
    if peer is Peer.TRANSFORMERS and kind != "assistant":
        return "of the learned drafters, its `assistant_model` is known to take only Gemma 4's"
    return _obstacle(peer, True, 0, bool(target.gguf))


def _vllm(target: Checkpoint, draft: Checkpoint | None, method: str, guesses: int) -> str:
    named = {"model": draft.name} if draft else {}
    config = json.dumps({"method": method, **named, "num_speculative_tokens": guesses})
    return shlex.join(["vllm", "serve", target.name, "--speculative-config", config])


def _sglang(target: Checkpoint, draft: Checkpoint | None, method: str, guesses: int) -> str:
    server = ["python", "-m", "sglang.launch_server", "--model-path", target.name]
    named = ["--speculative-draft-model-path", draft.name] if draft else []
    block = ["--speculative-num-draft-tokens", str(guesses + 1)]
    chain = ["--speculative-num-steps", str(guesses), "--speculative-eagle-topk", "1", *block]
    flags = {"DFLASH": block, "DSPARK": []}.get(method, chain)
    return shlex.join([*server, "--speculative-algorithm", method, *named, *flags])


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


def _llama_cpp(target: Checkpoint, draft: Checkpoint | None, method: str, guesses: int) -> str:
    commands, server = [], ["llama-server"]
    for role, flag, each in (("target", "-m", target), ("draft", "-md", draft)):
        if each is None:
            continue
        server += [flag, str(each.gguf.paths[0]) if each.gguf else f"{role}.gguf"]
        if each.gguf:
            continue
        if each is target or method == "draft-simple":
            commands.append(["outrider", "convert", each.name, server[-1]])
        else:  # llama.cpp's own script converts a learned drafter, with the target's config
            original = "ORIGINAL_TARGET_FOLDER" if target.gguf else str(target.folder)
            commands += [["hf", "download", each.name, "--local-dir", role]] if each.hub else []
            script = ["python", "convert_hf_to_gguf.py", role if each.hub else str(each.folder)]
            commands.append([*script, "--target-model-dir", original, "--outfile", server[-1]])
    commands.append([*server, "--spec-type", method, "--spec-draft-n-max", str(guesses)])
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
