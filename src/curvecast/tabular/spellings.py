"""Different spellings of one label or level, such as 1 and 1.0, or True and true."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from decimal import Decimal

BOOLEAN_PAIRS = (("false", "true"), ("no", "yes"), ("f", "t"), ("n", "y"))
_PAIRS = (*BOOLEAN_PAIRS, ("0", "1"))
_PAIR_INDICES = {word: index for index, pair in enumerate(_PAIRS) for word in pair}
_BOOLEAN_WORDS = {"false", "true", "no", "yes"}
_NUMBER = re.compile(r"[+-]?(?:[0-9]+(?:\.[0-9]*|,0+)?|\.[0-9]+)(?:[eE][+-][0-9]{1,3})?")
_CODE = re.compile(r"0[0-9][0-9.]*|[A-Za-z][0-9][0-9.]+|[0-9]+,[0-9]*[1-9][0-9]*,.*")
"""Such as 01, diagnosis V27.0 or the list 1,2,3. Among codes, 250.0 and 250.00 differ."""
_PADDED = re.compile(r"[+-]?[0-9]*[.,][0-9]+0")
_AMBIGUOUSLY_PADDED = re.compile(r"[0-9]+\.[12]0|[1-9][0-9]{0,2}[.,]000")
"""3.10 may be the version after 3.9, and 1.000 a thousand."""


def find_spelling_variants(counts: Mapping[str, int]) -> dict[str, str]:
    """Map each variant spelling in `counts`, which has row counts, to the spelling to keep."""
    numbers = _parse_numbers(counts)
    words = {text: _get_word(text, numbers) for text in counts}
    bits = _parse_boolean_words(set(words.values()))
    groups: dict[object, list[str]] = defaultdict(list)
    pair_counts: Counter[int | None] = Counter()
    for text, word in words.items():
        fallback = word if word in _BOOLEAN_WORDS else unicodedata.normalize("NFC", text)
        groups[bits[word] if bits else numbers.get(text, fallback)].append(text)
        pair_counts[_PAIR_INDICES.get(word)] += counts[text]

    def get_rank(text: str) -> tuple[object, ...]:
        pair = _PAIR_INDICES.get(words[text])
        length = len(text) if text in numbers else 0
        return -pair_counts[pair], pair or 0, length, -counts[text], text

    kept = {key: min(texts, key=get_rank) for key, texts in groups.items() if len(texts) > 1}
    return {text: kept[key] for key in kept for text in groups[key] if text != kept[key]}


def parse_booleans(texts: Collection[str]) -> dict[str, bool]:
    """Return the truth value of each of `texts`; nothing unless all of them are booleans."""
    numbers = _parse_numbers(texts)
    words = {text: _get_word(text, numbers) for text in texts}
    bits = _parse_boolean_words(set(words.values()))
    return {text: bits[word] for text, word in words.items()} if bits else {}


def _parse_boolean_words(words: set[str]) -> dict[str, bool]:
    """A lone letter, such as N beside F and T, is not a boolean without its opposite or word."""
    if not words <= _PAIR_INDICES.keys():
        return {}
    initials = {word[0] for word in words & _BOOLEAN_WORDS}
    for pair in BOOLEAN_PAIRS[2:]:
        if len(words.intersection(pair) - initials) == 1 and not words.issuperset(pair):
            return {}
    return {word: word == _PAIRS[_PAIR_INDICES[word]][1] for word in words}


def _get_word(text: str, numbers: Mapping[str, Decimal]) -> str:
    number = numbers.get(text)
    return str(int(number)) if number is not None and number in (0, 1) else text.lower()


def _parse_numbers(texts: Collection[str]) -> dict[str, Decimal]:
    """Return the values of those `texts` that are clearly numbers and not codes."""
    if any(map(_CODE.fullmatch, texts)):
        return {}
    numerals = list(filter(_NUMBER.fullmatch, texts))
    if all(map(_AMBIGUOUSLY_PADDED.fullmatch, filter(_PADDED.fullmatch, numerals))):
        numerals = [text for text in numerals if not _AMBIGUOUSLY_PADDED.fullmatch(text)]
    return {text: Decimal(text.replace(",", ".")) for text in numerals}
