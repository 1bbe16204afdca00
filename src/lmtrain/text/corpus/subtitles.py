"""The spoken lines of subtitles: SubRip, WebVTT, YouTube's SBV and SubStation Alpha."""

import html
import itertools
import re
from collections.abc import Iterable, Iterator

SUBTITLE_SUFFIXES = (".srt", ".vtt", ".sbv", ".ass", ".ssa")

_TIME = r"\d+:\d\d?(?::\d\d?)?(?:[.,:]\d+)?"
_TIMING = rf"[ \t]*(?:{_TIME} *--> *{_TIME}.*|\d+:\d\d:\d\d\.\d+,{_TIME}[ \t]*)"
_START = re.compile(rf"WEBVTT\b|\[Script Info\]|(?:\d+\s*\n)?{_TIMING}$", re.MULTILINE)
_WORD_TIME = re.compile(rf"<{_TIME}>")
_STYLE = re.compile(rf"(?i)</?(?:[ibusc]|v|font|lang|ruby|rt)(?:[ .][^<>]*)?>|<{_TIME}>|\{{\\[^{{}}]*\}}")


def is_subtitles(start: str) -> bool:
    """Whether a text that starts so is subtitles. They are often saved as .txt, so the suffix cannot tell."""
    return bool(_START.match(start.lstrip()))


def spoken_lines(start: str, lines: Iterable[str]) -> Iterator[str]:
    """Yield the text of each cue, without numbers, time codes, styles or notes."""
    cues: Iterator[str]
    if start.lstrip().startswith("["):
        events = (line.split(",", 9)[-1] for line in lines if line.startswith("Dialogue:"))
        cues = (line for event in events for line in re.split(r"\\[Nn]", event.replace(r"\h", " ")))
    else:
        cues = _cue_lines(lines, has_notes=start.lstrip().startswith("WEBVTT"))
    rolls, last = False, None
    for line in cues:
        rolls = rolls or bool(_WORD_TIME.search(line))  # automatic captions show each line again as they scroll
        text = re.sub(r"&#?\w{1,8};", lambda entity: html.unescape(entity[0]), _STYLE.sub("", line)).strip()
        if text and not (rolls and text == last):
            yield f"{(last := text)}\n"


def _cue_lines(lines: Iterable[str], has_notes: bool) -> Iterator[str]:
    is_timing, in_cue = re.compile(_TIMING).fullmatch, False
    for line, following in itertools.pairwise(itertools.chain(lines, [""])):
        if is_timing(line):
            in_cue = True
        elif not line and has_notes:  # WebVTT ends a cue at an empty line, where SubRip's may hold one
            in_cue = False
        elif in_cue and not (line.strip("\ufeff \t").isdecimal() and is_timing(following)):
            yield line
