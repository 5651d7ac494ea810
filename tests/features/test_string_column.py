import numpy as np

from streamkm.features.string_column import StringColumn


def test_take_padded_empties_long_items():
    column = StringColumn.from_items([b"abc", b"", b"abcd", b"x"])
    assert column.take_padded(np.array([3, 2, 1, 0]), 3).tolist() == [b"x", b"", b"", b"abc"]
