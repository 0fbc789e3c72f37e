"""Tell from its name whether a variable, an argument or a URL's parameter holds a secret."""

import itertools
import os
import re
from collections.abc import Iterator, Sequence

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+")
_SECRET = re.compile(
    r"\w*(secrets?|password|passwd|passphrase|credentials?|(api|access|secret|private)keys?)"
)
# These are secrets at the end of a name, and often something else inside one, as in --token-mixer.
_SECRET_AT_THE_END = re.compile(r"\w*token|pass|pat|pwd|authorization")
_SOMETIMES_SECRET = {"key", "keys", "token", "tokens", "auth", "sig", "signature"}
_KIND_OF_KEY = re.compile(r"\b(api|access|secret|private|license) keys?\b")
_ABOUT_A_SECRET = {"path", "file", "dir", "name", "type", "url", "helper", "provider", "backend", "store"}
_OF_A_VOCABULARY = re.compile(
    r"\b(eos|bos|eot|eod|pad|padding|unk|sep|cls|mask|special|stop|start|end|image|video|audio|"
    r"max|min|num|per|next|first|last|new) token\b"
)
_SWITCHES = {"use", "no", "with", "ask", "disable", "enable"}
_LOOKS_GENERATED = re.compile(r"\S{16,}")

_NAME = r"(?<![\w.-])(?P<name>[\w.-]+)"
_VALUE = r"""(?:(?:Bearer|Basic|token) )?(?P<value>"[^"]*"|'[^']*'|[^\s"';&|=][^\s"';&|]*)"""
# They look ahead, so that a pair inside another's value is found too: --env=HF_TOKEN=X.
_PAIR = re.compile(rf"""(?={_NAME}(?: ?= ?|["']: ?|: ){_VALUE})""")
_FLAG = re.compile(rf"(?<!\S)(?=(?P<name>--?[\w.-]+)[\s\\]+(?!-){_VALUE})")
_WHOLE_PAIR = re.compile(r"([\w.+-]+)=(.+)", re.DOTALL)
_WHOLE_FLAG = re.compile(r"--?[\w.-]+")
_TAKES_A_SCRIPT = re.compile(r"-\w*c")  # As in `bash -ec`.
_REFERENCE = re.compile(r"\$\{?([A-Z_][A-Z0-9_]*)\}?|\$(\{\{|\().*")

_USER_IN_URL = re.compile(r"""(?<=://)(?!git@)[^/\s"<>]+(?=@)""")
_PARAMETER_IN_URL = re.compile(r"""[?&](?P<name>[\w.-]+)=(?P<value>[^\s&#"'<>]+)""")


def is_secret(name: str, value: str) -> bool:
    words = [word.lower() for word in _WORD.findall(name)]
    phrase = " ".join(words)
    if not words or words[-1] in _ABOUT_A_SECRET:
        return False
    certain = (
        any(map(_SECRET.fullmatch, words))
        or _KIND_OF_KEY.search(phrase)
        or _SECRET_AT_THE_END.fullmatch(words[-1])
    )
    if certain and words[0] not in _SWITCHES and not _OF_A_VOCABULARY.search(phrase):
        return not _is_path(value)
    possible = certain or not _SOMETIMES_SECRET.isdisjoint(words)
    return bool(possible and _LOOKS_GENERATED.fullmatch(value)) and not _is_path(value)


def in_command(words: Sequence[str]) -> Iterator[str]:
    """The secrets among a command's words, and inside those that are scripts."""
    for previous, word in itertools.pairwise(["", *words]):
        pairs = [(found["name"], found["value"]) for each in (_PAIR, _FLAG) for found in each.finditer(word)]
        pairs += [(name, value.partition(",")[0]) for name, value in pairs if value[0] not in "\"'"]
        pairs = [(name, value.strip("\"'")) for name, value in pairs]
        if (whole := _WHOLE_PAIR.fullmatch(word)) and not _TAKES_A_SCRIPT.fullmatch(previous):
            pairs.append((whole[1], whole[2]))
        if _WHOLE_FLAG.fullmatch(previous) and not _WHOLE_FLAG.fullmatch(word.partition("=")[0]):
            pairs.append((previous, word))
        yield from (_meant(value) for name, value in pairs if is_secret(name, value))
        for start, end in in_urls(word):
            user, colon, password = word[start:end].partition(":")
            # A user's name alone is a token only if it looks like one.
            yield from [_meant(password)] if colon else []
            yield from [_meant(user)] if _LOOKS_GENERATED.fullmatch(user) else []


def in_urls(text: str) -> Iterator[tuple[int, int]]:
    """Where the URLs in `text` hold credentials."""
    if "://" in text:
        yield from (found.span() for found in _USER_IN_URL.finditer(text))
        parameters = _PARAMETER_IN_URL.finditer(text)
        yield from (found.span("value") for found in parameters if is_secret(found["name"], found["value"]))


def _meant(value: str) -> str:
    """In a script, $NAME stands for the secret, and is none itself."""
    reference = _REFERENCE.fullmatch(value)
    return os.environ.get(reference[1] or "", "") if reference else value


def _is_path(value: str) -> bool:
    """A key in base64 may start with a slash too, but not with a folder of this machine."""
    return value.startswith(("./", "../", "~/")) or (
        value.startswith("/") and os.path.isdir("/" + value.split("/")[1])
    )
