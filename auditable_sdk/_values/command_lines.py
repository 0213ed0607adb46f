"""Find the secrets on a command line, given as a list of words or as text.

A long flag says what it takes. A short one differs from program to program, so it counts only after a listed one.
"""

import re
from collections.abc import Callable, Iterator, Sequence

IsSecret = Callable[[str], bool]

# The flags that take a password in the next word or joined on; only joined on; and after a user's name.
_PASSWORD = {
    **dict.fromkeys(["sshpass", "mongo", "mongosh", "mongodump", "mongorestore", "mongoexport", "mongoimport"], "-p"),
    **dict.fromkeys([f"{tool} login" for tool in ("docker", "podman", "buildah", "skopeo", "registry")], "-p"),
    **dict.fromkeys([f"{tool} login" for tool in ("az", "acr", "oc", "cf")], "-p"),
    **dict.fromkeys(["cqlsh", "cypher-shell", "twine"], "-p"),
    **dict.fromkeys(["sqlcmd", "bcp", "zip", "unzip", "ipmitool", "mosquitto_pub", "mosquitto_sub"], "-P"),
    **dict.fromkeys(["ldapsearch", "ldapadd", "ldapmodify", "ldapdelete", "ldappasswd", "ldapwhoami"], "-w"),
    **dict.fromkeys(["redis-cli", "valkey-cli"], "-a"),
    "openssl": "-k",
    "ssh-keygen": "-N",
}
_JOINED = dict.fromkeys(
    [
        "mysql",
        "mysqldump",
        "mysqladmin",
        "mysqlimport",
        "mysqlsh",
        "mariadb",
        "mariadb-dump",
        "7z",
        "7za",
        "rar",
        "unrar",
    ],
    "-p",
)
_LOGIN = {
    "curl": re.compile(r"-[fiIkLsSv]*[uU]|--(?:proxy-)?user(?:=|\Z)"),
    **dict.fromkeys(["http", "https", "xh"], re.compile("-a")),
    **dict.fromkeys(["smbclient", "rpcclient"], re.compile(r"-U|--user(?:=|\Z)")),
    "lftp": re.compile("-u"),
}
_ANY_LOGIN = re.compile(r"--(?:\w+-)?(?:auth|creds)(?:=|\Z)")
_PASSWORD_FLAGS = {"-passin", "-passout", "--oauth2-bearer"}
_USER = re.compile(r"[^:%,]*+[:%,](?=.)", re.S)
_NAMED = re.compile(r"--?(?!no-|ask-|prompt-|show-|with-|use-|skip-|generate-)([A-Za-z][\w.-]{1,80}+)(=|\Z)")
# Another flag, a variable, a port mapping, or prose about the flag.
_NO_SECRET = re.compile(
    r"--[a-z-]+(?:=.*)?|-[A-Za-z]?|\$[A-Z_]+\d?|\$[{(].*|<.*>|[|&<>]+|\d+:\d+|\[redacted(?::\w{24})?\].*"
    r"|(?:flag|option|argument|is|to|and|or|for|with|instead)[.,]?|"
)
# Added to a word of a text: it goes on in quotes, or it ends a command.
_GOES_ON, _ENDS = "\0", "\1"
_FLAG = re.compile(r"""-(?<![^\s"'`]-)-?[A-Za-z]""", re.ASCII)
_LINE = re.compile(r"(?:[^\n]|(?<=[\\,])\n)++")
_WORD = re.compile(r"""(?!,(?:[\s"']|b["']|\\")|b["']|\\(?:["\s]|\Z))(?:[^\s"'`\\]|\\(?!"))++""")
_QUOTED = re.compile(r"""\\"((?:[^"\\\n]|\\(?!"))*+)|"((?:[^"\\\n]|\\.)*+)|'([^'\n]*+)""")


def secrets_in(words: Sequence[str], is_secret: IsSecret) -> Iterator[tuple[int, int]]:
    """The place of each word that ends in a secret, and where in the word that starts."""
    program = previous = ""
    for place, word in enumerate(words):
        if word[:1] != "-":
            name = word[-40:].rpartition("/")[2].lstrip("$(").removesuffix(".exe")
            if name == "login":
                name = f"{previous} login"
            if name in _PASSWORD or name in _JOINED or name in _LOGIN:
                program = name
            elif word in ("|", "||", "&&") or word.endswith(_ENDS):
                program = ""
            previous = name
            continue
        login = _ANY_LOGIN.match(word) or (program in _LOGIN and _LOGIN[program].match(word))
        named = _NAMED.match(word)
        if login:
            start = login.end()
        elif word[:2] == _PASSWORD.get(program) and (len(word) == 2 or program != "openssl"):
            start, program = 2, ""  # `sshpass -p X ssh -p 22`
        elif word[:2] == _JOINED.get(program) and len(word) > 2:
            start = 2
        elif named and (word in _PASSWORD_FLAGS or is_secret(named[1])):
            start = named.end()
        else:
            continue
        if start == len(word):
            place, start = place + 1, 0
        value = words[place][start:] if place < len(words) else ""
        value = value.removesuffix(";" + _ENDS)
        if login:
            user = _USER.match(value)
            start, value = (start + user.end(), value[user.end() :]) if user else (0, "")
        if not _NO_SECRET.fullmatch(value):
            yield place, start


def spans(text: str, is_secret: IsSecret) -> Iterator[tuple[int, int]]:
    """Quotes only part words, so that a command is also found inside another, in JSON or as a printed list."""
    for line in _LINE.finditer(text) if _FLAG.search(text) else ():
        if not _FLAG.search(line[0]):
            continue
        found = list(_WORD.finditer(text, *line.span()))
        words = [word[0] for word in found]
        quotes, counted = 0, line.start()
        for index, word in enumerate(found[:-1]):
            is_joined = found[index + 1].start() == word.end() + 1 and text[word.end()] in "'\""
            if is_joined and (word[0] == "-p" or word[0][-1] == ":"):
                words[index] += _GOES_ON
            elif word[0][-1] == ";":
                quotes += text.count("'", counted, word.end()) + text.count('"', counted, word.end())
                words[index], counted = word[0] + ("" if quotes % 2 else _ENDS), word.end()
        done = 0
        for place, start in secrets_in(words, is_secret):
            place, start = (place + 1, 0) if words[place][start:] == _GOES_ON else (place, start)
            begin, end = found[place].span()
            if begin < done or found[place][0].startswith("[redacted"):
                continue
            if text[begin - 1 : begin] in ("'", '"'):
                quoted = _QUOTED.match(text, begin - 1 - (text[begin - 2 : begin] == '\\"'))
                end = max(end, quoted.end()) if quoted else end
            elif text[end - 1] == ";" and end - 1 > begin + start:
                end -= 1
            done = end
            yield begin + start, end
