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


class _Pair(NamedTuple):
    target: Checkpoint
    draft: Checkpoint | None  # None for an MTP layer inside the target's own files
    method: _Method
    guesses: int = 4  # for each step; unlike Outrider, these engines need to be told
    same_size: bool = True  # whether the two models' embeddings have as many rows


class Export:
    def __init__(self, peer: Peer, model: Model, offline: bool) -> None:
        self._peer, self._model, self._offline = peer, model, offline
        self._target = Checkpoint.find(model, offline)
        self._tokenizer = ChatTokenizer.load(model, self._target, offline)

    def command(self, named: Candidate | None) -> str:
        """Without a candidate, take the first of `auto`'s drafters that the engine can use."""
        refusals = []
        for each in [named] if named else self._automatic():
            try:
                pair = self._with_model(each) if each.kind == "model" else self._with_learned(each)
                return _WRITERS[self._peer](pair)
            except OutriderError as error:
                refusals.append(error)
        raise refusals[0]

    def _automatic(self) -> list[Candidate]:
        """Other engines take one drafter, so a measured choice goes first."""
        target, model = self._target, self._model
        learned = Shipped(target, model, self._offline).wanted()
        if (choice := stored_choice(target, model)) and choice.winner:
            return [choice.winner, *learned]
        try:
            source, reason = chosen_source(target, self._tokenizer, model, self._offline)
        except OutriderError:
            if learned:
                return learned
            raise
        if source is None and not learned:
            raise OutriderError(f"There is no pair to export: {reason}. Name one with --candidate.")
        return [*learned, Candidate(source, reason)] if source else learned

    def _with_model(self, candidate: Candidate) -> _Pair:
        peer, target = self._peer, self._target
        draft_model = Model(candidate.source, cache_dir=self._model.cache)
        draft = Checkpoint.find(draft_model, self._offline)
        draft_tokenizer = ChatTokenizer.load(draft_model, draft, self._offline)
        same = _same_ids(self._tokenizer, draft_tokenizer)
        padding = abs(_rows(target, self._tokenizer) - _rows(draft, draft_tokenizer))
        if obstacle := _obstacle(peer, same, padding, bool(target.gguf or draft.gguf)):
            raise OutriderError(f"{peer} cannot use {draft.name} for {target.name}: {obstacle}.")
        return _Pair(target, draft, _METHODS["model"], same_size=not padding)

    def _with_learned(self, candidate: Candidate) -> _Pair:
        peer, target, cache = self._peer, self._target, self._model.cache
        draft = candidate.files(self._model, self._offline) if candidate.source else None
        if draft is None:
            if not mtp_files.comes_with_mtp(target, cache):
                raise OutriderError(f"{target.short_name} has no MTP layer of its own to export.")
            if target.gguf and not mtp_files.has_mtp(target):
                draft = mtp_files.own_mtp(target, cache)
        if obstacle := _obstacle_to_learned(peer, candidate.kind, target, draft):
            raise OutriderError(f"{peer} cannot use {candidate} for {target.name}: {obstacle}.")
        if draft and candidate.kind == "dflash":
            config = flattened(draft.config)
            method = _METHODS["dspark" if config.get("markov_rank") else "dflash"]
            return _Pair(target, draft, method, guesses=config.count("block_size") - 1)
        return _Pair(target, draft, _METHODS[candidate.kind])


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


def _obstacle_to_learned(
    peer: Peer, kind: str, target: Checkpoint, draft: Checkpoint | None
) -> str | None:
    if kind == "mtp" and draft and not (draft.gguf and peer is Peer.LLAMA_CPP):
        return "it reads an MTP layer only as that was published with the model"
    if peer is Peer.TRANSFORMERS and kind != "assistant":
        return "of the learned drafters, its `assistant_model` is known to take only Gemma 4's"
    return _obstacle(peer, same=True, padding=0, gguf=bool(target.gguf))


def _vllm(pair: _Pair) -> str:
    named = {"model": pair.draft.name} if pair.draft else {}
    config = {"method": pair.method.vllm, **named, "num_speculative_tokens": pair.guesses}
    server = ["vllm", "serve", pair.target.name]
    return shlex.join([*server, "--speculative-config", json.dumps(config)])


def _sglang(pair: _Pair) -> str:
    method, guesses = pair.method.sglang, pair.guesses
    server = ["python", "-m", "sglang.launch_server", "--model-path", pair.target.name]
    named = ["--speculative-draft-model-path", pair.draft.name] if pair.draft else []
    block = ["--speculative-num-draft-tokens", str(guesses + 1)]
    chain = ["--speculative-num-steps", str(guesses), "--speculative-eagle-topk", "1", *block]
    flags = {"DFLASH": block, "DSPARK": []}.get(method, chain)
    return shlex.join([*server, "--speculative-algorithm", method, *named, *flags])


def _llama_cpp(pair: _Pair) -> str:
    target, method = pair.target, pair.method.llama_cpp
    commands, server = [], ["llama-server"]
    for role, flag, each in (("target", "-m", target), ("draft", "-md", pair.draft)):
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
    commands.append([*server, "--spec-type", method, "--spec-draft-n-max", str(pair.guesses)])
    return "\n".join(map(shlex.join, commands))


def _transformers(pair: _Pair) -> str:
    assert pair.draft is not None
    target, draft = pair.target.name, pair.draft.name
    tokenizers = (
        f", tokenizer=tokenizer, assistant_tokenizer=AutoTokenizer.from_pretrained({draft!r})"
    )
    more = "" if pair.same_size else tokenizers
    return f"""from transformers import AutoModelForCausalLM, AutoTokenizer

tokenizer = AutoTokenizer.from_pretrained({target!r})
model = AutoModelForCausalLM.from_pretrained({target!r})
assistant = AutoModelForCausalLM.from_pretrained({draft!r})
inputs = tokenizer("Once upon a time", return_tensors="pt")
output = model.generate(**inputs, max_new_tokens=32, assistant_model=assistant{more})
print(tokenizer.decode(output[0]))"""


_WRITERS = {
    Peer.LLAMA_CPP: _llama_cpp,
    Peer.VLLM: _vllm,
    Peer.SGLANG: _sglang,
    Peer.TRANSFORMERS: _transformers,
}
