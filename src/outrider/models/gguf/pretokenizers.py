"""How text is cut into words before BPE. A GGUF file holds only a name for that.

Each name stands for some patterns, which are applied in turn: every match becomes a piece of its
own. The names are llama.cpp's, and the patterns are those of the models' own tokenizers. (llama.cpp
approximates some, so it can differ on capitals outside ASCII.) Names that serve only architectures
that we lack, or models that write no text, are left out: afmoe, chameleon, kimi-k2, mmbert, soprano
and whitespace.
"""

from typing import NamedTuple

_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"  # such as the space before a word
_WORD = _LEAD + r"\p{L}+"
_DIGIT, _DIGITS, _THREE_DIGITS = r"\p{N}", r"\p{N}+", r"\p{N}{1,3}"
_SYMBOLS = r" ?[^\s\p{L}\p{N}]+[\r\n]*"
_SYMBOLS_AND_SLASHES = r" ?[^\s\p{L}\p{N}]+[\r\n/]*"
_SPACES = r"\s+(?!\S)|\s+"
_BLANKS = r"\s*[\r\n]+|" + _SPACES
_LINES = r"[^\n]+|[\n]+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_KANJI_AND_KANA = r"[\x{4e00}-\x{9fa5}\x{3040}-\x{30ff}]+"
_EASTERN_SCRIPTS = r"[\x{800}-\x{9fa5}\x{ac00}-\x{d7ff}]+"
_ASCII_PUNCTUATION = r"[!-/:-@\[-`{-~]"


def _any(*alternatives: str) -> str:
    return "|".join(alternatives)


def _gpt4(numbers: str, word: str = _WORD, symbols: str = _SYMBOLS, blanks: str = _BLANKS) -> str:
    return _any(_CONTRACTION, word, numbers, symbols, blanks)


def _cased_words(ending: str = "") -> str:
    """A capital letter after a small one begins a new word."""
    return _any(f"{_LEAD}{_UPPER}*{_LOWER}+{ending}", f"{_LEAD}{_UPPER}+{_LOWER}*{ending}")


def _deepseek(symbols: str, blanks: str) -> str:
    word = r"[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"
    return _any(_ASCII_PUNCTUATION + "[A-Za-z]+", word, symbols, blanks)


GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|" + _SPACES
_LLAMA3, _QWEN2 = _gpt4(_THREE_DIGITS), _gpt4(_DIGIT)
_CONTRACTED = _cased_words(f"{_CONTRACTION}?")
_GPT4O = _any(_CONTRACTED, _THREE_DIGITS, _SYMBOLS_AND_SLASHES, _BLANKS)
_DEEPSEEK3 = _deepseek(r" ?[\p{P}\p{S}]+[\r\n]*", _BLANKS)
_BLOOM = r" ?[^(\s|.,!?\x{2026}\x{3002}\x{ff0c}\x{3001}\x{964}\x{6d4}\x{60c})]+"
_DEEPSEEK_LETTERS = (  # cased letters, but for some scripts that its authors left out
    r"\s?[\p{Lu}\p{Ll}\p{Lt}&&[^\x{560}-\x{588}\x{10c7}-\x{10ff}\x{1c80}-\x{1c8a}\x{2d00}-\x{2d2d}"
    r"\x{a790}-\x{a7ff}\x{ab30}-\x{ab68}\x{10570}-\x{105bc}\x{10d50}-\x{10d85}\x{16e40}-\x{1dfff}]]+"
)
_DEEPSEEK_SYMBOLS = (
    r"\s?[!-/:-~\x{ff01}-\x{ff0f}\x{ff1a}-\x{ff5e}\x{2018}-\x{201f}\x{3000}-\x{3002}]+"
)
_YOUTU_SCRIPTS = _any(
    r"[\x{ac00}-\x{d7a3}\x{3131}-\x{318e}]+",
    r"[\x{ff01}\x{2026}\x{201c}\x{201d}\x{2018}\x{2019}\x{2014}\x{ff1a}\x{ff1b}\x{ff0c}"
    r"\x{3001}-\x{303f}\x{fe30}-\x{fe4f}]+",
    r"[\x{3105}-\x{312f}]+",
    _KANJI_AND_KANA,
)
_FROM_THE_RIGHT = r"\p{N}{1,3}(?=(?:\p{N}{3})*(?!\p{N}))|\p{N}{1,2}"  # digits, in threes
_SPACES_IN_POWERS_OF_TWO = _any(*(rf"\s{{{2**n}}}(?!\S)" for n in range(9, 1, -1)))


class PreTokenizer(NamedTuple):
    patterns: tuple[str, ...]
    whole_words: bool = False  # a word that is a token is taken whole, whatever the merges say
    adds_bos: bool = False  # unless the file says otherwise
    byte_level: bool = True  # otherwise pieces are characters, with a sign for the space


def _named(names: str, *patterns: str, **options: bool) -> dict[str, PreTokenizer]:
    return dict.fromkeys(names.split(), PreTokenizer(patterns, **options))


_TEKKEN = _any(_cased_words(), _DIGIT, _SYMBOLS_AND_SLASHES, _BLANKS)

# Where several names mean the same, `convert` writes the first.
PRE_TOKENIZERS = {
    **_named(
        "gpt-2 phi-2 mpt olmo jais trillion granite-docling gigachat a.x-4.0 mellum exaone4 "
        "modern-bert roberta-bpe jina-es jina-de jina-v1-en jina-v2-es jina-v2-de jina-v2-code",
        GPT2,
    ),
    **_named("smollm starcoder refact command-r codeshell exaone minerva-7b mellum2", _DIGIT, GPT2),
    **_named(
        "llama-bpe llama3 llama-v3 falcon3 falcon-h1 midm-2.0 jina-v5-nano lfm2",
        _LLAMA3,
        whole_words=True,
        adds_bos=True,
    ),
    **_named("dbrx smaug-bpe chatglm-bpe", _LLAMA3),
    **_named("glm4 glm5", _LLAMA3, whole_words=True),
    **_named(
        "qwen2 deepseek-r1-qwen kormo f2llmv2 domyn-edge megrez stablelm2 hunyuan "
        "solar-open grok-2",
        _QWEN2,
    ),
    **_named("qwen35", _gpt4(_DIGIT, _LEAD + r"[\p{L}\p{M}]+", r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*")),
    **_named("tekken pixtral nemotron-3.5-embed", _TEKKEN, whole_words=True, adds_bos=True),
    **_named(
        "tekken-num3",
        _any(_cased_words(), _FROM_THE_RIGHT, _SYMBOLS_AND_SLASHES, _BLANKS),
        whole_words=True,
        adds_bos=True,
    ),
    **_named("gpt-4o llama4 kanana2 talkie minimax-m2", _GPT4O),
    **_named("inkling2 granite-embed-multi-97m", _GPT4O, whole_words=True),
    **_named("tiny_aya cohere2moe", r"\d{1,3}(?=(?:\d{3})*\b)", _GPT4O),
    **_named(
        "deepseek-llm",
        *(r"[\r\n]", _DEEPSEEK_LETTERS, _DEEPSEEK_SYMBOLS, r"\s+\z", _EASTERN_SCRIPTS, _DIGITS),
    ),
    **_named("deepseek-coder", r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _EASTERN_SCRIPTS, _DIGIT),
    **_named(
        "deepseek-v3 hunyuan-dense joyai-llm hy_v4", _THREE_DIGITS, _KANJI_AND_KANA, _DEEPSEEK3
    ),
    **_named(
        "spark2_5",
        *(_THREE_DIGITS, _KANJI_AND_KANA),
        *(_deepseek(r" ?[\p{P}\p{S}]+", r"[\r\n]|" + _SPACES), _DIGIT),
    ),
    **_named(
        "flint",
        *(_THREE_DIGITS, _KANJI_AND_KANA, _any(_CONTRACTED, r" ?[\p{P}\p{S}]+[\r\n]*", _BLANKS)),
    ),
    **_named(
        "youtu",
        *(_YOUTU_SCRIPTS, _any(_CONTRACTED, _DIGIT, _SYMBOLS_AND_SLASHES, _BLANKS)),
        whole_words=True,
    ),
    **_named("falcon", r"[\p{P}$+<=>^~|`]+", GPT2, "[0-9]{3}"),
    **_named("default", r"[\p{P}$+<=>^~|]+", GPT2, _DIGITS, "[0-9]{3}"),
    **_named("bloom poro-chat gpt3-finnish", _BLOOM),
    **_named("viking", _BLOOM, _DIGIT),
    **_named(
        "jais-2",
        _gpt4(_THREE_DIGITS, blanks=rf"\s*[\r\n]+|{_SPACES_IN_POWERS_OF_TWO}|\s{{1,2}}(?!\S)|\s"),
    ),
    **_named("bailingmoe bailingmoe2 llada-moe", _gpt4(_DIGIT, blanks=r"\s*[\r\n]|" + _SPACES)),
    **_named("seed-coder", _gpt4(_DIGIT, symbols=r" ?[^\s\p{L}\p{N}\r\n]+")),
    **_named("ufakzeka", _any(_WORD, _DIGIT, _SYMBOLS, _BLANKS)),
    **_named("laguna", _LINES, _QWEN2),
    **_named("minicpm5", _THREE_DIGITS, _gpt4(_DIGITS), whole_words=True),
    **_named("k2-horizon", _gpt4(_THREE_DIGITS, _LEAD + r"[\p{L}\p{M}\x{200c}\x{200d}]+")),
    **_named(
        "exaone-moe",
        _gpt4(
            _DIGIT,
            _LEAD + r"(?:\p{L}\p{M}*(?: \p{L}\p{M}*)*)+",
            r" ?[^\s\p{L}\p{N}]+[\r\n/]?",
            r"\s*[\r\n]|" + _SPACES,
        ),
    ),
    **_named("superbpe", _DIGITS, r"[0-9]{1,3}(?=(?:[0-9]{3})*(?![0-9]))"),
    **_named("zonos3", _any(_THREE_DIGITS, r" ?[^\s\p{L}\p{N}]{2,}[\r\n/]*", r" +(?!\S)")),
    **_named("gemma4 granite-embed-multi-311m", _LINES, adds_bos=True, byte_level=False),
    **_named("sarvam-moe domyn-small", _LINES, byte_level=False),
}
