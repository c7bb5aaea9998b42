"""Real English that every Python installation has: its documentation, by the Python Software Foundation."""

import ast
import sysconfig
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics

_PACKAGES = ("asyncio", "collections", "email", "http", "importlib", "json", "logging", "unittest", "urllib")
_SHORTEST_BODY, _SUMMARY_WORDS = 20, range(4, 25)


def paragraphs() -> Iterator[str]:
    """The language reference, then the standard library's docstrings, without their code samples."""
    documents = (*topics.values(), *_docstrings())
    blocks = (block for document in documents for block in document.split("\n\n") if ">>>" not in block)
    yield from dict.fromkeys(_one_line(block) for block in blocks if _is_prose(block))


def summaries() -> Iterator[tuple[str, str]]:
    """Each docstring's body, with its first line as the summary."""
    seen = set()
    for docstring in _docstrings():
        summary, _, body = map(_one_line, docstring.partition("\n\n"))
        if len(summary.split()) in _SUMMARY_WORDS and len(body.split()) >= _SHORTEST_BODY and summary not in seen:
            seen.add(summary)
            yield body, summary


def _docstrings() -> Iterator[str]:
    library = Path(sysconfig.get_path("stdlib"))
    for path in (path for folder in (".", *_PACKAGES) for path in sorted((library / folder).glob("[a-z]*.py"))):
        definitions: list[ast.AST] = [ast.parse(path.read_bytes())]
        for node in definitions:
            if isinstance(node, ast.Module | ast.ClassDef):
                definitions += node.body
            if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef) and (text := ast.get_docstring(node)):
                yield text


def _is_prose(block: str) -> bool:
    words = block.split()
    return len(words) >= 5 and sum(word.strip(".,;:").isalpha() for word in words) >= 0.7 * len(words)


def _one_line(text: str) -> str:
    return " ".join(text.split())
