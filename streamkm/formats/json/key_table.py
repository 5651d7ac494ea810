"""A schema's fields as the table of keys that the JSON scanner follows."""

import json
from collections import Counter, defaultdict

import numpy as np

from streamkm.features.schema import Schema
from streamkm.features.string_column import StringColumn, as_bytes
from streamkm.formats.json import scanner
from streamkm.formats.json.tokens import get_token_paths


class KeyTable:
    """A trie of the configured paths. The scanner writes numbers and vectors to the matrix.

    Attributes:
        token_paths: The paths whose JSON text the scanner only delimits, in slot order.
        is_numeric: Whether every feature is a number or a vector.
        keys: The trie's nodes, as an array of `scanner.KEY_DTYPE`.
        names: The quoted key names, which `keys` points into.
    """

    def __init__(self, schema: Schema) -> None:
        numeric_features = [f for f in schema.features if f.kind in ("number", "vector")]
        self.is_numeric = len(numeric_features) == len(schema.features) and not schema.is_raw
        self.token_paths = get_token_paths(schema)

        token_kind = scanner.RAW if schema.is_raw else scanner.TOKEN
        targets = {path: (token_kind, slot, 1) for slot, path in enumerate(self.token_paths)}
        for feature in numeric_features:
            kind = scanner.VECTOR if feature.kind == "vector" else scanner.NUMBER
            targets[feature.path] = kind, feature.start, feature.width
        use_counts = Counter([*self.token_paths, *(feature.path for feature in numeric_features)])
        branches: dict[tuple[str, ...], dict[str, None]] = defaultdict(dict)
        for path in targets:
            for steps in ((path,), tuple(path.split("."))):
                for depth, step in enumerate(steps):
                    branches[steps[:depth]][step] = None

        # Breadth first, so that the keys of one object are consecutive.
        nodes: list[tuple[str, ...]] = [()]
        names, keys = [b""], [{"parent": -1}]
        fields: dict[str, int] = {}
        for node, steps in enumerate(nodes):
            keys[node]["first_child"] = len(keys)
            for step in branches.get(steps, ()):
                path = ".".join((*steps, step))
                kind, slot, width = targets.get(path, (scanner.OBJECT, 0, 0))
                if use_counts[path] + ((*steps, step) in branches) > 1:
                    kind, slot, width = scanner.AMBIGUOUS, 0, 0  # one value has two uses
                field = fields.setdefault(path, len(keys))
                for name in _encode_key(step):
                    nodes.append((*steps, step))
                    names.append(name)
                    keys.append(
                        {"kind": kind, "slot": slot, "width": width, "field": field, "parent": node}
                    )
            keys[node]["children_end"] = len(keys)
        name_column = StringColumn.from_items(names)
        self.names = as_bytes(b"".join([*names, scanner.PADDING]))
        self.keys = np.zeros(len(keys), scanner.KEY_DTYPE)
        for attribute in scanner.KEY_DTYPE.names or ():
            self.keys[attribute] = [key.get(attribute, 0) for key in keys]
        self.keys["name_start"] = name_column.offsets[:-1]
        self.keys["name_size"] = name_column.lengths


def _encode_key(key: str) -> list[bytes]:
    """Return the key with and without escapes for non-ASCII characters: writers use both."""
    texts = json.dumps(key), json.dumps(key, ensure_ascii=False)
    return list(dict.fromkeys(text.encode(errors="backslashreplace") for text in texts))
