"""The files of translation tools, as records with a text for each language: TMX, XLIFF, gettext's and Anki's."""

import html
import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from xml.etree import ElementTree

import polib

from lmtrain.errors import UserError, as_user_error
from lmtrain.files.archives import is_pipe, open_unpacked
from lmtrain.files.paths import suffix_of
from lmtrain.files.records import Records, format_of, numbered
from lmtrain.files.tables import read_rows
from lmtrain.files.text import read_chunks, split_at

_XLIFF_SUFFIXES = (".xlf", ".xliff", ".sdlxliff", ".mqxliff")
MEMORY_SUFFIXES = (".tmx", ".po", *_XLIFF_SUFFIXES)

_FORMATTING = {"bpt", "ept", "it", "ph", "ut"}  # these hold the codes of the original document, and no words
_DEEPEST = 50
_UNTRANSLATED = ("new", "needs-translation")  # the states of a target that only repeats its source
_ALL_PLURAL_FORMS = 6  # zero, one, two, few, many and other, as in Arabic. Fewer forms start with that for one.
_CREDITS = ("translator-credits", "translator_credits")  # Translators answer these with their names and addresses.
_ANKI_SETTING = re.compile(r"#(separator|html|tags|columns|notetype|deck|if matches|\w+ column):(.*)", re.IGNORECASE)
_ANKI_SEPARATORS = {"tab": "\t", "comma": ",", "semicolon": ";", "space": " ", "pipe": "|", "colon": ":"}

Unit = dict[str, str]  # a text by its language


def memory_records(path: Path, encoding: str | None) -> Records | None:
    """Return the units of such a file, with the source's language first. It is None for any other file."""
    suffix = suffix_of(path)
    if suffix == ".tmx":
        return _tmx_records(path)
    if suffix in _XLIFF_SUFFIXES:
        return _with_every_language(list(_xliff_units(path)), path)
    if suffix == ".po":
        return numbered(_po_units(path, encoding), path)
    if is_pipe(path) or format_of(path) != "text":
        return None
    lines = split_at("\n", read_chunks(path, encoding), path)
    settings = [found.groups() for found in itertools.takewhile(bool, map(_ANKI_SETTING.match, lines)) if found]
    return _anki_records(path, encoding, settings) if settings else None


def _with_every_language(units: list[Unit], path: Path, source: str = "") -> Records:
    languages = sorted(dict.fromkeys(language for unit in units for language in unit), key=lambda one: one != source)
    return numbered((dict.fromkeys(languages) | unit for unit in units), path)


def _elements(path: Path, form: str) -> Iterator[ElementTree.Element]:
    """Yield each element once it is whole. XML names its own encoding."""
    kinds = ElementTree.ParseError, ValueError, LookupError
    with open_unpacked(path) as file, as_user_error(f"Cannot read {path} as {form}", "Export it again.", *kinds):
        yield from (element for _, element in ElementTree.iterparse(file))


def _tmx_records(path: Path) -> Records:
    units = []
    source = ""
    for element in _elements(path, "TMX"):
        if _tag(element) == "header":
            source = element.get("srclang", "").lower()
        elif _tag(element) == "tu":
            variants = [one for one in element if _tag(one) == "tuv"]
            units.append({_language(one): _text_of(one, "seg", path) for one in variants})
            element.clear()
    return _with_every_language(units, path, source)


def _xliff_units(path: Path) -> Iterator[Unit]:
    """Version 1 has a `trans-unit` in a `file` that names its languages, and version 2 a `segment` in an `xliff`."""
    pairs = []
    for element in _elements(path, "XLIFF"):
        if _tag(element) in ("trans-unit", "unit"):
            for segment in element.findall("{*}segment") or [element]:
                states = [target.get("state") for target in segment.findall("{*}target")]
                is_done = element.get("translate") != "no" and not set(states).intersection(_UNTRANSLATED)
                for text, translation in _xliff_sentences(segment, path):
                    is_copy = segment.get("state") == "initial" and text == translation
                    pairs.append((text, translation if is_done and not is_copy else ""))
            element.clear()
        elif _tag(element) == "xliff" or "source-language" in element.attrib:
            source = element.get("source-language") or element.get("srcLang")
            languages = _two_names(source, element.get("target-language") or element.get("trgLang"))
            yield from (dict(zip(languages, pair, strict=True)) for pair in pairs)
            pairs = []


def _xliff_sentences(segment: ElementTree.Element, path: Path) -> list[tuple[str, str]]:
    """Pair a unit's marked sentences one by one, as only some may be translated. Without marks it is one pair."""
    variables = {one.get("id"): _variable(one) for one in segment.iterfind("{*}source//*[@id]")}
    for placeholder in segment.iterfind("{*}target//*[@id]"):  # Tools may say only in the source what it stands for.
        placeholder.set("equiv-text", _variable(placeholder) or variables.get(placeholder.get("id"), ""))
    sources, targets = (
        {mark.get("mid"): _words(mark, path) for mark in segment.iterfind(f"{{*}}{side}//{{*}}mrk[@mtype='seg']")}
        for side in ("seg-source", "target")
    )
    if sources and targets:
        return [(text, targets.get(number, "")) for number, text in sources.items()]
    return [(_text_of(segment, "source", path), _text_of(segment, "target", path))]


def _po_units(path: Path, encoding: str | None) -> Iterator[Unit]:
    """A fuzzy translation is a tool's guess from another message, so it counts as blank."""
    with open_unpacked(path) as file:
        declared = re.search(rb'"Content-Type:[^"]*charset=(?!CHARSET|ASCII|UTF-8)([\w-]+)', file.read(1 << 16), re.I)
    text = "".join(read_chunks(path, encoding or (declared[1].decode() if declared else None)))
    text = re.sub(r"[\v\f\x1c-\x1e\x85\u2028\u2029]", " ", text)  # polib would end a line at each
    with as_user_error(f"Cannot read {path} as gettext's", "Check it with msgfmt.", OSError, ValueError):
        catalogue = polib.pofile(f"{text}\n", encoding="utf-8")  # With a line feed, it cannot be taken for a path.
    target = catalogue.metadata.get("Language", "")
    usual_source = "source" if target.startswith("en") else "en"
    languages = _two_names(catalogue.metadata.get("X-Source-Language") or usual_source, target)
    for entry in catalogue:
        pairs = [(entry.msgid, entry.msgstr)]
        if entry.msgid_plural:
            forms = [entry.msgstr_plural[number] for number in sorted(entry.msgstr_plural)] or [""]
            if len(forms) == _ALL_PLURAL_FORMS:
                forms = [forms[1], forms[-1]]
            pairs = [(entry.msgid, forms[0]), (entry.msgid_plural, forms[:2][-1])]
        if not entry.obsolete and entry.msgid not in _CREDITS:
            yield from (dict(zip(languages, (one, "" if entry.fuzzy else other), strict=True)) for one, other in pairs)


def _two_names(source: str | None, target: str | None) -> tuple[str, str]:
    names = (source or "source").lower(), (target or "target").lower()
    return names if names[0] != names[1] else ("source", "target")


def _anki_records(path: Path, encoding: str | None, lines: list[tuple[str, ...]]) -> Records:
    """Return each note's fields, by number unless the file names them. Its id, type, deck and tags are none."""
    settings = {name.lower(): value.strip("\r") for name, value in lines}
    named = settings.get("separator", "tab")
    separator = _ANKI_SEPARATORS.get(named.strip().lower(), named)
    if len(separator) != 1:
        raise UserError(f"{path} has the separator {named!r}. Name one of {', '.join(_ANKI_SEPARATORS)}.")
    about = {value.strip() for name, value in settings.items() if name.endswith(" column")}

    def fields(row: list[str]) -> list[str]:
        return [cell for number, cell in enumerate(row, 1) if str(number) not in about]

    body = itertools.islice(split_at("\n", read_chunks(path, encoding), path), len(lines), None)
    rows = read_rows((f"{line}\n" for line in body), path, separator, False, len(lines) + 1)
    notes = [(number, fields(row)) for number, row in rows if row]
    numbers = [str(number + 1) for number in range(max((len(cells) for _, cells in notes), default=0))]
    names = fields(settings["columns"].split(separator)) if "columns" in settings else numbers
    is_html = settings.get("html", "").strip().lower() == "true"
    for number, cells in notes:
        texts = [_field_text(cell, is_html) for cell in cells]
        yield f"Line {number:,} of {path}", dict.fromkeys(names, "") | dict(zip(names, texts, strict=False))


def _field_text(field: str, is_html: bool) -> str:
    field = re.sub(r"\[sound:[^\]]*\]", "", field)
    field = re.sub(r"\{\{c\d+::([^{}]*?)(?:::[^{}]*)?\}\}", r"\1", field)  # a cloze, which may have a hint
    if not is_html:
        return field
    spaced = re.sub(r"(?i)</?(?:br|div|p|li)\b[^<>]*>", " ", field)
    return html.unescape(re.sub(r"</?[A-Za-z][^<>]*>", "", spaced))


def _tag(element: ElementTree.Element) -> str:
    return element.tag.rpartition("}")[2]


def _language(variant: ElementTree.Element) -> str:
    return next((value for name, value in variant.items() if name.endswith("lang")), "").lower()


def _text_of(parent: ElementTree.Element, tag: str, path: Path) -> str:
    """Return the words in the parent's children of that tag."""
    return "".join(_words(child, path) for child in parent.findall(f"{{*}}{tag}"))


def _words(element: ElementTree.Element, path: Path, depth: int = 0) -> str:
    if depth > _DEEPEST:
        raise UserError(f"Cannot read {path}: its tags are nested too deeply. Export it again.")
    text = element.text or ""
    for child in element:
        variable = _variable(child)
        text += variable if variable or _tag(child) in _FORMATTING else _words(child, path, depth + 1)
        text += child.tail or ""
    return text


def _variable(placeholder: ElementTree.Element) -> str:
    """Return what XLIFF's placeholder stands for. A line break parts two words."""
    is_line_break = placeholder.get("ctype") == "lb" or placeholder.get("subType") == "xlf:lb"
    return placeholder.get("equiv-text") or placeholder.get("disp") or (" " if is_line_break else "")
