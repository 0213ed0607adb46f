"""Find secrets by the name of their field and by their shape.

A secret with an ordinary name and no known shape is not found. Nor is one that
was transformed, by base64 for instance.
"""

import json
import re
from collections.abc import Callable, Iterable, Sequence
from urllib.parse import quote, quote_plus, unquote

REDACTED = "[redacted]"
SHORTEST_TRACKED = 6  # shorter values would match by chance wherever they were looked for
MOST_TRACKED = 128

FIELDS = (
    *("password", "passwords", "passwd", "pwd", "passphrase", "secret", "secrets", "token"),
    *("api_key", "api_keys", "access_key", "secret_key", "private_key", "signing_key"),
    *("authorization", "credential", "credentials", "cookie", "cookies", "card_number", "cvv", "cvc"),
)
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
_NOTHING = {"", "none", "null", "true", "false", "[]", "{}"}
# "Prior authorization: approved" is prose. "password: swordfish" is not.
_EVERYDAY = {"authorization", "cookie", "cookies", "credential", "credentials", "secret", "secrets", "token"}
_WORD = re.compile(r"[A-Za-z]{1,12}[.!?]?")
_NAME_BEFORE = re.compile(r"[A-Za-z0-9_-]*\Z")
_WORDS = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|[0-9]+|[^\x00-\x7f]+")

_TOKEN_CHARACTERS = bytes(
    ord("a") if code < 128 and (chr(code).isalnum() or chr(code) in "_-") else ord(" ") for code in range(256)
)
_LOWER_WITH_COLONS = bytes(range(256)).lower().replace(b"=", b":")


def _words(name: str) -> list[str]:
    return [word.lower() for word in _WORDS.findall(name)]


def _may_hold_a_key(text: str) -> bool:
    if "K" in text and text.rfind("-----BEGIN ") >= 0:
        return True
    data = text.encode("utf-8", "surrogatepass")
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
        self._kept = {"".join(_words(name)) for name in keep}
        self._patterns = list(patterns)
        names += [[name] for name in _QUERY_FIELDS]
        endings = "|".join("[_ -]?".join(map(re.escape, words)) for words in names)
        self._assignment = re.compile(
            rf"""((?ai:{endings}))(\\?["']?[ \t]{{0,32}}+(?:=>|[:=])[ \t]{{0,32}}+)(?=[^\s=])"""
        )
        # Reversed, the pattern starts with a literal, which `re` finds many times faster than alternatives.
        backwards = b"|".join({re.escape(words[-1].encode()[::-1]): None for words in names})
        self._reversed_assignment = re.compile(rb""":[ \t"'\\]*+(?:%s)""" % backwards)
        # Dictionary keys known to be neither the name of a secret nor a secret themselves.
        self.plain_keys: set[str] = set()

    def is_secret_name(self, name: str) -> bool:
        """True if the name ends in a listed one: `db_password` and `X-Api-Key`, but not `max_tokens`."""
        words = _words(name[-200:])
        endings = {"".join(words[start:]) for start in range(len(words))}
        return not endings.isdisjoint(self._secret) and "".join(words) not in self._kept

    def is_plain_key(self, key: str) -> bool:
        if len(key) > 100 or not key.isprintable() or self.is_secret_name(key) or self.suspects([key]):
            return False
        if len(self.plain_keys) > 20_000:
            self.plain_keys.clear()
        self.plain_keys.add(key)
        return True

    def suspects(self, texts: Sequence[str]) -> bool:
        """A fast test that is True whenever `scrub` would change one of the texts."""
        # One character is found far faster than two, so each search waits on a character that it needs.
        text = "\n".join(texts)
        if ":" in text or "=" in text:
            data = text.encode("utf-8", "surrogatepass")
            if self._reversed_assignment.search(data.translate(_LOWER_WITH_COLONS)[::-1]):
                return True
            if "@" in text and _URL_PASSWORD.search(text):
                return True
        if text.rfind("earer ") >= 0:
            return True
        if ("-" in text or "_" in text or "I" in text or "J" in text) and _may_hold_a_key(text):
            return True
        return self._matches_a_pattern(texts) if self._patterns else False

    def _matches_a_pattern(self, texts: Sequence[str]) -> bool:
        return any(pattern.search(text) for pattern in self._patterns for text in texts)

    def scrub(self, text: str, known: list[str], mask: Callable[[str], str] = lambda _: REDACTED) -> str:
        """Mask what looks like a secret, and the `known` ones. Those found by name or in URLs join `known`."""
        if self.suspects([text]):
            for pattern in (*self._patterns, _PRIVATE_KEY, _TOKEN_TEXT, _BEARER):
                text = pattern.sub(lambda match: match[0] and mask(match[0]), text)
            for match in _URL_PASSWORD.finditer(text):
                track(match[2], known)
                track(unquote(match[2]), known)
            text = _URL_PASSWORD.sub(lambda match: match[1] + mask(match[2]), text)
            text = self._scrub_assignments(text, known, mask)
        for secret in known:
            if secret in text:
                text = text.replace(secret, mask(secret))
        return text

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
