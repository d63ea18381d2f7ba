"""Written text to spoken text: numbers and dates read out, Chinese tidied, the last sentence closed."""

from __future__ import annotations

import re
import threading
import unicodedata
from collections.abc import Iterator
from contextlib import suppress
from functools import cache, cached_property
from typing import Any

from cosyexport.errors import install_advice
from cosyexport.progress import log
from cosyexport.runtime.text.language import Script, likeliest_language, script_of
from cosyexport.runtime.text.sentences import CLOSERS, END_MARKS, TAG, split_sentences

SURE_OF_A_SENTENCE = 0.8  # below this probability, the language of the whole text decides
SURE_OF_A_TEXT = 0.5  # below this, as for "Room 101", plain Latin letters count as English

_DIGIT = re.compile(r"\d")
_WORD_WITH_DIGIT = re.compile(r"(?<!\S)\S*?\d\S*")
_NUMBER = re.compile(r"\d+(?:[.,]\d+)*")
# wetext would read the digit in a tag, escapes quotes and backslashes, and fails on control characters.
_KEPT_FROM_WETEXT = re.compile(rf'({TAG}|["\\\x00-\x08\x0e-\x1f])')
_SHORT_RUN = re.compile(r".{1,400}\Z|.{1,400}(?:[,;]\s|[，；、])|.{1,400}\s|.{1,400}", re.DOTALL)
# A terminal's colour codes, and characters that show nothing.
_INVISIBLE = re.compile(r"\x1b\[[0-9;]*m|[\x00-\x08\x0e-\x1b\x7f\u00ad\u200b\u2060\ufeff]")
_CHINESE_CLEAN_UP = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        (r"\s+", " "),
        (r"(?<![!-~]) | (?![!-~])", ""),  # a space stays only between ASCII characters
        ("²", "平方"),
        ("³", "立方"),
        (r"(?<![0-9A-Za-z])\.|\.(?![0-9A-Za-z])", "。"),
        (" - ", "，"),
        ("[（）【】`]", ""),
        ("——", " "),
    )
]

_one_at_a_time = threading.Lock()  # neither library promises to be thread-safe


def normalize_sentences(text: str) -> Iterator[str]:
    """The sentences of `text` as they are to be spoken. Reading out is slow, so it keeps only one sentence ahead."""
    whole = _Passage(_INVISIBLE.sub("", text).replace("\u00a0", " ").strip())
    sentences = filter(None, (_normalize(sentence, whole) for sentence in split_sentences(whole.text)))
    if last := next(sentences, ""):
        for following in sentences:
            yield last
            last = following
        yield _closed(last, whole.script_for(last))


class _Passage:
    """A whole text. It settles the language of sentences that are too short to tell."""

    def __init__(self, text: str) -> None:
        self.text = text
        self.script = script_of(text)

    def script_for(self, sentence: str) -> Script | None:
        script = script_of(sentence) or self.script
        could_be_kanji = script == "chinese" and self.script == "japanese"
        return "japanese" if could_be_kanji else script

    def language_for(self, sentence: str) -> str | None:
        """The language's code for wetext, or None if it is left alone."""
        script = self.script_for(sentence)
        if script in ("latin", None):
            language, probability = likeliest_language(sentence)
            if probability < SURE_OF_A_SENTENCE:
                return self._language
            return "en" if language == "en" else None
        return "zh" if script == "chinese" else None

    @cached_property
    def _language(self) -> str | None:
        if self.script not in ("latin", None):
            return "zh" if self.script == "chinese" else None
        language, probability = likeliest_language(self.text)
        has_accents = any(letter.isalpha() and not letter.isascii() for letter in self.text)
        return "en" if language == "en" or (probability < SURE_OF_A_TEXT and not has_accents) else None


def _normalize(sentence: str, whole: _Passage) -> str:
    script = whole.script_for(sentence)
    parts = _KEPT_FROM_WETEXT.split(sentence)  # text at even indices
    if script not in ("japanese", "other") and any(map(_DIGIT.search, parts[::2])):
        with _one_at_a_time:
            language = whole.language_for(sentence) if _wetext() else None
        if language:
            parts[::2] = ["".join(_read_out(run, language) for run in _SHORT_RUN.findall(part)) for part in parts[::2]]
    return _tidy_chinese("".join(parts)) if script == "chinese" else "".join(parts)


def _read_out(run: str, language: str) -> str:
    if not _DIGIT.search(run):
        return run
    written = _DIGIT.sub(lambda digit: str(unicodedata.decimal(digit[0])), " ".join(run.split()))
    # wetext gives up on all of a run for one "#4" or "@5" in it. Then each word gets its turn, and then each number.
    spoken = _try_wetext(written, language)
    for part in (_WORD_WITH_DIGIT, _NUMBER):
        spoken = part.sub(lambda match: _try_wetext(match[0], language), spoken)
    return run.replace(run.strip(), spoken, 1)


def _try_wetext(written: str, language: str) -> str:
    with suppress(AssertionError, IndexError, KeyError, RuntimeError, ValueError), _one_at_a_time:
        return _wetext().normalize(written, lang=language) or written
    return written


@cache
def _wetext() -> Any:
    """None, after one warning, without the extra."""
    try:
        import py3langid  # noqa: F401
        from wetext import Normalizer
    except ImportError as error:
        log.warning("Numbers and dates are left as written (%s). %s", error, install_advice("normalize"))
        return None
    return Normalizer()


def _tidy_chinese(sentence: str) -> str:
    for pattern, replacement in _CHINESE_CLEAN_UP:
        sentence = pattern.sub(replacement, sentence)
    return sentence


def _closed(sentence: str, script: Script | None) -> str:
    """End an unfinished sentence with a full stop, as the original does."""
    if sentence.rstrip(CLOSERS + "“‘«‹ \u00a0\u202f").endswith(tuple(END_MARKS)):
        return sentence
    return sentence.rstrip("，,、") + "。" if script in ("chinese", "japanese") else sentence + "."
