"""The text that a run uses when it is given none: Python's own documentation, read from the interpreter."""

import hashlib
import inspect
import re
import sysconfig
from pathlib import Path
from pydoc_data.topics import topics

CREDIT = "Python's language reference and its library's docstrings (a sample; Python Software Foundation licence)"

_DOCSTRING = re.compile(r'(?:^|:\n +)r?"""(.+?)"""$', re.DOTALL | re.MULTILINE)
_PROSE = re.compile(r"( *)[^\s>|+=*-].*(\n\1[^\s>|+=*-].*)+")  # several lines, evenly indented, and no code or table
_PACKAGES = ("asyncio", "collections", "email", "http", "importlib", "json", "logging", "unittest", "urllib")


def python_documentation() -> list[str]:
    """Return a document for each topic and module, with a line for each paragraph of prose."""
    library = Path(sysconfig.get_path("stdlib"))
    pages = dict(topics)
    for folder in ("", *_PACKAGES):
        for path in (library / folder).glob("[!_]*.py" if not folder else "*.py"):
            docstrings = _DOCSTRING.findall(path.read_text("utf-8", errors="replace"))
            pages[f"{folder}/{path.name}"] = "\n\n".join(map(inspect.cleandoc, docstrings))

    documents = []
    seen: set[str] = set()
    for name in sorted(pages, key=lambda name: hashlib.sha256(name.encode()).digest()):  # so the last tenth is typical
        paragraphs = dict.fromkeys(map(_unwrap, pages[name].strip().split("\n\n")))
        # Topics quote each other at length, which would put the validation text into training.
        documents.append("\n\n".join(paragraph for paragraph in paragraphs if paragraph not in seen))
        seen.update(paragraphs)
    return [document for document in documents if document]


def _unwrap(paragraph: str) -> str:
    return " ".join(paragraph.split()) if _PROSE.fullmatch(paragraph) else paragraph
