"""Find secrets by their name, by what stands beside them, and by their shape.

A secret with an ordinary name and no known shape is not found. Nor is one that
was transformed, by base64 for instance.
"""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import PurePath
from typing import Any
from urllib.parse import quote, quote_plus, unquote

from . import card_numbers, command_lines

REDACTED = "[redacted]"
SHORTEST_TRACKED = 6  # shorter values would match by chance wherever they were looked for
MOST_TRACKED = 128

FIELDS = (
    *("password", "passwords", "passwd", "pwd", "passphrase", "secret", "secrets", "token"),
    *("api_key", "api_keys", "access_key", "secret_key", "private_key", "signing_key"),
    *("authorization", "credential", "credentials", "cookie", "cookies", "card_number", "cvv", "cvc"),
    *("pass", "pw", "passcode", "storepass", "keypass", "dbpass", "sshpass", "encryption_key", "master_key"),
    *("cvv2", "cvc2", "card_security_code", "card_pin", "cc_number"),
)
_GLUED = "password", "passwd"  # as in PGPASSWORD
# The words before "pass" that make it a ticket, a round of work or a test's result.
_OTHER_PASSES = {
    *("boarding", "day", "week", "month", "monthly", "annual", "season", "ski", "bus", "rail", "transit", "travel"),
    *("parking", "gate", "hall", "visitor", "battle", "access", "low", "high", "band", "by", "render", "compiler"),
    *("first", "second", "third", "last", "final", "next", "previous", "current", "single", "one", "two", "multi"),
    *("per", "each", "forward", "backward", "tests", "check", "checks", "must", "should", "did", "does", "is", "has"),
    *("all", "can", "will", "n", "num", "count", "total"),
}
_QUERY_FIELDS = "key", "sig", "signature"  # secrets only in a URL's query

# How a token starts, and how it goes on. `suspects` relies on what they have in common: the start holds a dash, an
# underscore, an I or a J, and a letter past f; and the first 16 characters are letters, digits, dashes and underscores.
TOKENS = {
    "sk-": r"[\w-]{16,}",
    **dict.fromkeys(["sk_live_", "sk_test_", "rk_live_", "rk_test_"], r"[\w-]{8,}"),
    "whsec_": r"\w{16,}",
    "AKIA": r"[0-9A-Z]{16}",
    "ASIA": r"[0-9A-Z]{16}(?![0-9A-Za-z])",
    **dict.fromkeys(["ghp_", "gho_", "ghu_", "ghs_", "ghr_", "github_pat_"], r"\w{20,}"),
    "glpat-": r"[\w-]{20,}",
    **dict.fromkeys(["xoxa-", "xoxb-", "xoxe-", "xoxp-", "xoxr-", "xoxs-"], r"[\w-]{11,}"),
    "AIza": r"[\w-]{30,}",
    **dict.fromkeys(["hf_", "npm_", "gsk_"], r"[A-Za-z0-9]{30,}"),
    "eyJ": r"(?<![_-]eyJ)[\w-]{13,}+\.[\w-]++\.[\w-]*+",
}
_TOKENS = f"(?<![A-Za-z0-9])(?:{'|'.join(start + rest for start, rest in TOKENS.items())})"
_TOKEN_START = re.compile("|".join(TOKENS).encode())
_RUN = b" " + b"a" * 16
_IN_A_UUID = b"-0123456789abcdef"
_TOKEN_TEXT = re.compile(_TOKENS, re.ASCII)
_TOKEN_BYTES = re.compile(_TOKENS.encode())
_PRIVATE_KEY = re.compile(r"-----BEGIN [A-Z ]{0,30}PRIVATE KEY[A-Z ]{0,10}-----.*?(?:-----END[A-Z ]*-----|\Z)", re.S)
# "Bearer bonds" is prose, so a token must be long or hold something other than letters.
_BEARER = re.compile(
    r"(?<=[Bb]earer )(?=[A-Za-z.-]{0,19}[\d_~+/=]|[\w.-]{20}|(?<=Bearer )[A-Za-z]{0,19}-)[\w.~+/=-]{8,}", re.ASCII
)
_URL_PASSWORD = re.compile(r"(://[^\s/:@]*+:)([^\s/?#\"']+)(?=@)")
# What follows "password=". The group that matched is the secret, without its quotes.
_VALUE = re.compile(
    r"""b?\\"((?:[^"\\\n]|\\(?!"))*+) | b?"((?:[^"\\\n]|\\.)*+) | b?'((?:[^'\\\n]|\\.)*+)
    | (\[[^\]]*+\]? | \{[^}]*+\}?)
    | ((?:(?i:bearer|basic|token|api-?key|bot|negotiate|ntlm)[ ])?[^\s&"',;)}]++)""",
    re.VERBOSE,
)
_MORE_COOKIES = re.compile(r"""(?:;[ ]?[^\s;="']++=[^\s;"']*+)*+""")
_MASKED = re.compile(r"""\\?["']?\[redacted(?::[0-9a-f]{24})?\]""")
_AUTH = re.compile(r"""(?:(?i:basic|bearer|token)[ ]|[^\s:]*+:(?!//))(?=\S+\Z)|(?=\S*\d)(?=\S{10,}\Z)""")
# The same in text: ("X-Api-Key", "..."), auth=("user", "..."), and a name with its value in JSON, YAML or a call.
_TEXT = r"""b?\\?["']((?:[^"'\\\n]|\\(?!["']))++)\\?["']"""
_PAIR = re.compile(rf"""[(\[]{_TEXT},[ ]?{_TEXT}(?=[)\]])""")
_AUTH_BEFORE = re.compile(r"""(?i:auth)(?:\\?["']?[ ]?[:=][ ]?)?\Z""")
_LABELLED = re.compile(
    r"""(?i:name|key)\\?["']?[ ]?[:=][ ]?\\?["']?([\w.-]{1,100}+)\\?["']?,?\s{0,64}+"""
    r"""\\?["']?[A-Za-z]{0,12}(?i:value)\\?["']?[ ]?[:=][ ]?"""
)
_LABELS = "name", "key", "header", "field", "variable", "parameter", "label", "selector"
_IDENTIFIER = re.compile(r"[a-z_]*")
_NOTHING = {"", "none", "null", "true", "false", "[]", "{}"}
# "Prior authorization: approved" is prose. "password: swordfish" is not.
_EVERYDAY = {"authorization", "cookie", "cookies", "credential", "credentials", "secret", "secrets", "token"}
_WORD = re.compile(r"[A-Za-z]{1,12}[.!?]?")
_NAME_BEFORE = re.compile(r"[A-Za-z0-9_-]*\Z")
_WORDS = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|[0-9]+|[^\x00-\x7f]+")

_TOKEN_CHARACTERS = bytes(
    ord("a") if code < 128 and (chr(code).isalnum() or chr(code) in "_-") else ord(" ") for code in range(256)
)
# A text's outline: lower case, with one character each for digits, for gaps and quotes, and for assignment.
_OUTLINE = bytes(range(256)).lower().translate(bytes.maketrans(b"=123456789\t\n\v\f\r\"'`", b":000000000        "))


def _words(name: str) -> list[str]:
    return [word.lower() for word in _WORDS.findall(name)]


def as_name(value: Any) -> str:
    """The end of a key or a label, as text."""
    if type(value) is str:
        return value[-256:]
    if type(value) is bytes:
        return value[-256:].decode("latin-1")
    return str.__getitem__(value, slice(-256, None)) if issubclass(type(value), str) else ""


def _as_word(item: Any) -> str:
    if type(item) is bytes:
        return item.decode("latin-1")
    return str(item) if type(item) is str or issubclass(type(item), PurePath) else "0"


def password_start(auth: str) -> int | None:
    """Where the secret starts in the text of an `auth`: "user:password", "Basic ..." or a token, but not "oauth2"."""
    return match.end() if len(auth) <= 8192 and (match := _AUTH.match(auth)) else None


def _is_value_key(name: str) -> bool:
    return name[-6:].lower().endswith(("value", "values"))


def _are_names(first: Any, second: Any) -> bool:
    """On its own, ["password", "email"] is no pair."""
    return bool(_IDENTIFIER.fullmatch(as_name(first) + as_name(second)))


def _is_text(value: Any) -> bool:
    return issubclass(type(value), (str, bytes))


def _masked(text: str, spans: Iterable[tuple[int, int]], mask: Callable[[str], str], known: list[str] | None) -> str:
    parts, done = [], 0
    for begin, end in spans:
        if begin >= done and not _MASKED.match(text, begin):
            if known is not None and not _WORD.fullmatch(text, begin, end):
                track(text[begin:end], known)
            parts += [text[done:begin], mask(text[begin:end])]
            done = end
    return "".join(parts) + text[done:]


def _any_of(names: set[bytes]) -> bytes:
    """A pattern that branches letter by letter, which is quicker than trying each name. A space is an optional gap."""
    if b"" in names:
        return b""
    branches = [
        (b"[_ -]?" if start == b" " else re.escape(start)) + _any_of({name[1:] for name in names if name[:1] == start})
        for start in sorted({name[:1] for name in names})
    ]
    return b"(?:%s)" % b"|".join(branches)


def _has_many_digits(outline: bytes) -> bool:
    """As many as a card has, in a row or in its groups."""
    find = outline.rfind
    if find(b"0000 0000") >= 0 and find(b"0000 0000 0000") + find(b"0000 000000 0000") > -2:
        return True
    return find(b"00000000000000") + find(b"0000-0000-0000") + find(b"0000-000000-0000") > -3


def _may_hold_a_key(text: str, data: bytes) -> bool:
    if "K" in text and text.rfind("-----BEGIN ") >= 0:
        return True
    # Backwards, the search can skip ahead on the space, and takes a third of the time.
    runs, start = b" " + data.translate(_TOKEN_CHARACTERS), len(data) + 1
    while (start := runs.rfind(_RUN, 0, start)) >= 0:
        end = runs.find(b" ", start + 1)
        run = data[start : end - 1] if end >= 0 else data[start:]
        if not run.lstrip(_IN_A_UUID):
            continue
        if _TOKEN_START.search(run) and (run.startswith(b"eyJ") or _TOKEN_BYTES.search(run)):
            return True
    return False


class Redactor:
    def __init__(
        self, fields: Iterable[str] = (), patterns: Iterable[re.Pattern[str]] = (), keep: Iterable[str] = ()
    ) -> None:
        names = [words for name in (*FIELDS, *fields) if (words := _words(name))]
        self._secret = {"".join(words) for words in names}
        self._tails = {name[-2:] for name in self._secret}
        self._kept = {"".join(_words(name)) for name in keep}
        self._patterns = list(patterns)
        names += [[name] for name in _QUERY_FIELDS]
        endings = "|".join("[_ -]?".join(map(re.escape, words)) for words in names)
        self._assignment = re.compile(
            rf"""((?ai:{endings}))(\\?["']?[ \t]{{0,32}}+(?:=>|[:=])[ \t]{{0,32}}+)(?=[^\s=])"""
        )
        # Reversed, the pattern starts with a literal, which `re` finds many times faster than alternatives.
        lasts = [words[-2:] if words[-1].isdigit() else words[-1:] for words in (*names, ["value"])]
        backwards = {" ".join(words).encode().translate(_OUTLINE)[::-1] for words in lasts}
        self._reversed_assignment = re.compile(rb":[ \\]*+" + _any_of(backwards))
        # Dictionary keys known to be neither the name of a secret nor a secret themselves.
        self.plain_keys: set[str] = set()
        # The same, but for those like "value", whose item may be named as a secret by the one beside it.
        self._value_keys: set[str] = set()

    def is_secret_name(self, name: str) -> bool:
        """True if the name ends in a listed one: `db_password` and `X-Api-Key`, but not `max_tokens`."""
        tail = name[-2:].lower()
        if tail not in self._tails and tail[-1:] not in self._tails and tail.isascii() and tail.isalnum():
            return False
        words = _words(name[-200:])
        if not words or "".join(words) in self._kept:
            return False
        found = self._secret.intersection("".join(words[start:]) for start in range(len(words)))
        if found == {"pass"} and len(words) > 1:
            return words[-2] not in _OTHER_PASSES
        return bool(found) or words[-1].endswith(_GLUED)

    def hides(self, name: str, value: Any) -> bool:
        """Whether a field's name makes its value a secret. `{"pass": 12, "fail": 1}` holds counts."""
        if value is None or type(value) is bool or name in self.plain_keys or not self.is_secret_name(name):
            return False
        return not (name.lower() == "pass" and type(value) in (int, float) and value < 1000)

    def is_auth(self, name: str) -> bool:
        return (
            name[-4:].lower() == "auth" and (words := _words(name))[-1] == "auth" and "".join(words) not in self._kept
        )

    def is_plain_key(self, key: str, mapping: dict[Any, Any]) -> bool:
        if key not in self._value_keys:
            if len(key) > 100 or not key.isprintable():
                return False
            if self.is_secret_name(key) or self.is_auth(key) or self.suspects([key]):
                return False
            keys = self._value_keys if _is_value_key(key) else self.plain_keys
            if len(keys) > 20_000:
                keys.clear()
            keys.add(key)
            if keys is self.plain_keys:
                return True
        return not self.labelled(mapping)

    def _is_label(self, label: Any, value: Any) -> bool:
        """Whether one value names another as a secret. A "chocolate cookie" with a price, or 5 of "token", is none."""
        name = as_name(label)
        if value is None or type(value) is bool or len(name) > 100 or not self.is_secret_name(name):
            return False
        words = _words(name)
        if words[-1] not in _EVERYDAY and words[-1] != "pass":
            return True
        is_prose = " " in name and words[-2:-1] not in (["api"], ["access"], ["auth"], ["client"], ["bearer"])
        return not is_prose and (_is_text(value) or type(value) is list)

    def labelled(self, mapping: dict[Any, Any]) -> list[Any]:
        """The keys that hold a secret in `{"name": "DB_PASSWORD", "value": ...}` and its like."""
        labels = []
        for name, label in mapping.items():
            if type(name) is str and name.lower().endswith(_LABELS) and self.is_secret_name(as_name(label)):
                labels.append(label)
        keys = [key for key in mapping if type(key) is str and _is_value_key(key)] if labels else []
        return [key for key in keys if any(self._is_label(label, mapping[key]) for label in labels[:16])]

    def secret_items(self, items: list[Any], in_a_list: bool = True) -> dict[int, int]:
        """The places of the secrets in a name and value pair, or in a command's words, and where each starts."""
        is_pair = len(items) == 2 and _is_text(items[1]) and self._is_label(*items) and as_name(items[0])[:1] != "-"
        if is_pair and (in_a_list or not _are_names(*items)):
            return {1: 0}
        for item in items:
            if (type(item) is str and item[:1] == "-") or (type(item) is bytes and item[:1] == b"-"):
                return dict(command_lines.secrets_in(list(map(_as_word, items)), self.is_secret_name))
        return {}

    def suspects(self, texts: Sequence[str]) -> bool:
        """A fast test that is True whenever `scrub` would change one of the texts."""
        # One character is found far faster than two, so each search waits on a character that it needs.
        text = "\n".join(texts)
        data = text.encode("utf-8", "surrogatepass")
        outline = data.translate(_OUTLINE)
        if ":" in text or "=" in text:
            if self._reversed_assignment.search(outline[::-1]):
                return True
            if "@" in text and _URL_PASSWORD.search(text):
                return True
        if text.rfind("earer ") >= 0:
            return True
        if ("-" in text or "_" in text or "I" in text or "J" in text) and _may_hold_a_key(text, data):
            return True
        if _has_many_digits(outline) and any(any(card_numbers.candidates(one)) for one in texts):
            return True
        if "-" in text and (text[0] == "-" or outline.rfind(b" -") >= 0) and self._has_a_secret_flag(texts):
            return True
        if ("'" in text or '"' in text) and ("(" in text or "[" in text) and any(any(self._pairs(t)) for t in texts):
            return True
        return self._matches_a_pattern(texts) if self._patterns else False

    def _has_a_secret_flag(self, texts: Sequence[str]) -> bool:
        return any(any(command_lines.spans(text, self.is_secret_name)) for text in texts if "-" in text)

    def _matches_a_pattern(self, texts: Sequence[str]) -> bool:
        return any(pattern.search(text) for pattern in self._patterns for text in texts)

    def scrub(
        self, text: str, known: list[str], mask: Callable[[str], str] = lambda _: REDACTED, *, cards: bool = True
    ) -> str:
        """Mask what looks like a secret, and the `known` ones. Those found by name or in URLs join `known`."""
        if self.suspects([text]):
            for pattern in (*self._patterns, _PRIVATE_KEY, _TOKEN_TEXT, _BEARER):
                text = pattern.sub(lambda match: match[0] and mask(match[0]), text)
            for match in _URL_PASSWORD.finditer(text):
                track(match[2], known)
                track(unquote(match[2]), known)
            text = _URL_PASSWORD.sub(lambda match: match[1] + mask(match[2]), text)
            text = _masked(text, command_lines.spans(text, self.is_secret_name), mask, known)
            text = _masked(text, self._pairs(text), mask, known)
            text = _masked(text, self._labelled_values(text), mask, known)
            text = self._scrub_assignments(text, known, mask)
            text = _masked(text, card_numbers.spans(text), mask, None) if cards else text
        for secret in known:
            if secret in text:
                text = text.replace(secret, mask(secret))
        return text

    def _pairs(self, text: str) -> Iterator[tuple[int, int]]:
        for match in _PAIR.finditer(text):
            is_named = self._is_label(match[1], match[2]) and not _are_names(match[1], match[2])
            if is_named or _AUTH_BEFORE.search(text, max(match.start() - 12, 0), match.start()):
                yield match.span(2)

    def _labelled_values(self, text: str) -> Iterator[tuple[int, int]]:
        done = 0
        for match in _LABELLED.finditer(text):
            if match.end() >= done and self._is_label(match[1], "") and (value := _VALUE.match(text, match.end())):
                begin, done = value.span(value.lastindex or 0)
                if text[begin:done].lower() not in _NOTHING:
                    yield begin, done

    def _scrub_assignments(self, text: str, known: list[str], mask: Callable[[str], str]) -> str:
        parts, done = [], 0
        for match in self._assignment.finditer(text):
            start = match.start()
            if start < done:
                continue
            before = text[max(start - 64, 0) : start]
            prefix = found[0] if (found := _NAME_BEFORE.search(before)) else ""
            in_query = before.removesuffix(prefix)[-1:] in ("?", "&") and match[2] == "="
            signed = in_query and _words(prefix + match[1])[-1] in _QUERY_FIELDS and "_" not in prefix
            if not (signed or self.is_secret_name(prefix + match[1])):
                continue
            if _MASKED.match(text, match.end()) or not (value := _VALUE.match(text, match.end())):
                continue
            begin, end = value.span(value.lastindex or 0)
            name = (prefix + match[1]).lower()
            if name.endswith("cookie") and (more := _MORE_COOKIES.match(text, end)):
                end = more.end()
            secret = text[begin:end]
            is_word = _WORD.fullmatch(secret)
            if secret.lower() in _NOTHING or (
                is_word and name in _EVERYDAY and match[2] == ": " and value[0] == secret
            ):
                continue
            # "PASS: test_refund" and "pass=12" are a test's results.
            is_bare = match[2].strip() == ":" and "user" not in before.lower()
            if name == "pass" and (is_bare or (len(secret) <= 3 and secret.isdigit())):
                continue
            if not is_word:
                track(secret.rpartition(" ")[2] if value[0] == secret else secret, known)
            parts += [text[done:begin], mask(secret)]
            done = end
        return "".join(parts) + text[done:]


def track(secret: str, known: list[str], *, as_written: bool = False) -> None:
    """Remember a secret for the rest of this call, so that an echo of it is masked: bare, quoted or in a URL."""
    if not SHORTEST_TRACKED <= len(secret) <= 8192 or len(known) >= MOST_TRACKED:
        return
    if secret in known or secret in REDACTED:
        return
    spellings = {secret}
    if not (as_written or (secret.isascii() and secret.isalnum())):
        data = secret.encode(errors="surrogatepass")
        spellings |= {repr(secret)[1:-1], json.dumps(secret)[1:-1], quote(data), quote(data, ""), quote_plus(data)}
    known += sorted(spellings.difference(known))
    known.sort(key=len, reverse=True)


def merged(known: list[str], more: Iterable[str]) -> list[str]:
    """Longest first, so that a secret inside another cannot split it."""
    return sorted(dict.fromkeys([*known, *more]), key=len, reverse=True)


active = Redactor()  # `configure` replaces it
