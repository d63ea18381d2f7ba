"""Enough language detection to tell English and Chinese from the model's other languages."""

from __future__ import annotations

import re
from functools import cache, lru_cache
from typing import Any, Literal

from cosyexport.runtime.text.sentences import HAN, KANA, TAG

Script = Literal["chinese", "japanese", "latin", "other"]

LATIN_LANGUAGES = ("en", "de", "fr", "es", "it")
JAPANESE_SHARE = 0.1  # of kana and Japanese-only kanji; Chinese borrows the odd の
SAMPLE_CHARACTERS = 2000

_TAG = re.compile(TAG)
_HAN = re.compile(f"[{HAN}]")
_KANA = re.compile(f"[{KANA}]")
_LATIN_WORD = re.compile("[A-Za-zÀ-ÖØ-öø-ɏ]+")
_OTHER_WORD = re.compile(f"[^\\W\\d_²³¹¼½¾A-Za-zÀ-ɏａ-ｚＡ-Ｚµμー々〇{HAN}{KANA}]+")


def script_of(text: str) -> Script | None:
    """The writing that `text` is mainly in, or None without letters. Latin words are at home in every other."""
    text = _TAG.sub(" ", text)
    han, kana = _HAN.findall(text), len(_KANA.findall(text))
    latin, other = len(_LATIN_WORD.findall(text)), len(_OTHER_WORD.findall(text))
    ideographic = len(han) + kana
    if ideographic and 2 * ideographic >= latin and ideographic > 2 * other:
        japanese = kana + sum(map(_is_japanese_only, han))
        return "japanese" if japanese >= JAPANESE_SHARE * ideographic else "chinese"
    if other and 4 * other >= latin:
        return "other"
    return "latin" if latin else None


@lru_cache(maxsize=8192)
def _is_japanese_only(character: str) -> bool:
    """Kanji such as 円 and 駅 are in Japan's character set, and in neither simplified nor traditional Chinese."""
    japan, mainland, taiwan = (character.encode(charset, "ignore") for charset in ("shift_jis", "gb2312", "big5"))
    return bool(japan) and not mainland and not taiwan


def likeliest_language(latin_text: str) -> tuple[str, float]:
    """One of `LATIN_LANGUAGES`, and its probability. Needs py3langid."""
    language, probability = _identifier().classify(_TAG.sub(" ", latin_text[:SAMPLE_CHARACTERS]))
    return language, float(probability)


@cache
def _identifier() -> Any:
    from py3langid.langid import MODEL_FILE, LanguageIdentifier

    identifier = LanguageIdentifier.from_model_file(MODEL_FILE, norm_probs=True)
    identifier.set_languages(LATIN_LANGUAGES)
    return identifier
