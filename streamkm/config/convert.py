"""Converts a parsed document to the configuration's types.

msgspec converts and validates the values. This module walks the sections itself, because the
meaning of a scalar depends on its setting's type and msgspec omits mapping keys from its errors.
"""

import contextlib
import difflib
import re
from collections.abc import Iterator
from typing import Any, Union, get_args, get_origin

import msgspec
from msgspec import inspect

from streamkm.config.base import Duration, Secret
from streamkm.config.document import EMPTY_SCALAR, Scalar, Tree, parse_scalar
from streamkm.config.root import Config
from streamkm.errors import ConfigError

_TYPE_DESCRIPTIONS: dict[type, str] = {
    inspect.IntType: "a whole number",
    inspect.FloatType: "a number",
    inspect.BoolType: "true or false",
    inspect.StrType: "text",
    inspect.NoneType: "null",
    inspect.VarTupleType: "a list",
    Secret: "text",
    Duration: "a duration with its unit, such as 20ms, 45s or 7d",
}
_BOUND_DESCRIPTIONS = {"ge": "at least", "gt": "above", "le": "at most", "lt": "below"}
_MIN_SIMILARITY = 0.7  # for suggestions; difflib's default of 0.6 suggests unrelated keys


def convert_tree(tree: Tree, hint: Any = Config, path: str = "") -> Any:
    """Convert `tree`, found at the dotted `path`, to the type `hint`, or raise ConfigError."""
    alternatives = get_args(hint) if get_origin(hint) is Union else (hint,)
    content = tree
    if isinstance(tree, Scalar):
        if tree.error:
            raise ConfigError(f"{path}: {tree.error}")
        if "\0" in tree.text:
            raise ConfigError(f"{path} contains a null character. Remove it.")
        value = parse_scalar(tree.text)
        candidates = [tree.text, value] if tree.is_quoted else [value, tree.text]
        for candidate in [None] if tree == EMPTY_SCALAR and hint is not Secret else candidates:
            with contextlib.suppress(msgspec.ValidationError):
                return msgspec.convert(candidate, hint, dec_hook=_decode_custom_type)
        content = {} if value is None else [*map(Scalar, re.split(r" *, *", tree.text))]
    for alternative in alternatives:
        match content, inspect.type_info(alternative):
            case dict(), inspect.StructType():
                return _convert_section(content, alternative, path)
            case dict(), inspect.DictType():
                item_hint = get_args(alternative)[1]
                items = _flatten_keys(content) if item_hint in (str, Secret) else content.items()
                return {key: convert_tree(item, item_hint, f"{path}.{key}") for key, item in items}
            case list(), inspect.VarTupleType():
                return tuple(
                    convert_tree(_preserve_text(item), get_args(alternative)[0], f"{path}[{index}]")
                    for index, item in enumerate(content)
                )
    raise ConfigError(_describe_invalid_value(tree, alternatives, path))


def list_settings(node: inspect.Type | None = None, prefix: str = "") -> Iterator[str]:
    """Yield the dotted name of every section and setting. `*` stands for a user-defined key."""
    match node or inspect.type_info(Config):
        case inspect.StructType(fields=fields):
            for field in fields:
                yield prefix + field.name
                yield from list_settings(field.type, f"{prefix}{field.name}.")
        case inspect.DictType(value_type=value_type):
            yield from list_settings(value_type, f"{prefix}*.")
        case inspect.UnionType(types=types):
            for alternative in types:
                yield from list_settings(alternative, prefix)


def _convert_section(tree: dict[str, Tree], section: Any, path: str) -> Any:
    prefix = f"{path}." if path else ""
    fields = msgspec.structs.fields(section)
    hints = {field.name: field.type for field in fields}
    for key in (key for key in tree if key not in hints):
        if tree[key] == EMPTY_SCALAR and Secret | None in hints.values():
            # Inside {...}, YAML parses the text after a comma in a password as a key.
            raise ConfigError(
                f"{path} has an unknown key with no value. Put a space after each colon, "
                "and quote a value that contains a comma."
            )
        raise ConfigError(_describe_unknown_key(prefix, key, list(hints)))
    for field in fields:
        if field.required and field.name not in tree:
            raise ConfigError(f"{prefix}{field.name} is missing. Set it, or remove {path}.")
    values = {key: convert_tree(item, hints[key], prefix + key) for key, item in tree.items()}
    try:
        return section(**values)
    except ConfigError as error:
        starts_with_key = re.split(r"\W", str(error))[0] in hints
        location = prefix if starts_with_key else f"{path}: "
        raise ConfigError(f"{'' if str(error).startswith(prefix) else location}{error}") from None


def _describe_unknown_key(prefix: str, key: str, known_keys: list[str]) -> str:
    key = re.split(r"[:= ]", key)[0]  # YAML parses {password:secret}, with no space, as one key
    if key in known_keys:
        return f"{prefix}{key} runs into its value. Put a colon and a space after it."
    similar_keys = difflib.get_close_matches(key.lower(), known_keys, 1, _MIN_SIMILARITY)
    in_other_sections = [name for name in list_settings() if f".{name}".endswith(f".{key}")]
    if suggestions := [prefix + name for name in similar_keys] or in_other_sections:
        return f"{prefix}{key} is not a setting. Did you mean {' or '.join(suggestions)}?"
    return f"{prefix}{key} is not a setting. The settings here are {', '.join(known_keys)}."


def _describe_invalid_value(tree: Tree, alternatives: tuple[Any, ...], path: str) -> str:
    nodes = inspect.multi_type_info(alternatives)
    literals = {str(v).lower(): str(v) for node in nodes for v in getattr(node, "values", ())}
    types = [_describe_type(node) for node in nodes if not isinstance(node, inspect.LiteralType)]
    remedy = f"Use {' or '.join(dict.fromkeys([*literals.values(), *types]))}."
    if not isinstance(tree, Scalar):
        return f"{path} is {'a list' if isinstance(tree, list) else 'a mapping'}. {remedy}"
    if not tree.text:
        return f"{path} is empty. {remedy}"
    if any(isinstance(node, inspect.DictType | inspect.StructType) for node in nodes):
        return f"{path} is a single value. {remedy}"  # not quoted: it may be a misplaced password
    similar = difflib.get_close_matches(tree.text.lower(), literals, 1, _MIN_SIMILARITY)
    suggestion = f" Did you mean {literals[similar[0]]}?" if similar else ""
    return f"{path} is {tree.text[:60]!r}. {remedy}{suggestion}"


def _describe_type(node: inspect.Type) -> str:
    text = _TYPE_DESCRIPTIONS.get(getattr(node, "cls", type(node)), "a mapping of keys to values")
    bounds = [
        f"{description} {bound:,}"
        for name, description in _BOUND_DESCRIPTIONS.items()
        if (bound := getattr(node, name, None)) is not None
    ]
    return f"{text} ({', '.join(bounds)})" if bounds else text


def _decode_custom_type(custom_type: type, value: Any) -> Secret | Duration:
    text = msgspec.convert(value, str)
    return Secret(text) if custom_type is Secret else Duration.parse_text(text)


def _preserve_text(item: Tree) -> Tree:
    """Quote a list item such as `no` or `007`, whose spelling a conversion would change."""
    if isinstance(item, Scalar) and str(parse_scalar(item.text)).lower() != item.text.lower():
        return item._replace(is_quoted=True)
    return item


def _flatten_keys(tree: dict[str, Tree], prefix: str = "") -> Iterator[tuple[str, Tree]]:
    """Rejoin keys such as `linger.ms`, which `--set` splits at their dots."""
    for key, item in tree.items():
        if isinstance(item, dict):
            yield from _flatten_keys(item, f"{prefix}{key}.")
        else:
            yield prefix + key, item
