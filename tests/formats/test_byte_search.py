"""The vectorized byte search, and the splitter of unquoted CSV that is built on it."""

import random

import pytest

from streamkm.features.string_column import StringColumn
from streamkm.formats.byte_search import find_bytes
from streamkm.formats.files.unquoted_cells import split_unquoted_rows


@pytest.mark.parametrize("byte", [0, 10, 255])
def test_find_bytes_at_every_size(byte):
    rng = random.Random(byte)
    for size in range(260):
        text = bytes(rng.choices([byte, 1, 128], k=size))
        assert find_bytes(text, byte).tolist() == [i for i in range(size) if text[i] == byte]


@pytest.mark.parametrize("width", [1, 2, 9])
def test_unquoted_cells_equal_those_of_split(width):
    rng = random.Random(width)
    for _ in range(50):
        table = [
            [bytes(rng.choices(b"a1 \xff", k=rng.randrange(40))) for _ in range(width)]
            for _ in range(rng.randrange(1, 20))
        ]
        rows = [b";".join(cells) + rng.choice([b"\n", b"\r", b"\r\n"]) for cells in table]
        indices = rng.sample(range(width), rng.randrange(1, width + 1))
        columns = split_unquoted_rows(StringColumn.from_items(rows), ";", width, indices)
        assert [c.to_pylist() for c in columns] == [[row[i] for row in table] for i in indices]


@pytest.mark.parametrize("rows", [[b"1,2,3\n"], [b"1,2,3\n", b"4\n"], [b"1\n", b",2,3\n"]])
def test_rows_of_another_width_are_not_split(rows):
    assert split_unquoted_rows(StringColumn.from_items(rows), ",", 2, [0, 1]) is None
