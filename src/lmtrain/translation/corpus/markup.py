"""Sentences in markup: translation memories in TMX, and the SGML of WMT's and IWSLT's test sets."""

import html
import re
from collections import Counter
from pathlib import Path
from xml.etree import ElementTree

from lmtrain.errors import UserError, as_user_error
from lmtrain.files.archives import open_unpacked
from lmtrain.files.json_rows import numbered
from lmtrain.files.records import Records
from lmtrain.files.text import read_lines

SGML_SUFFIXES = (".sgm", ".sgml", ".xml")
_FORMATTING = {"bpt", "ept", "it", "ph", "ut"}  # these hold the codes of the original document, and no words
_DEEPEST = 50


def tmx_records(path: Path) -> Records:
    """Return each unit's text by language, with the memory's source first. XML names its own encoding."""
    units, source = [], ""
    kinds = ElementTree.ParseError, ValueError, LookupError
    with open_unpacked(path) as file, as_user_error(f"Cannot read {path} as TMX", "Export it again.", *kinds):
        for _, element in ElementTree.iterparse(file):
            if _tag(element) == "header":
                source = element.get("srclang", "").lower()
            elif _tag(element) == "tu":
                variants = [one for one in element if _tag(one) == "tuv"]
                units.append({_language(one): "".join(map(_words, one.findall("{*}seg"))) for one in variants})
                element.clear()
    languages = sorted(dict.fromkeys(language for unit in units for language in unit), key=source.__ne__)
    return numbered((dict.fromkeys(languages) | unit for unit in units), path)


def sgml_segments(path: Path, encoding: str) -> dict[tuple[str, str, int], str]:
    """Return the sentences by their document and number. Of several reference translations, the first is taken.

    These files are not well-formed XML: they leave `&` and `<` bare.
    """
    parts = re.split(r"(?i)<(/?(?:doc|seg))\b([^<>]*)>", "\n".join(read_lines(path, encoding)))
    segments, document, seen, system, first_systems = {}, "", Counter[tuple[str, str]](), "", dict[str, str]()
    for tag, attributes, text in zip(parts[1::3], parts[2::3], parts[3::3], strict=True):
        if tag.lower() == "doc":
            document, system = _attribute("docid", attributes), _attribute("sysid", attributes)
        elif tag.lower() == "seg" and first_systems.setdefault(document, system) == system:
            seen[place := (document, _attribute("id", attributes))] += 1
            segments[*place, seen[place]] = re.sub(r"&#?\w{1,8};", lambda entity: html.unescape(entity[0]), text)
    if not segments:
        raise UserError(f"{path} has no <seg> of a sentence. Give SGML as WMT writes it, or a sentence on each line.")
    return segments


def _attribute(name: str, attributes: str) -> str:
    found = re.search(rf"""(?i)\b{name} ?= ?("[^"]*"|'[^']*'|\S+)""", attributes[:1000])
    return found[1].strip("\"'") if found else ""


def _tag(element: ElementTree.Element) -> str:
    return element.tag.rpartition("}")[2]


def _language(variant: ElementTree.Element) -> str:
    return next((value for name, value in variant.items() if name.endswith("lang")), "").lower()


def _words(element: ElementTree.Element, depth: int = 0) -> str:
    if depth > _DEEPEST:
        raise ValueError("its tags are nested too deeply")
    inner = ("" if _tag(child) in _FORMATTING else _words(child, depth + 1) for child in element)
    return (element.text or "") + "".join(text + (child.tail or "") for text, child in zip(inner, element, strict=True))
