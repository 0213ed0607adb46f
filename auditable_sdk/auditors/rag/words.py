# ruff: noqa: RUF001
"""Turn text into sentences, and a sentence into tokens.

Scripts written without spaces are read a character at a time. Numbers are read by value, so that "1,500",
"1.5 thousand" and their Chinese form are one number.
"""

import functools
import re
import unicodedata
from collections.abc import Iterator, Sequence
from decimal import Decimal
from typing import Literal, NamedTuple

from . import vocabulary
from .vocabulary import listed, word_set

_SMALL = listed("""
    zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen seventeen
    eighteen nineteen
""")
_TENS = listed("twenty thirty forty fifty sixty seventy eighty ninety")
_ORDINALS = listed("third fourth fifth sixth seventh eighth ninth tenth")
_VALUES = (
    {word: n for n, word in enumerate(_SMALL)}
    | {word: 10 * n for n, word in enumerate(_TENS, 2)}
    | {word: n for n, word in enumerate(_ORDINALS, 3)}
    | {digit: n for n, digit in enumerate("零一二三四五六七八九")}
    | {"两": 2, "\u3007": 0}
)
_SCALES = {"hundred": 100, "thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}
_SCALES |= {
    "k": 10**3,
    "m": 10**6,
    "b": 10**9,
    "bn": 10**9,
    "十": 10,
    "百": 100,
    "千": 10**3,
    "万": 10**4,
    "萬": 10**4,
    "亿": 10**8,
    "億": 10**8,
}

_SCALE = r"(?:[ -]?(?:hundred|thousand|million|billion|trillion)(?![a-z]))"
_UNDER_100 = rf"(?:(?:{'|'.join(_TENS)})(?:[ -](?:{'|'.join(_SMALL[1:10])}))?|{'|'.join(_SMALL)})\b"
_HAN = "零\u3007一二两三四五六七八九十百千万萬亿億"
PATTERN = (
    r"\d{1,9}(?:\.\d{1,9}){2,5}"  # a version or an address
    r"|(?<=[$£€])\d{1,4}(?:\.\d{1,3})?[mb]\b"
    r"|(?:(?<![^\s(:])[-\u2212])?(?:\d{1,3}(?:,\d{3}){1,8}(?!\d)|\d{1,40}|(?<![\w.])(?=\.\d))(?:\.\d{1,40})?"
    rf"(?:(?:st|nd|rd|th|k|bn)\b|{_SCALE}{{1,2}}| ?[百千万萬亿億]{{1,2}}(?![米克瓦]))?"
    rf"|\b(?:(?:{_UNDER_100}|a){_SCALE}{{1,2}}(?: (?:and )?{_UNDER_100}{_SCALE}{{0,2}}){{0,4}}"
    rf"|(?!one\b){_UNDER_100}|(?:{'|'.join(_ORDINALS)})\b|one(?= (?:year|month|week|day|hour|minute|percent)\b))"
    rf"|[一二两三四五六七八九十][{_HAN}]{{0,15}}点[零一二三四五六七八九]{{1,6}}(?![十分刻])"
    rf"|[一二两三四五六七八九十][{_HAN}]{{1,15}}|[二两三四五六七八九]|十(?!分[^钟之])"
    r"|一(?=[年天周月日岁元次倍]|个月|小时)"
)
_PART = re.compile(r"\d*\.?\d+|[a-z]+|[^\W\d]")


def value(text: str) -> str:
    """One spelling for each value that PATTERN matches."""
    text = text.lower().replace(",", "")
    if text.count(".") > 1:
        return text
    text, _, fraction = text.partition("点")
    parts = _PART.findall(text)
    if len(parts) > 1 and all(len(part) == 1 and part in _VALUES for part in parts):  # a year, digit by digit
        parts = ["".join(str(_VALUES[part]) for part in parts)]
    groups: list[Decimal] = []
    for part in parts:
        if scale := _SCALES.get(part):
            smaller = Decimal(0)
            while groups and groups[-1] < scale:
                smaller += groups.pop()
            last = groups.pop() if groups and not smaller and len(parts) == 2 else smaller or 1
            groups.append(Decimal(last * scale))
        elif part in _VALUES or part[-1].isdigit():
            groups.append(Decimal(_VALUES.get(part, part)))
    total = sum(groups, Decimal("0." + "".join(str(_VALUES[digit]) for digit in fraction) + "0"))
    return ("-" if text[0] in "-\u2212" else "") + f"{total.normalize():f}"


Kind = Literal["word", "character", "number", "numeral", "negation", "glue", "framing"]
NOT = "<not>"  # the key of every negation


class Token(NamedTuple):
    key: str  # what is compared
    text: str
    kind: Kind
    clause: int  # how many commas and the like precede it

    @property
    def weight(self) -> float:
        """How much of a claim it is, in words."""
        if self.kind == "character":
            return 0.5 if self.key >= "\u3040" else 0.25
        return 1.0 if self.kind in ("word", "number") else 0.0


# Thai, Lao, Tibetan, Myanmar, Khmer, kana, Han and Hangul (whose particles join their words).
UNSPACED = "\u0e00-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af\uf900-\ufaff\U00020000-\U0003134f"
_LETTER = rf"(?:[^\W\d_{UNSPACED}]|[\u0300-\u036f\u0591-\u05c7\u064b-\u065f\u0900-\u0963\u0970-\u0dff])"
_NUMERALS = {"one": "1", "first": "1", "once": "1", "second": "2", "twice": "2"}
_TOKEN = re.compile(
    rf"(?P<framing>\b(?:passages?|sources?|documents?|chunks?|steps?) #?\d\b(?:(?:,|,? and| &) \d\b){{0,9}}"
    rf"|\b\d+ words\b|\bnot only\b|\bno\.(?= ?\d)|^no(?=[,.!])|百分之|{'|'.join(vocabulary.CHINESE_FRAMING)})"
    rf"|(?P<characters>{'|'.join(vocabulary.CHINESE_NOT_NEGATIONS)})"
    rf"|(?P<number>{PATTERN})|"
    rf"(?P<numeral>\b(?:{'|'.join(_NUMERALS)})\b|一)"
    r"|(?P<negation>\b[a-z]{1,7}n't\b|没有|沒有|无法|[不没沒未无無非勿]"
    r"|(?:[でじ][はゃ]あり)?ません(?:でした)?|(?:では|じゃ)?(?:ない|なかった)|ไม่|않|없|아[니닙닌]|\bno longer\b"
    r"|\bfail(?:s|ed)? to\b)"
    rf"|(?P<word>(?:[a-z]\.){{2,6}}|{_LETTER}+|%)|(?P<character>[{UNSPACED}])|(?P<pause>[,;:()\u2014、])",
    re.IGNORECASE,
)
INVISIBLE = re.compile(
    "[\u00ad\u034f\u061c\u115f\u1160\u180b-\u180f\u200b-\u200f\u202a-\u202e\u2060-\u206f\u3164\ufe00-\ufe0f\ufeff]"
)
_MARKUP = re.compile(r"\x1b\[[\d;]{0,20}m|</?(?:[biup]|br|em|strong|span|div|li|[uo]l|t[dhr]|h\d) ?/?>")
_DATE = re.compile(r"\b(\d{4})-(0[1-9]|1[0-2])-([0-3]\d)\b")
_ON_THE_HOUR = re.compile(r"(?<=\d):00 ?(?=[ap]\.?m\b)", re.IGNORECASE)
_SUFFIX = re.compile(
    r"(?<=...)(?:ations?|ating|at(?:e[ds]?)|ments?|ions?|ing|ie[sd]|ers?|e[sd]|(?<![su])s|ly|al|[ey])$"
)


def tokens(sentence: str) -> list[Token]:
    plain = unicodedata.normalize("NFKC", _MARKUP.sub(" ", INVISIBLE.sub("", sentence))).replace("\u2019", "'")
    plain = _DATE.sub(lambda date: f"{vocabulary.MONTHS[int(date[2]) - 1]} {date[3]} {date[1]}", plain)
    plain = _ON_THE_HOUR.sub(" ", plain)
    plain = plain.replace("United States", "US").replace("United Kingdom", "UK")
    found: list[Token] = []
    clause = 0
    for match in _TOKEN.finditer(plain):
        text, group = match[0], match.lastgroup
        if group == "pause":
            clause += 1
        elif group == "word":
            key, kind = _word(text)
            found.append(Token(key, text, kind, clause))
        elif group == "number":
            found.append(Token(value(text), text, "number", clause))
            if currency := vocabulary.CURRENCIES.get(plain[match.start() - 1 : match.start()]):
                found.append(Token(stem(currency), currency, "glue", clause))
        elif group == "numeral":  # often no count at all, so it can only stand in for another number
            found.append(Token(_NUMERALS.get(text.lower(), "1"), text, "numeral", clause))
        elif group == "negation":
            found.append(Token(NOT, text, "negation", clause))
        elif group == "framing":
            found.append(Token(text.lower(), text, "framing", clause))
        else:
            found += (Token(c, c, "glue" if c in vocabulary.CHINESE_GLUE else "character", clause) for c in text)
    return found


@functools.lru_cache(maxsize=1 << 16)
def _word(text: str) -> tuple[str, Kind]:
    word = text.casefold().replace(".", "")
    if word in vocabulary.NEGATIONS:
        return NOT, "negation"
    if word in vocabulary.GLUE and text not in ("US", "U.S.", "WHO", "May"):
        return word, "glue"
    if word in ("%", "percent"):
        return "%", "glue"
    return stem(word), "framing" if word in vocabulary.FRAMING else "word"


def stem(word: str) -> str:
    if not word.isascii():
        word = re.sub("[\u0300-\u036f]", "", unicodedata.normalize("NFD", word))
    word = _SUFFIX.sub("", _SUFFIX.sub("", vocabulary.IRREGULAR.get(word, word)))
    return word[:-1] if len(word) > 3 and word[-1] == word[-2] else word


def terms(found: list[Token]) -> list[tuple[str, ...]]:
    """For each token, the terms by which it can be found. A character is found only beside one of its neighbours."""
    keys = ["^", *(token.key for token in found), "$"]
    return [
        (f"{keys[i]} {token.key}", f"{token.key} {keys[i + 2]}") if token.kind == "character" else (token.key,)
        for i, token in enumerate(found)
    ]


Span = tuple[int, int]

_LINE = re.compile(r"[^\n\r\u2028\u2029]+")
_LEAD = re.compile(
    r"\s*(?:>\s*|#{1,6}\s+|[-*+]\s+|[•·▪‣]\s*|\(?\d{1,3}[.)]\s+|（?\d{1,3}[、）]\s*|\d{1,3}\.(?=[\u3400-\u9fff])"
    r"|[一二三四五六七八九十]、|(?i:step) \d{1,3}\s*[:.)-]\s+){0,4}"
)
_END = re.compile(r"""[.!?…]{1,6}["'”’)*_]{0,4}|[。！？；｡।؟။។]{1,6}[”’」』）]{0,4}""")
_WORD_BEFORE = re.compile(r"(?:[^\W\d_]|\.)+$")
_INITIALS = re.compile(r"(?:[A-Za-z]\.)+[A-Za-z]|[A-Z]|Ph\.D")
_NEXT = re.compile(r"\s*(\w*)")
_TITLES = word_set("""
    mr mrs ms mx dr prof st mt ft gen gov sen rep lt col sgt capt cpl det rev hon pres messrs vs v cf e.g i.e
""")
_SHORT = word_set("""
    inc ltd co corp bros jr sr etc al approx dept est fig figs eq no nos vol pp p sec art ch ave blvd rd oz lb lbs
    tsp tbsp min max hr hrs jan feb mar apr jun jul aug sep sept oct nov dec
""")
_OPENERS = word_set("""
    The It He She They We You This That These Those There However But If In An Its Their
""")


def split(text: str, citations: Sequence[Span] = ()) -> Iterator[Span]:
    """Where each sentence starts and ends, less its list marker. Citations after a full stop stay with it."""
    ends = dict(citations)
    if citations:
        letters = list(text)
        for start, end in citations:
            letters[start:end] = "\0" * (end - start)
        text = "".join(letters)
    for line in _LINE.finditer(text):
        lead = _LEAD.match(text, line.start(), line.end())
        start = lead.end() if lead else line.start()
        for stop in _END.finditer(text, start, line.end()):
            end = _past_citations(text, stop.end(), ends)
            if stop.start() >= start and _closes(text, stop, end):
                yield from _trimmed(text, start, end)
                start = end
        yield from _trimmed(text, start, line.end())


def _past_citations(text: str, end: int, ends: dict[int, int]) -> int:
    while following := ends.get(end) or (text[end : end + 1] in (" ", ",") and ends.get(end + 1)):
        end = following
    return end


def _closes(text: str, stop: re.Match[str], end: int) -> bool:
    mark = stop[0][0]
    if mark not in ".!?…":
        return True
    after = text[end : end + 1]
    following = (_NEXT.match(text, end, end + 40) or ["", ""])[1]
    if after.strip() and end == stop.end():
        return following in _OPENERS or (mark in "!?" and "\u3040" <= after <= "\u9fff")
    if stop[0] != ".":
        return not following[:1].islower()
    word = (_WORD_BEFORE.search(text, max(0, stop.start() - 12), stop.start()) or [""])[0]
    if word.lower() in _TITLES:
        return False
    if word.lower() in _SHORT or _INITIALS.fullmatch(word):
        return following in _OPENERS or (word in ("no", "etc") and following[:1].isupper())
    return True


def _trimmed(text: str, start: int, end: int) -> Iterator[Span]:
    part = text[start:end]
    if part.strip():
        yield end - len(part.lstrip()), start + len(part.rstrip())
