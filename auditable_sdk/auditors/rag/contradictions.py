"""Notice a claim that repeats its source but negates it, or puts another number or name in its place.

Chinese, Japanese and other scripts that have no capitals to mark a name are compared a character at a time.
"""

import difflib
import functools
import re
from collections.abc import Callable
from itertools import groupby, pairwise, product

from . import vocabulary, words
from .evidence import Line, Sources
from .words import Token, stem

_JOINS = frozenset(["and", "but", "while", "because", "although", "though", "whereas", "但是", "但", "而"])
_PREFIXES = ("un", "in", "im", "il", "ir", "dis")
_IMPLIED = frozenset(map(words.stem, vocabulary.IMPLIED_NEGATIONS))
_MOST_CLAUSES = 40
_RESEMBLES = 0.6
_REPEATS = 0.8


def flipped(claim: Line, near: list[Line]) -> bool:
    """`near` holds the source sentences that most resemble the claim."""
    near = [line for line in near if max(_share(claim, line), _share(line, claim)) >= _RESEMBLES]
    whole = [line for line in near if _share(claim, line) >= _REPEATS]
    if whole and all(_only_one_denies(claim, line) or _only_one_denies(line, claim) for line in whole):
        return True
    theirs = [(clause, line, _share(claim, line)) for line in near for clause in _clauses(line)]
    for ours in _clauses(claim) if theirs else ():
        likeness = [(_share(ours, clause), shared, _share(clause, ours)) for clause, _, shared in theirs]
        best = max(likeness)
        closest = [(clause, line) for (clause, line, _), own in zip(theirs, likeness, strict=True) if own == best]
        if best[0] >= 0.5 and all(_opposed(ours, clause, claim, line) for clause, line in closest):
            return True
    return False


def _share(of: Line, within: Line) -> float:
    content = of.content
    return 1 - of.weigh(of.absent(within.known, content)) / of.weigh(content) if content else 0.0


def _clauses(line: Line) -> list[Line]:
    joins = 0

    def clause(token: words.Token) -> int:
        nonlocal joins
        joins += token.key in _JOINS
        return token.clause + joins

    return [Line.made("", list(tokens)) for _, tokens in groupby(line.tokens, clause)][:_MOST_CLAUSES]


def _negations(line: Line) -> int:
    return sum(token.kind == "negation" for token in line.tokens)


def _said(line: Line) -> list[str]:
    return [token.key for token in line.tokens if token.kind != "glue"]


def _only_one_denies(negative: Line, positive: Line) -> bool:
    """One sentence denies a phrase that the other has, and the other denies nothing."""
    if _negations(positive) or not _negations(negative) or _IMPLIED & (positive.known - negative.known):
        return False
    said, affirmed = [*_said(negative), ""], set(pairwise([*_said(positive), ""]))  # the end counts as a word
    denied = [tuple(said[at + 1 : at + 3]) for at, key in enumerate(said) if key == words.NOT]
    return any(
        phrase in affirmed and (list(pairwise(said)).count(phrase) if phrase[1] else said.count(phrase[0])) == 1
        for phrase in denied[:_MOST_CLAUSES]
    )


def _opposed(ours: Line, theirs: Line, claim: Line, line: Line) -> bool:
    """Compare a clause of the claim with a clause of a source's line."""
    own, other = _negations(ours), _negations(theirs)
    if _opposites(ours, theirs):
        return bool(own) == bool(other) and _share(line, claim) + _share(claim, line) >= 1
    if bool(own) == bool(other):
        bare = [[key for key in _said(clause) if key != words.NOT] for clause in (ours, theirs)]
        return abs(own - other) == 1 and bare[0] == bare[1]
    negative, positive = (ours, theirs) if own else (theirs, ours)
    if _IMPLIED & (positive.known - negative.known):
        return False
    mutual = min(_share(ours, theirs), _share(theirs, ours))
    if mutual < _REPEATS or positive.weigh(positive.content) < 2:
        # More differs than the negation, so it must not merely have moved to another clause.
        denying, affirming = (claim, line) if own else (line, claim)
        if _negations(affirming) >= _negations(denying) or _share(ours, theirs) < _RESEMBLES:
            return False
    said = _said(negative)
    at = said.index(words.NOT)
    return mutual == 1 or not set(said[at + 1 : at + 2] or said[at - 1 : at]).isdisjoint(_said(positive))


def _opposites(one: Line, other: Line) -> bool:
    (ours, against_us), (theirs, against_them) = _sides(_spelled(one.tokens)), _sides(_spelled(other.tokens))
    if (ours & against_them) - against_us - theirs or (against_us & theirs) - ours - against_them:
        return True
    own, others = one.known - other.known, other.known - one.known
    return any(
        prefix + key in longer
        for keys, longer in ((own, others), (others, own))
        for key in keys
        if len(key) > 2
        for prefix in _PREFIXES
    )


def _spelled(tokens: list[words.Token]) -> str:
    return " ".join(["", *(token.key for token in tokens), ""])


def _sides(spelled: str) -> tuple[set[int], set[int]]:
    """The pairs of opposites whose first side is in the text, and those whose second is."""
    first, second = (
        {n for n, pair in enumerate(_pairs()) for word in pair[side] if word in spelled} for side in (0, 1)
    )
    return first, second


@functools.cache
def _pairs() -> list[list[list[str]]]:
    return [
        [[_spelled(words.tokens(word)) for word in side.split(",")] for side in pair.split("/")]
        for pair in vocabulary.OPPOSITES
    ]


_REACH = 4  # tokens of context, each way
_MOST = 30  # numbers or names compared in one sentence
_UNITS = frozenset(map(stem, vocabulary.UNITS))
_AFTER_A_COMMAND = frozenset([None, *vocabulary.listed("the a an your it them that for to up out on with all")])
_VERSION = re.compile(r"(?:v|version|release|[A-Za-z]*[A-Z][a-z]+|iOS) \d+\.[1-9]\d*")
_COMMON_ENDING = re.compile(r"(?:(?:al|ul|[etsdn])ly|[a-z]{5}ed|tion|ment|(?:er|or|ee|nt|on|ie|ct|ng|em|nd)s)$")


class Mention:
    def __init__(self, line: Line, start: int, end: int) -> None:
        self.line, self.start, self.end = line, start, end
        self.keys = frozenset([token.key for token in line.tokens[start:end]])
        self.text = " ".join([token.text for token in line.tokens[start:end]])
        self.initials = "".join([word[0] for word in self.text.split()]).lower()
        self.is_vague = line.tokens[start].kind == "numeral"

    def is_same(self, other: "Mention") -> bool:
        is_part = self.keys <= other.keys or other.keys <= self.keys
        return is_part or self.initials in other.keys or other.initials in self.keys

    def context(self, other: "Mention") -> int:
        """How many of the tokens around the two agree. The edge of a sentence counts as one."""
        count = 0
        for ours, theirs, step in ((self.start - 1, other.start - 1, -1), (self.end, other.end, 1)):
            for n in range(_REACH):
                key = _key(self.line, ours + n * step)
                if key != _key(other.line, theirs + n * step):
                    break
                count += 1
                if key is None:
                    break
        return count


def _key(line: Line, place: int) -> str | None:
    return line.tokens[place].key if 0 <= place < len(line.tokens) else None


def numbers(line: Line) -> list[Mention]:
    places = [place for place, token in enumerate(line.tokens) if token.kind in ("number", "numeral")]
    return [Mention(line, place, place + 1) for place in places[:_MOST]]


def names(line: Line) -> list[Mention]:
    """Runs of capitalised words."""
    tokens = line.tokens
    runs: list[list[int]] = []
    for place, token in enumerate(tokens):
        if token.kind == "word" and token.text != token.text.lower() and (place or _opens_with_name(line)):
            if runs and runs[-1][1] == place and tokens[place - 1].clause == token.clause:
                runs[-1][1] += 1
            else:
                runs.append([place, place + 1])
    return [Mention(line, start, end) for start, end in runs[:_MOST]]


def _opens_with_name(line: Line) -> bool:
    """The first word is capitalised anyway: rule out commands and common nouns."""
    word = line.tokens[0].text
    if word in vocabulary.NAMES or (word.isupper() and len(word) > 1):
        return True
    return _key(line, 1) not in _AFTER_A_COMMAND and not _COMMON_ENDING.search(word)


def unknown(mentions: list[Mention], sources: Sources) -> list[Mention]:
    return [mention for mention in mentions if not (mention.is_vague or mention.keys <= sources.keys)]


def swapped(
    claim: Line, near: list[Line], sources: Sources, mentions: Callable[[Line], list[Mention]]
) -> tuple[str, str] | None:
    """What the claim has, and what the source has in its place."""
    ours = mentions(claim)
    theirs = [mention for line in near for mention in mentions(line)] if ours else []
    for mention in ours:
        own = max((mention.context(other) for other in theirs if mention.is_same(other)), default=0)
        rivals = [other for other in theirs if not mention.is_same(other) and not _listed_together(mention, other)]
        rival = max(rivals, key=mention.context, default=None)
        if rival is None:
            continue
        if mention.is_vague or mention.keys <= sources.keys:
            if mention.context(rival) >= max(4, own + 2) and _repeats(claim, rival.line, mention, 0.9):
                return mention.text, rival.text
            continue
        for other in sorted(rivals, key=mention.context, reverse=True):
            dropped = other.keys - claim.known
            if not dropped or any(_akin(a, b) for a in dropped for b in mention.keys - other.keys):
                continue  # it is still there, perhaps as "Korean" for "Korea"
            if mention.context(other) >= 2 and _repeats(claim, other.line, mention, 0.6):
                return mention.text, other.text
            if other.line is near[0] and not other.is_vague and _repeats(claim, other.line, mention, 0.9):
                return mention.text, other.text
    return None


def moved_number(claim: Line, near: list[Line]) -> tuple[str, str] | None:
    """A number from elsewhere in the sources, in a claim that otherwise repeats a sentence with another."""
    for number in numbers(claim):
        repeated = [line for line in near if _repeats(claim, line, number, 1)]
        if number.is_vague or any(number.keys <= line.known for line in repeated):
            continue
        for other in (other for line in repeated for other in numbers(line)):
            beside = [(_key(m.line, m.start - 1), _key(m.line, m.end)) for m in (number, other)]
            if not (other.is_vague or other.keys <= claim.known) and any(
                a and a == b for a, b in zip(*beside, strict=True)
            ):
                return number.text, other.text
    return None


def moved_name(claim: Line, near: list[Line]) -> tuple[str, str] | None:
    """A name from elsewhere in the sources, in a claim that has all the other words of a sentence, and no more."""
    for name in names(claim):
        repeated = [line for line in near if _repeats(claim, line, name, 1)]
        if any(name.keys & line.known for line in repeated):
            continue
        for other in (other for line in repeated for other in names(line)):
            if not (name.is_same(other) or other.keys & claim.known) and _repeats(other.line, claim, other, 1):
                return name.text, other.text
    return None


def swapped_version(claim: Line, near: list[Line]) -> tuple[str, str] | None:
    """As amounts 3.1 and 3.10 are one number, and after a product's name they are two."""
    ours = _versions(claim)
    theirs = [version for line in near for version in _versions(line)] if ours else []
    for key, text in ours:
        if (spellings := [other for same, other in theirs if same == key]) and text not in spellings:
            return text, spellings[0]
    return None


def _versions(line: Line) -> list[tuple[tuple[str, str], str]]:
    return [
        ((name.key, number.key), number.text)
        for place, (name, number) in enumerate(pairwise(line.tokens))
        if (name.kind, number.kind) == ("word", "number")
        and _VERSION.fullmatch(f"{name.text} {number.text}")
        and _key(line, place + 2) not in _UNITS
    ]


def swapped_unit(claim: Line, near: list[Line]) -> tuple[str, str] | None:
    """The same figure in another unit: 30 weeks for 30 days."""
    ours = numbers(claim)
    theirs = [number for line in near for number in numbers(line)] if ours else []
    for number, (unit_of, joiner) in product(ours, [(_unit, " "), (_period, " per ")]):
        units = [unit_of(other) for other in theirs if other.keys == number.keys]
        if (own := unit_of(number)) and units and all(unit and unit.key != own.key for unit in units):
            return f"{number.text}{joiner}{own.text}", f"{number.text}{joiner}{units[0] and units[0].text}"
    return None


def _unit(number: Mention) -> Token | None:
    following = [token for token in number.line.tokens[number.end : number.end + 2] if token.key != "个"]
    return following[0] if following and following[0].key in _UNITS else None


def _period(number: Mention) -> Token | None:
    """Of a rate, as in $25 per month."""
    following = number.line.tokens[number.end : number.end + 3]
    return next((unit for per, unit in pairwise(following) if per.key in ("per", "a") and unit.key in _UNITS), None)


def _akin(one: str, other: str) -> bool:
    return one.isalpha() and min(len(one), len(other)) > 3 and (one.startswith(other) or other.startswith(one))


def _repeats(claim: Line, line: Line, but: Mention, share: float) -> bool:
    rest = [i for i in claim.content if not but.start <= i < but.end]
    return bool(rest) and claim.weigh(claim.absent(line.known, rest)) <= (1 - share) * claim.weigh(rest)


def _listed_together(ours: Mention, theirs: Mention) -> bool:
    """Whether the source has both in one list, whose order says nothing."""
    if not ours.keys <= theirs.line.known:
        return False
    tokens, own = theirs.line.tokens, ours.keys - theirs.keys
    for place, token in enumerate(tokens):
        if token.key in own:
            between = tokens[min(place + 1, theirs.end) : max(place, theirs.start)]
            if all(t.key in ("and", "or") or t.kind == "number" or t.text[0].isupper() for t in between):
                return True
    return False


_TITLED = re.compile("([\u3400-\u9fff\u30a0-\u30ff]{2,4})(?:さん|氏)")


def swapped_unspaced(claim: Line, near: list[Line]) -> tuple[str, str] | None:
    """A short replacement in a sentence that is otherwise repeated."""
    if not near or not any(token.kind == "character" for token in claim.tokens):
        return None
    ours, theirs = claim.tokens[:300], near[0].tokens[:300]
    matcher = difflib.SequenceMatcher(None, [t.key for t in ours], [t.key for t in theirs], autojunk=False)
    changes = matcher.get_opcodes()
    kept = sum(end - start for change, start, end, _, _ in changes if change == "equal")
    for change, start, end, first, last in changes:
        new, old = _characters(ours[start:end]), _characters(theirs[first:last])
        if change != "replace" or not new or not old or new in near[0].text or old in claim.text:
            continue
        before = "".join(token.key for token in ours[max(0, start - 2) : start])
        after = "".join(token.key for token in ours[end : end + 2])
        rest = kept / max(1, len(ours) - (end - start))
        if _looks_like_name(before, new, after) and _looks_like_name(before, old, after) and rest >= 0.5:
            return new, old
        synonyms = set(new) & set(old) or any(new in group and old in group for group in vocabulary.CHINESE_SYNONYMS)
        if not synonyms and rest >= 0.8 and min(len(new), len(old)) >= 2 and max(len(new), len(old)) <= 8:
            return new, old
    people = _stranger(claim, near[0]), _stranger(near[0], claim)
    return (people[0], people[1]) if all(people) and kept >= len(ours) / 2 else None


def _stranger(line: Line, other: Line) -> str:
    """A person whom the other sentence lacks: by a title, or as two or three characters that begin with a surname."""
    if titled := next((name for name in _TITLED.findall(line.text) if name not in other.text), ""):
        return str(titled)
    absent = set(line.absent(other.known, line.content))
    for is_absent, run in groupby(range(len(line.tokens)), absent.__contains__):
        text = "".join(line.tokens[place].key for place in run)
        if is_absent and len(text) in (2, 3) and text[0] in vocabulary.CHINESE_SURNAMES:
            return text
    return ""


def _characters(tokens: list[Token]) -> str:
    kept = [token for token in tokens if token.kind in ("character", "glue") and not token.key.isascii()]
    return "".join(token.key for token in kept) if any(token.weight for token in kept) else ""


def _looks_like_name(before: str, text: str, after: str) -> bool:
    if len(text) <= 3 and not vocabulary.CHINESE_SURNAMES.isdisjoint(before[-1:] + text[0]):
        return True
    around = {text, before[-1:] + text, text + after[:1]}
    return bool(around & vocabulary.CHINESE_PLACES) or after.startswith(vocabulary.CHINESE_NAME_ENDINGS)
