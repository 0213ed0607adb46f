"""Find payment card numbers: an issuer's prefix, a length that it issues, and the Luhn check digit.

About one in forty other numbers of sixteen digits passes those tests, so one that is named as an id is left alone.
"""

import re
from collections.abc import Iterator

SMALLEST = 10**13

_ISSUED = re.compile(
    r"""4\d{15}  # Visa
    | (?:5[1-5]\d\d|222[1-9]|22[3-9]\d|2[3-6]\d\d|27[01]\d|2720|220[0-4])\d{12}  # Mastercard, Mir
    | 3[47]\d{13}  # American Express
    | 3(?:0[0-5]|[689]\d)\d{11}(?:\d\d)?  # Diners Club
    | 35(?:2[89]|[3-8]\d)\d{12}  # JCB
    | (?:60\d\d|64[4-9]\d|65\d\d|50(?:18|20|38|8\d)|5893|6304|6759|676[1-3])\d{12}  # Discover, RuPay, Maestro
    | 62\d{14}(?:\d{3})?  # UnionPay
    """,
    re.VERBOSE,
)
_STRETCH = re.compile(r"[0-9][0-9 .-]{13,}+")  # far quicker to find
_CANDIDATE = re.compile(
    r"""\b[A-Z]{2}\d\d(?:[ ][A-Z0-9]{4}){3,7}  # an IBAN, whose groups are passed over
    | (?<![A-Za-z0-9])(?<!\d[.-])(?<![0-9a-fA-F]{4}-)
      ( (?<!_)[2-6]\d{13,18}
      | (?:[3-6]\d{3}|2[2-7]\d\d) (?P<gap>[ .-]) \d{4} (?P=gap) \d{4} (?P=gap) \d{4} (?:(?P=gap)\d{3}(?!\d))?
      | 3\d{3} (?P<wide>[ .-]) \d{6} (?P=wide) \d{4,5} )
      (?!\w|-[0-9a-fA-F]{4})
    """,
    re.VERBOSE | re.ASCII,
)
_NAME_BEFORE = re.compile(r"([A-Za-z][A-Za-z_ -]{0,30}?)[\\\"'#:=/ -]{1,6}\Z")
_ID = re.compile(
    r"(?:(?<![A-Za-z])(?i:ids?|ord|inv|ref|txn|snowflake|timestamp|imei)|(?<=[a-z])I[dD]s?"
    r"|(?i:(?:order|invoice|tracking|ticket|reference)s?(?:[_ -]?(?:number|num|no)s?)?))\Z"
)


def is_card(digits: str) -> bool:
    return bool(_ISSUED.fullmatch(digits)) and _passes_luhn(digits)


def _passes_luhn(digits: str) -> bool:
    return sum(sum(divmod(int(digit) << place % 2, 10)) for place, digit in enumerate(reversed(digits))) % 10 == 0


def names_an_id(name: str) -> bool:
    return bool(_ID.search(name[-40:])) and "card" not in name.lower()


def with_plain_spaces(text: str) -> str:
    """Of the same length. Pages and documents part a number with spaces that do not break, or thin ones."""
    return text.replace("\xa0", " ").replace("\u2007", " ").replace("\u2009", " ").replace("\u202f", " ")


def candidates(text: str) -> Iterator[tuple[int, int]]:
    """Where card numbers are, whatever they are called."""
    text = with_plain_spaces(text)
    for stretch in _STRETCH.finditer(text):
        # With room for an IBAN's first groups before it, and for what may not follow it.
        for match in _CANDIDATE.finditer(text, max(stretch.start() - 12, 0), stretch.end() + 5):
            if match[1] and match.end() <= stretch.end() and _is_written_card(match[1]):
                yield match.span(1)


def _is_written_card(written: str) -> bool:
    digits = written.replace(" ", "").replace("-", "").replace(".", "")
    # Three digits after four groups are the security code, or the end of a long Visa number.
    is_long = len(written) == 23 and (is_card(digits[:16]) or (digits[0] == "4" and _passes_luhn(digits)))
    return is_long or is_card(digits)


def spans(text: str) -> Iterator[tuple[int, int]]:
    for start, end in candidates(text):
        before = _NAME_BEFORE.search(text[max(start - 36, 0) : start])
        if not (before and text[start:end].isdigit() and names_an_id(before[1])):
            yield start, end
