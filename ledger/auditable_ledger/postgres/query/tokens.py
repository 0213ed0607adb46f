"""Cut a statement into tokens, and nest them by their parentheses. No I/O.

The server is never sent the text as it came, only these tokens with spaces between. So it cannot
find a name in what was taken here for a string or a comment.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from ...errors import ONE_SELECT, QueryError

DEEPEST = 50  # respelling can take ten of Python's frames for each level

_LETTER = r"A-Za-z_\x80-\U0010ffff"
_TOKEN = re.compile(
    rf"""(?P<space>[ \t\n\r\f\ufeff]+|--[^\n\r]*|/\*.*?(?:\*/|\Z))
    |(?P<string>[eE]'(?:[^'\\]|\\.|'')*+'|'(?:[^']|'')*+'|\$(?P<tag>[A-Za-z_]*)\$.*?\$(?P=tag)\$)
    |(?P<blob>[xX]'[0-9a-fA-F]*')
    |(?P<quoted>"(?:[^"]|"")++"|`[^`"]++`)
    |(?P<parameter>\?[0-9]{{0,5}}|\$[0-9]{{1,5}}|[:@$][{_LETTER}][{_LETTER}0-9]*+(?!\$))
    |(?P<word>[{_LETTER}][{_LETTER}0-9$]*)
    |(?P<number>(?>(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?)(?![{_LETTER}]))
    |(?P<sign>::|->>?|\#>>?|[<>=!]=|<>|<<|>>|\|\||!?~~?\*?|@>|<@(?![{_LETTER}])|&&|[-+*/%<>=&|^#()\[\],.;:])""",
    re.VERBOSE | re.DOTALL,
)
_LOWER = {code: code + 32 for code in range(ord("A"), ord("Z") + 1)}  # PostgreSQL folds no other letter


@dataclass
class Token:
    """`text` is what the server gets. A group is a pair of parentheses, and `start` and `end` are in the source."""

    kind: str
    text: str
    start: int = 0
    end: int = 0
    inside: list["Token"] = field(default_factory=list)

    @property
    def key(self) -> str:
        """A keyword, in lower case, or a sign. It is empty for anything else."""
        return self.text if self.kind in ("word", "sign") else ""

    @property
    def name(self) -> str:
        """What it would be called in the catalogue."""
        return self.text[1:-1].replace('""', '"') if self.kind == "quoted" else self.text * (self.kind == "word")


NOTHING = Token("nothing", "")


def parsed(sql: str) -> list[Token]:
    """The one statement that `sql` holds, less its semicolon."""
    levels = [Token("group", "")]
    ended = False
    for token in _tokens(sql):
        if token.key == ";":
            ended = True
        elif ended:
            raise QueryError(f"there is more than one statement, and {ONE_SELECT}")
        elif token.key == "(":
            if len(levels) > DEEPEST:
                raise QueryError(f"the statement has parentheses over {DEEPEST} deep. Simplify it.")
            levels[-1].inside.append(group := Token("group", "", token.start))
            levels.append(group)
        elif token.key != ")":
            levels[-1].inside.append(token)
        elif len(levels) > 1:
            levels.pop().end = token.end
        else:
            raise QueryError('syntax error: a ")" closes nothing')
    if len(levels) > 1:
        raise QueryError('syntax error: a "(" is never closed')
    return levels[0].inside


def _tokens(sql: str) -> Iterator[Token]:
    if found := re.search(r"[\0\ud800-\udfff]", sql):
        raise QueryError(f"the statement holds {found[0]!a}, which is not text. Remove it.")
    at = 0
    while at < len(sql):
        if not (found := _TOKEN.match(sql, at)):
            raise QueryError(f"syntax error: unrecognized token, or a quote never closed, at {sql[at : at + 20]!r}")
        kind, text = str(found.lastgroup), found[0]
        if kind == "word":
            text = text.translate(_LOWER)
        elif kind == "blob":
            text = f"decode({text[1:]}, 'hex')"
        elif text.startswith("`"):
            text = f'"{text[1:-1]}"'
        if kind != "space":
            yield Token(kind, text, at, found.end())
        at = found.end()


def written(tokens: list[Token]) -> str:
    return " ".join(f"({written(token.inside)})" if token.kind == "group" else token.text for token in tokens)


def in_context(tokens: list[Token]) -> Iterator[tuple[Token, Token, Token]]:
    """Every token at any depth, in order, between its neighbours."""
    for before, token, after in zip([NOTHING, *tokens], tokens, [*tokens[1:], NOTHING], strict=False):
        yield before, token, after
        if token.inside:
            yield from in_context(token.inside)


def split(tokens: list[Token]) -> list[list[Token]]:
    """At its commas."""
    parts: list[list[Token]] = [[]]
    brackets = 0
    for token in tokens:
        brackets += (token.key == "[") - (token.key == "]")
        if token.key == "," and not brackets:
            parts.append([])
        else:
            parts[-1].append(token)
    return parts
