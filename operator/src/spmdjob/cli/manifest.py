"""Finds the job in a user's file, or says on which line it is wrong and how to mend it."""

import difflib
import sys
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from spmdjob.api.base import KIND
from spmdjob.api.crd import field_names
from spmdjob.api.job import SPMDJob
from spmdjob.cli.documents import MAX_BYTES, Document, read_documents
from spmdjob.cli.exits import Invalid
from spmdjob.gang.manifests import spec_problem

_ERRORS_SHOWN = 10


def load_job(file: str) -> SPMDJob:
    """Other kinds of object in the file are passed over."""
    source = "standard input" if file == "-" else file
    documents = [d for d in read_documents(_read(file), source) if isinstance(d.data, dict)]
    jobs = [document for document in documents if document.data.get("kind") == KIND]
    if len(jobs) > 1:
        raise Invalid(f"{source} holds {len(jobs)} {KIND}s; give each a file of its own")
    if not jobs:
        kinds = ", ".join(str(document.data.get("kind", "no kind")) for document in documents)
        raise Invalid(f"{source} has no document with `kind: {KIND}`; it has {kinds or 'none'}")
    (document,) = jobs
    try:
        job = SPMDJob.from_manifest(document.data)
    except ValidationError as invalid:
        errors = invalid.errors()[:_ERRORS_SHOWN]
        raise Invalid("\n".join(_explain(e, document, source) for e in errors)) from None
    if problem := spec_problem(job):
        raise Invalid(f"{source}: {problem}")
    return job


def _read(file: str) -> bytes:
    try:
        with sys.stdin.buffer if file == "-" else Path(file).open("rb") as stream:
            return stream.read(MAX_BYTES + 1)
    except OSError as error:
        raise Invalid(f"cannot read {file}: {error.strerror}") from None


def _explain(error: ErrorDetails, document: Document, source: str) -> str:
    path = error["loc"]
    field = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in path)[1:]
    return f"{source}:{document.line(path)}: {field + ': ' if field else ''}{_advice(error)}"


def _advice(error: ErrorDetails) -> str:
    kind, path = error["type"], error["loc"]
    given: Any = error["input"]
    if kind == "extra_forbidden":
        known = field_names(path[:-1])
        close = difflib.get_close_matches(str(path[-1]), known, n=1)
        return "unknown field; " + (
            f"did you mean {close[0]}?" if close else f"use {', '.join(known)}"
        )
    if kind == "missing":
        return "is required"
    if kind == "string_type" and isinstance(given, int | float):
        return f"must be text, and YAML reads this as {str(given).lower()}; put it in quotes"
    if kind == "list_type" and path[-1] == "mesh":
        return "must be a list, since order matters: [{name: data, size: -1}, ...]"
    if kind == "list_type" and path[-1] == "command":
        return "must be a list of words, such as [python, train.py]"
    if kind == "value_error":
        return error["msg"].removeprefix("Value error, ")
    expected = error["msg"].replace("Input should", "should")
    if kind == "model_type":
        expected = "should be a mapping"
    return f"{expected[0].lower()}{expected[1:]}, not {str(given)[:60]!r}"
