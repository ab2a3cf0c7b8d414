"""Reads the user's file: plain text is one document, and JSON has one in each record."""

from dataclasses import dataclass

from tokenloom.documents import Content, content_of, holds_json, read_text, records
from tokenloom.errors import StartupError


@dataclass(frozen=True)
class Document:
    place: str  # for errors
    content: Content


def read_documents(file: str, encoding: str | None = None) -> list[Document]:
    text = read_text(file, "--text", encoding, "--text-encoding")
    if holds_json(text, file):
        documents = [Document(at, content_of(record, at, with_completion=True)) for at, record in records(text, file)]
    else:
        documents = [Document(file, text.strip())]
    if not (documents := [each for each in documents if each.content]):
        raise StartupError(f"--text is {file!r}, which holds no text")
    return documents
