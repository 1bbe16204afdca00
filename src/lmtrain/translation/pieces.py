"""What a sentence is made of: addresses, markup, numbers, words and single marks."""

import re
from functools import lru_cache

from lmtrain.files.digests import digest

UNSPACED = r"\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff"  # scripts with no spaces, which are taken letter by letter
LETTER = rf"(?:(?![{UNSPACED}])[^\W_]|[\u0300-\u036f\u0900-\u0963\u0980-\u0dff])"
TAG = r"</?[A-Za-z0-9][\w:.-]{0,40}(?: [^<>=]{1,40}=[^<>]{0,500}| )?/?>"

_LABEL = rf"(?:{LETTER}|[_-])"  # a character of a domain's name
_URL_REST = rf"(?:[!#-/:;=?@\[-`{{-~]|{LETTER})*(?:{LETTER}|[_/=#])"  # it ends at a quote or an angle bracket
_TOP_LEVEL = "com|org|net|edu|gov|mil|int|info|biz|dev|app|xyz|blog|shop|site|tech|cloud|online|[a-z]{2}"
_ADDRESSES = (
    rf"(?:https?://|ftp://|www\.){_URL_REST}",
    rf"(?<!{_LABEL}|[.+])(?:{_LABEL}|[.+]){{1,64}}@{_LABEL}+(?:\.{_LABEL}+)+",
    rf"(?<!{_LABEL}|\.){_LABEL}{{2,63}}(?:\.[a-z]{_LABEL}{{0,62}}){{0,5}}\.(?:{_TOP_LEVEL})(?!{LETTER}|_)"
    rf"(?:(?=/){_URL_REST})?",
)
_MARKUP = (
    TAG,
    r"\[/?(?:[bius]|url|color|size|font|quote|code|img|center)(?:=[^\[\]]{1,500})?\]",  # BBCode, as in games and forums
    r"\{\{[^{}]{1,80}\}\}\}?|\{%[^{}]{1,80}%\}|[$%#]?\{[^{}\s]{0,80}\}|\{\w{1,40}, ?\w{1,20}(?:, ?\w{1,20})?\}",
    r"(?<!\d)%(?:\(\w{1,40}\)|\d{1,2}\$)?[-+#0]?\d{0,3}(?:\.\d{1,2})?(?:hh|ll|[hlz])?[sdifuxXeEgGcpr@]"
    r"(?![a-z]{2})",  # printf's
    r"%[A-Z_]{2,40}%|%%|(?<!\d)%[1-9](?!\d)|\$[A-Za-z_][A-Za-z0-9_]*|(?<!\S):[a-z][a-z0-9_]+|\\[nt]",
    r"`[^`\s][^`]{0,80}(?<!\s)`|(?<!\S)--[a-z][a-z0-9-]+",
    r"&(?!apos;|quot;)(?:[a-z]{2,8}|#x?[0-9A-Fa-f]{1,6});",  # In a tokenised corpus, those two are parts of the prose.
    rf"__{LETTER}+__|_*{LETTER}+(?:_+{LETTER}+)+_*(?:\.[a-z][a-z0-9_]*)*(?:\(\))?",  # snake_case
)
PIECES = re.compile(
    rf"(?P<address>{'|'.join(_ADDRESSES)})"
    rf"|(?P<markup>{'|'.join(_MARKUP)})"
    rf"|(?P<number>\d+[.,]\d+[a-zA-Z]{{1,3}}(?!{LETTER})|\+?\d+(?:[.,:/'-]\d+)*(?!{LETTER}))"  # the first has a unit
    rf"|(?P<word>(?:[A-Z]['\u2019](?=[A-Z]))?{LETTER}+)|\S"
)


@lru_cache(maxsize=1 << 16)
def sealed(word: str) -> str:
    """Return the digest that a model keeps in place of a word, because its record is published with it."""
    return digest(word)
