"""Reads YAML or JSON as people save it, keeping each value's line for error messages."""

from dataclasses import dataclass
from typing import Any

import yaml

from spmdjob.cli.exits import Invalid

# The API server's own limit on a request.
MAX_BYTES = 3 * 1024 * 1024
_MAX_VALUES = 100_000


class _Loader(yaml.SafeLoader):
    """Dates stay text, as they do in Kubernetes."""


_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda _, node: node.value)


@dataclass(frozen=True)
class Document:
    data: Any
    node: yaml.Node

    def line(self, path: tuple[int | str, ...]) -> int:
        """Of the value at `path`, or of the nearest above it that is there."""
        node, mark = self.node, self.node.start_mark
        for step in path:
            if isinstance(node, yaml.SequenceNode) and isinstance(step, int):
                node = node.value[step]
                mark = node.start_mark
            elif isinstance(node, yaml.MappingNode):
                for key, value in node.value:
                    if key.value == step:
                        node, mark = value, key.start_mark
        return int(mark.line) + 1


def read_documents(content: bytes, source: str) -> list[Document]:
    """PyYAML takes UTF-8, or UTF-16 with a byte-order mark, and any line ending."""
    if len(content) > MAX_BYTES:
        raise Invalid(f"{source} is larger than {MAX_BYTES // 2**20} MiB, the API server's limit")
    try:
        loader = _Loader(_without_json_tabs(content))
        documents = []
        while loader.check_node() and (node := loader.get_node()) is not None:
            _check(node, source)
            documents.append(Document(loader.construct_document(node), node))
    except yaml.MarkedYAMLError as error:
        line = f":{error.problem_mark.line + 1}" if error.problem_mark else ""
        hint = "; indent with spaces, not tabs" if "'\\t'" in str(error.problem) else ""
        raise Invalid(f"{source}{line}: not valid YAML: {error.problem}{hint}") from None
    except yaml.YAMLError:
        raise Invalid(f"{source} is not text; save it as UTF-8") from None
    except (RecursionError, ValueError) as error:
        raise Invalid(f"{source} is not valid YAML: {error}") from None
    return documents


def _without_json_tabs(content: bytes) -> bytes:
    # JSON may be indented with tabs, and cannot have one inside a string.
    return (
        content.replace(b"\t", b" ")
        if content.lstrip(b"\xef\xbb\xbf \r\n")[:1] == b"{"
        else content
    )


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
