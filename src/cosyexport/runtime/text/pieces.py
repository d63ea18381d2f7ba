"""Text to the ids of the pieces that the talker speaks in turn, whether it comes whole or bit by bit."""

from __future__ import annotations

import re
import unicodedata
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import chain

from cosyexport.errors import CosyExportError
from cosyexport.models.tokenizer import TextTokenizer, check_unicode
from cosyexport.models.vocabulary import END_OF_PROMPT
from cosyexport.runtime.text.flush import FLUSH, Flush
from cosyexport.runtime.text.language import script_of
from cosyexport.runtime.text.normalize import normalize_sentences
from cosyexport.runtime.text.sentences import (
    CLOSERS,
    HAN,
    KANA,
    STOPS,
    has_speech,
    outside_tags,
    sentence_ends,
    split_sentences,
)

MAX_TEXT_CHARACTERS = 100_000
MAX_PREFIX_TOKENS = 500
MAX_PIECE_TOKENS = 200  # without the prefix
CUT_TOKENS = 120  # a piece over the cap is cut within this many

# The original's rule, in tokens; in characters for Chinese and Japanese.
FULL_LENGTH = 60  # a longer piece closes ...
TARGET_LENGTH = 80  # ... if the next sentence would take it past this
SHORT_LENGTH = 20  # a shorter tail joins the piece before it

# How much of an unfinished word waits for more text, in characters. Later text reaches back only through one token.
HOLD_BACK_CJK = 12
HOLD_BACK = 128

_LESSER_BREAKS = [re.compile(pattern) for pattern in (r"\n", rf"(?:,(?!\d)|[，、]|[—–]+)[{CLOSERS}]*", r"\S(?=\s)")]
# Where one of the tokenizer's words ends, whatever comes later.
_WORD_END = re.compile(
    r"(?<=\S)(?= )|(?<=[^\W_])(?=[\s!-/:-@\[-`{-~，。！？；：、…—“”「」（）])|(?<=[0-9])|(?<=\n)(?=\S)"
)
_CJK_TAIL = re.compile(f"[{HAN}{KANA}ー々가-힣]{{{HOLD_BACK_CJK + 2}}}")


def prepare_text(text: str, tokenizer: TextTokenizer, *, normalize: bool) -> Iterator[list[int]]:
    """The ids of each piece. If the text has its own prefix, up to `<|endofprompt|>`, every piece starts with it.

    Bad text is refused at once. Later pieces are made when they are asked for, so the first does not wait for them.
    """
    _check_length(len(check_unicode(text)))
    prefix, body = _split_prefix(text, tokenizer)
    _check_spoken(body)
    sentences = normalize_sentences(body) if normalize else split_sentences(body)
    by_characters = script_of(body) in ("chinese", "japanese")
    pieces = _pack(sentences, len if by_characters else lambda sentence: len(tokenizer.encode(sentence)))
    parts = (part for piece in pieces for part in _within_cap(piece, tokenizer) if has_speech(part))
    if normalize:  # only now: a line break is a good place to cut, but the original turns it into a space
        parts = (" ".join(part.split()) for part in parts)
    _check_spoken(first := next(parts, ""))
    return (prefix + tokenizer.encode(part) for part in chain([first], parts))


def _check_length(characters: int) -> None:
    if characters > MAX_TEXT_CHARACTERS:
        raise CosyExportError(f"The text is over the limit of {MAX_TEXT_CHARACTERS} characters. Send it in parts.")


def _check_spoken(text: str) -> None:
    if not text.strip():
        raise CosyExportError("The text is empty. Give some words to speak.")
    if not has_speech(text):
        raise CosyExportError("The text has nothing to say: only punctuation, symbols or markup. Give some words.")


def _split_prefix(text: str, tokenizer: TextTokenizer) -> tuple[list[int], str]:
    head, mark, body = text.partition(END_OF_PROMPT)
    if not mark:
        return [], text
    if not has_speech(body):
        raise CosyExportError(f"The text has nothing to say after {END_OF_PROMPT}. Put the words to speak there.")
    if len(prefix := tokenizer.encode(head + mark)) > MAX_PREFIX_TOKENS:
        raise CosyExportError(
            f"The text has {len(prefix)} tokens up to {END_OF_PROMPT}, over the limit of {MAX_PREFIX_TOKENS}. "
            "Put only the instruction before it."
        )
    return prefix, body


def _pack(sentences: Iterable[str], measure: Callable[[str], int]) -> Iterator[str]:
    """A text that is one piece stays as it is; several pieces lose the spaces around them."""
    closed, piece, length, several = "", "", 0, False
    for sentence in sentences:
        added = measure(sentence)
        if length > FULL_LENGTH and length + added > TARGET_LENGTH:
            closed, piece, length = piece, "", 0
        piece, length = piece + sentence, length + added
        if closed and length >= SHORT_LENGTH:  # what follows is no short tail
            yield closed.strip()
            closed, several = "", True
    yield (closed + piece).strip() if several else closed + piece


def _within_cap(piece: str, tokenizer: TextTokenizer) -> Iterator[str]:
    """`piece`, cut where it must be: at sentence ends, then line breaks, commas, spaces, and last between tokens."""
    _, starts = tokenizer.encode_with_starts(piece)
    if len(starts) <= MAX_PIECE_TOKENS:
        yield piece
        return
    lesser = ([match.end() for match in pattern.finditer(piece)] for pattern in _LESSER_BREAKS)
    between_letters = [at for at in starts if not unicodedata.combining(piece[at])]
    breaks = [sentence_ends(piece), *(outside_tags(piece, kind) for kind in (*lesser, between_letters))]
    done = token = 0
    while len(starts) - token > MAX_PIECE_TOKENS - SHORT_LENGTH:  # a cut word may take a few more tokens
        cut = max(_best_break(breaks, starts[token + SHORT_LENGTH], starts[token + CUT_TOKENS]), done + 1)
        yield from _within_cap(piece[done:cut].strip(), tokenizer)
        done, token = cut, bisect_left(starts, cut)
    yield from _within_cap(piece[done:].strip(), tokenizer)


def _best_break(breaks: list[list[int]], first: int, last: int) -> int:
    """The latest position in [first, last] of the best kind that has one."""
    for positions in breaks:
        if (index := bisect_right(positions, last)) and positions[index - 1] >= first:
            return positions[index - 1]
    return last


def stream_text_ids(pieces: Iterable[str | Flush], tokenizer: TextTokenizer) -> Iterator[Sequence[int | Flush]]:
    """Ids for text that arrives in pieces, as soon as later text cannot change them. Nothing is normalised."""
    received: list[str] = []
    waiting, characters = "", 0
    for piece in pieces:
        if piece is FLUSH:
            yield [*tokenizer.encode(waiting), FLUSH]
            waiting = ""
            continue
        characters += len(check_unicode(piece))
        _check_length(characters)
        received.append(piece)
        waiting += piece
        if settled := _settled_length(waiting, tokenizer):
            yield tokenizer.encode(waiting[:settled])
            waiting = waiting[settled:]
    _check_spoken("".join(received))
    if waiting:
        yield tokenizer.encode(waiting)


def _settled_length(text: str, tokenizer: TextTokenizer) -> int:
    whole_tag, unfinished_tag = _tag_patterns(tokenizer.tags)
    settled = max((match.end() for match in whole_tag.finditer(text)), default=0)
    unfinished = unfinished_tag.search(text, settled)
    limit = unfinished.start() if unfinished else len(text)
    settled = max((match.end() for match in _WORD_END.finditer(text, settled) if match.end() <= limit), default=settled)
    return settled + _settled_in_word(text[settled:limit], tokenizer)


def _settled_in_word(word: str, tokenizer: TextTokenizer) -> int:
    """A token border far enough from the end of an unfinished word, or 0. A Chinese clause is one such word."""
    is_cjk = _CJK_TAIL.fullmatch(word[-HOLD_BACK_CJK - 2 :])
    if not is_cjk and len(word) < 2 * HOLD_BACK:
        return 0
    latest = len(word) - (HOLD_BACK_CJK if is_cjk else HOLD_BACK)
    ids, starts = tokenizer.encode_with_starts(word)
    for cut in sorted({at for at in starts if 0 < at <= latest}, reverse=True)[:HOLD_BACK_CJK]:
        if tokenizer.encode(word[:cut]) + tokenizer.encode(word[cut:]) == ids:
            return cut
    return latest if len(word) > 4 * HOLD_BACK else 0


@lru_cache(maxsize=4)
def _tag_patterns(tags: frozenset[str]) -> tuple[re.Pattern[str], re.Pattern[str]]:
    """Any of `tags`, and the start of one at the end of the text."""
    starts = {tag[:length] for tag in tags for length in range(1, len(tag))}
    whole, unfinished = ("|".join(map(re.escape, sorted(group, key=len, reverse=True))) for group in (tags, starts))
    return re.compile(whole), re.compile(rf"(?:{unfinished})\Z")


def ends_sentence(token_id: int, tokenizer: TextTokenizer) -> bool:
    """Whether a token ends in a full stop or a blank line. One token cannot tell an abbreviation from an end."""
    text = tokenizer.decode([token_id])
    return text.endswith("\n\n") or text.rstrip().rstrip(CLOSERS).endswith(tuple(STOPS))
