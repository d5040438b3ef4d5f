"""Reads YAML or JSON as people save it, keeping each value's line for error messages."""

import json
from dataclasses import dataclass
from typing import Any

import yaml

from spmdjob.errors import Invalid

# The API server's own limit on a request.
MAX_BYTES = 3 * 1024 * 1024
_MAX_VALUES = 100_000
# By what PyYAML says.
_FIXES = {
    "'\\t'": "indent with spaces, not tabs",
    "'`'": "remove the Markdown fence",
    "mapping values are not": "check the indent, quote text that holds ': ', and look for a "
    "non-breaking space on this line or the one above",
    "unknown escape": "put text that has backslashes in single quotes",
}


class _Loader(yaml.SafeLoader):
    """Dates and a lone = stay text, as they do in Kubernetes."""

    _values = 0

    def compose_node(self, parent: yaml.Node | None, index: Any) -> yaml.Node:
        # Counted as they are read: parsing the largest file whole would take a minute.
        self._values += 1
        if self._values > _MAX_VALUES:
            raise ValueError(f"it has over {_MAX_VALUES} values")
        return super().compose_node(parent, index)


def _text(loader: _Loader, node: yaml.ScalarNode) -> str:
    text = str(loader.construct_scalar(node))
    # JSON spells some characters as a pair of escapes, which PyYAML leaves as two.
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "surrogatepass")


for _kind in ("str", "timestamp", "value"):
    _Loader.add_constructor(f"tag:yaml.org,2002:{_kind}", _text)


@dataclass(frozen=True)
class Document:
    data: Any
    node: yaml.Node

    def items(self) -> list["Document"]:
        """Itself, or what it holds if it is a list, as `kubectl get -o yaml` may print."""
        if not isinstance(self.data, dict):
            return []
        items = self.data.get("items")
        if not (str(self.data.get("kind")).endswith("List") and isinstance(items, list)):
            return [self]
        listed = (value.value for key, value in self.node.value if key.value == "items")
        pairs = zip(items, next(listed, ()), strict=False)
        return [Document(data, node) for data, node in pairs if isinstance(data, dict)]

    def line(self, path: tuple[int | str, ...]) -> int:
        """Of the value at `path`, or of the nearest above it that is there."""
        node, mark = self.node, self.node.start_mark
        for step in path:
            if isinstance(node, yaml.SequenceNode) and isinstance(step, int):
                node = node.value[step] if step < len(node.value) else node
                mark = node.start_mark
            elif isinstance(node, yaml.MappingNode):
                for key, value in node.value:
                    if key.value == step:
                        node, mark = value, key.start_mark
        return int(mark.line) + 1


def read_documents(content: bytes, source: str) -> list[Document]:
    if len(content) > MAX_BYTES:
        raise Invalid(f"{source} is larger than {MAX_BYTES // 2**20} MiB, the API server's limit")
    try:
        loader = _Loader(_as_text(content))
        documents = []
        while loader.check_node() and (node := loader.get_node()) is not None:
            _check(node, source)
            documents.append(Document(loader.construct_document(node), node))
    except yaml.MarkedYAMLError as error:
        line = f":{error.problem_mark.line + 1}" if error.problem_mark else ""
        hint = next((f"; {fix}" for sign, fix in _FIXES.items() if sign in str(error.problem)), "")
        raise Invalid(f"{source}{line}: not valid YAML: {error.problem}{hint}") from None
    except (yaml.YAMLError, UnicodeError):
        raise Invalid(f"{source} is not text; save it as UTF-8") from None
    except (RecursionError, ValueError) as error:
        raise Invalid(f"{source} is not valid YAML: {error}") from None
    except (LookupError, AttributeError, TypeError):
        raise Invalid(f"{source} has a value that does not fit its !!tag; remove the tag") from None
    return documents


def _as_text(content: bytes) -> str:
    """UTF-8, UTF-16 or UTF-32, with or without a byte-order mark."""
    text = content.decode(json.detect_encoding(content))
    # JSON may be indented with tabs, and cannot have one inside a string.
    return text.replace("\t", " ") if text.lstrip()[:1] == "{" else text


def _check(root: yaml.Node, source: str) -> None:
    """Refuse a repeated key, which would lose a value in silence, and aliases that explode."""
    pending, seen = [root], 0
    while pending:
        node = pending.pop()
        seen += 1
        if seen + len(pending) > _MAX_VALUES:
            raise Invalid(f"{source} has over {_MAX_VALUES} values once its aliases are expanded")
        if isinstance(node, yaml.SequenceNode):
            pending += node.value
        elif isinstance(node, yaml.MappingNode):
            lines: dict[str, int] = {}
            for key, value in node.value:
                line = key.start_mark.line + 1
                if not isinstance(key, yaml.ScalarNode):
                    raise Invalid(f"{source}:{line}: a key must be plain text; is a template left?")
                if key.value in lines and key.value != "<<":
                    raise Invalid(
                        f"{source}:{line}: {key.value} is already set on line {lines[key.value]}; "
                        "keep one"
                    )
                lines[key.value] = line
                pending.append(value)
