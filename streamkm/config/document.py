"""Parses YAML and `--set` into a tree of mappings, lists and scalars, and expands `${ENV}`.

The safe loader parses but constructs nothing: scalars stay text until their setting's type is
known. Otherwise YAML would turn a category `no` into false and a password `0123` into 83.
"""

import contextlib
import itertools
import math
import os
import re
from collections.abc import Iterator
from typing import NamedTuple

import yaml

from streamkm.errors import ConfigError

MAX_BYTES = 1 << 20
MAX_DEPTH = 12
MAX_VALUES = 200_000  # aliases can expand a short file exponentially

_KEYWORDS: dict[str, bool | None] = {"": None, "~": None, "null": None}
_KEYWORDS |= dict.fromkeys(("true", "yes", "on"), True) | dict.fromkeys(
    ("false", "no", "off"), False
)
_VARIABLE = re.compile(r"\$(\$?)\{([A-Za-z_]\w*)(?::-([^}\n]*))?\}")
_PLACEHOLDER = re.compile("\ue000(\\d+)\ue001")


class Scalar(NamedTuple):
    """The text of a YAML scalar, before conversion to the type of its setting."""

    text: str
    is_quoted: bool = False
    error: str | None = None  # an unset variable, which is no error if --set replaces the value


class _UnsetVariableError(ConfigError):
    pass


type Tree = dict[str, Tree] | list[Tree] | Scalar
EMPTY_SCALAR = Scalar("")


def parse_document(text: str) -> Tree:
    """Parse YAML `text` into a tree, or raise ConfigError with the line number."""
    # Placeholders replace the variables during parsing, so that their braces are valid inside
    # {...}, a variable in a comment needs no value, and a value cannot add structure.
    variables: dict[str, re.Match[str]] = {}

    def insert_placeholder(match: re.Match[str]) -> str:
        variables[number := str(len(variables))] = match
        return f"\ue000{number}\ue001"

    def expand_placeholders(value: str) -> str:
        return _PLACEHOLDER.sub(
            lambda m: _expand_variable(variables[m[1]]) if variables else m[0], value
        )

    def build_value(node: yaml.Node, depth: int, node_counter: Iterator[int]) -> Tree:
        try:
            return build_tree(node, depth, node_counter)
        except _UnsetVariableError as error:
            return Scalar("", error=str(error))

    def build_tree(node: yaml.Node, depth: int, node_counter: Iterator[int]) -> Tree:
        line = node.start_mark.line + 1
        if depth > MAX_DEPTH or next(node_counter) > MAX_VALUES:
            raise ConfigError(f"line {line} is nested too deeply or repeated too often.")
        if not node.tag.startswith("tag:yaml.org,2002:") or "python" in node.tag:
            raise ConfigError(f"line {line} has a YAML tag. Quote a value that begins with !.")
        if isinstance(node, yaml.ScalarNode):
            return Scalar(expand_placeholders(node.value), is_quoted=node.style is not None)
        if isinstance(node, yaml.SequenceNode):
            return [build_tree(item, depth + 1, node_counter) for item in node.value]
        merged: dict[str, Tree] = {}
        explicit: dict[str, Tree] = {}
        for key_node, value_node in node.value:
            key, value = (
                build_tree(key_node, depth + 1, node_counter),
                build_value(value_node, depth + 1, node_counter),
            )
            line = key_node.start_mark.line + 1
            if not isinstance(key, Scalar):
                raise ConfigError(f"line {line} has a key that is not text. Quote it.")
            if key == Scalar("<<") and isinstance(value, dict):
                merged |= value
            elif key.text in explicit:
                raise ConfigError(f"line {line} sets {key.text} a second time. Keep one.")
            else:
                explicit[key.text] = value
        return merged | explicit

    try:
        root = yaml.compose(_VARIABLE.sub(insert_placeholder, text), yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:
        # The library's own message quotes the line, which can contain a password.
        problem = re.sub(r" '[^'<][^']{2,}'", "", error.problem or "")
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise ConfigError(
            f"line {line} is not valid YAML: {problem}. Check its indentation, and quote any "
            "value that contains punctuation."
        ) from None
    except yaml.YAMLError, RecursionError:
        raise ConfigError("this is not YAML text, or is nested too deeply.") from None
    return EMPTY_SCALAR if root is None else build_tree(root, 0, itertools.count())


def apply_override(tree: dict[str, Tree], assignment: str) -> None:
    """Apply the `assignment` of one `--set KEY=VALUE` to `tree`, in place."""
    key, separator, text = assignment.partition("=")
    parts = key.strip().split(".")
    if not separator or not all(parts):
        raise ConfigError("--set takes KEY=VALUE, as in --set model.k=5.")
    while True:
        # An existing key, such as a feature name, can contain dots.
        part_count = next((n for n in range(len(parts), 1, -1) if ".".join(parts[:n]) in tree), 1)
        name, parts = ".".join(parts[:part_count]), parts[part_count:]
        if not parts:
            break
        child = tree.get(name)
        if isinstance(child, Scalar) and child.error:
            return  # only a part of it would be replaced, so the error remains
        if isinstance(child, list):  # a list of names is a mapping with no options yet
            child = {item.text: EMPTY_SCALAR for item in child if isinstance(item, Scalar)}
        tree[name] = child = child if isinstance(child, dict) else {}
        tree = child
    try:
        is_yaml = text.startswith(("[", "{", '"', "'"))
        tree[name] = (
            parse_document(text) if is_yaml else Scalar(_VARIABLE.sub(_expand_variable, text))
        )
    except ConfigError as error:
        # In a mistyped `KEY:URL?a=b`, the text before the equals sign includes a secret.
        raise ConfigError(f"--set {key.partition(':')[0]}: {error}") from None


def parse_scalar(text: str) -> int | float | str | None:
    """Convert unquoted `text` to a number, a boolean or None if it spells one."""
    with contextlib.suppress(ValueError):
        return int(text)
    with contextlib.suppress(ValueError):
        if math.isfinite(number := float(text)):
            return int(number) if number.is_integer() and "e" in text.lower() else number
    return _KEYWORDS.get(text.lower(), text)


def _expand_variable(variable: re.Match[str]) -> str:
    escaped, name, default = variable.groups()
    if escaped:
        return variable[0][1:]
    if default is not None:
        return os.environ.get(name) or default
    if name not in os.environ:
        raise _UnsetVariableError(
            f"the environment variable {name} is not set. Set it, or give a default, "
            f"as in ${{{name}:-default}}."
        )
    return os.environ[name]
