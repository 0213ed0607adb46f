"""Find the secrets on a command line, given as a list of words or as text.

A long flag says what it takes, and so does a setting's name after `config set`. A short flag differs from program
to program, so it counts only after a listed one.
"""

import re
from collections.abc import Callable, Iterator, Sequence

Hides = Callable[[str, str], bool]  # whether a name makes a value secret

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
_JOINED = {
    **dict.fromkeys(["mysql", "mysqldump", "mysqladmin", "mysqlimport", "mysqlsh", "mariadb", "mariadb-dump"], "-p"),
    **dict.fromkeys(["7z", "7za", "rar", "unrar"], "-p"),
}
_LOGIN = {
    "curl": re.compile(r"-[fiIkLsSv]*[uU]|--(?:proxy-)?user(?:=|\Z)"),
    **dict.fromkeys(["http", "https", "xh"], re.compile("-a")),
    **dict.fromkeys(["smbclient", "rpcclient"], re.compile(r"-U|--user(?:=|\Z)")),
    "lftp": re.compile("-u"),
}
_ANY_LOGIN = re.compile(r"--(?:\w+-)?(?:auth|creds)(?:=|\Z)")
_PASSWORD_FLAGS = {"-passin", "-passout", "--oauth2-bearer"}
_USER = re.compile(r"[^:%,]*+[:%,](?=.)", re.S)
_COOKIE_FLAG = re.compile(r"-[fiIkLsSv]*b")  # curl's, which takes a file unless its word has an equals sign
_COOKIE_NAME = re.compile(r"[^=]*+=(?=.)", re.S)
_SETTERS = "config set", "configure set", "git config"
_NAMED = re.compile(r"--?(?!no-|ask-|prompt-|show-|with-|use-|skip-|generate-)([A-Za-z][\w.-]{1,80}+)(=|\Z)")
# Another flag, a variable, a port mapping, or prose about the flag.
_NO_SECRET = re.compile(
    r"--[a-z-]+(?:=.*)?|-[A-Za-z]?|\$[A-Z_]+\d?|\$[{(].*|<.*>|[|&<>]+|\d+:\d+|\[redacted(?::\w{24})?\].*"
    r"|(?:flag|option|argument|is|to|and|or|for|with|instead)[.,]?|"
)
# Added to a word of a text: it goes on in quotes, or it ends a command.
_GOES_ON, _ENDS = "\0", "\1"
_FLAG = re.compile(r"""-(?<![^\s"'`]-)-?[A-Za-z]""", re.ASCII)
_SETTER = re.compile(r"config(?:(?:ure)?\W{1,8}set\b|(?<=git config)|\\?[\"'],)")
_LINE = re.compile(r"(?:[^\n]|(?<=[\\,])\n)++")
_WORD = re.compile(r"""(?!,(?:[\s"']|b["']|\\")|b["']|\\(?:["\s]|\Z))(?:[^\s"'`\\]|\\(?!"))++""")
_QUOTED = re.compile(r"""\\"((?:[^"\\\n]|\\(?!"))*+)|"((?:[^"\\\n]|\\.)*+)|'([^'\n]*+)""")


def secrets_in(words: Sequence[str], hides: Hides) -> Iterator[tuple[int, int]]:
    """The place of each word that ends in a secret, and where in the word that starts."""
    program = previous = command = ""
    for place, word in enumerate(words):
        name, lead = "", None  # the name that must be a secret's, and what comes before the secret in its word
        if word[:1] != "-":
            last = word[-40:].rpartition("/")[2].lstrip("$(").removesuffix(".exe")
            is_setting, command, previous = command in _SETTERS, f"{previous} {last}", last
            known = command if last == "login" else last
            if known in _PASSWORD or known in _JOINED or known in _LOGIN:
                program = known
            elif word in ("|", "||", "&&") or word.endswith(_ENDS):
                program = ""
            if not is_setting or "=" in word:
                continue
            start, name = len(word), word
        elif login := _ANY_LOGIN.match(word) or (program in _LOGIN and _LOGIN[program].match(word)):
            start, lead = login.end(), _USER
        elif program == "curl" and (cookie := _COOKIE_FLAG.match(word)):
            start, lead = cookie.end(), _COOKIE_NAME
        elif word[:2] == _PASSWORD.get(program) and (len(word) == 2 or program != "openssl"):
            start, program = 2, ""  # `sshpass -p X ssh -p 22`
        elif word[:2] == _JOINED.get(program) and len(word) > 2:
            start = 2
        elif named := _NAMED.match(word):
            start, name = named.end(), "" if word in _PASSWORD_FLAGS else named[1]
        else:
            continue
        if start == len(word):
            place, start = place + 1, 0
        value = words[place][start:] if place < len(words) else ""
        value = value.removesuffix(";" + _ENDS)
        if lead:
            found = lead.match(value)
            start, value = (start + found.end(), value[found.end() :]) if found else (0, "")
        if not _NO_SECRET.fullmatch(value) and (not name or hides(name, value)):
            yield place, start


def spans(text: str, hides: Hides) -> Iterator[tuple[int, int]]:
    """Quotes only part words, so that a command is also found inside another, in JSON or as a printed list."""
    for line in _LINE.finditer(text) if _FLAG.search(text) or _SETTER.search(text) else ():
        if not (_FLAG.search(line[0]) or _SETTER.search(line[0])):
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
        for place, start in secrets_in(words, hides):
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
