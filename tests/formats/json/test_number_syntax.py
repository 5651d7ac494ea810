"""The word-at-a-time number parser accepts exactly JSON's syntax, at every length."""

import json
import random
from contextlib import suppress
from itertools import product

from streamkm.config import load_config
from streamkm.config.model_settings import MAX_VALUE
from streamkm.features.schema import Schema
from streamkm.formats.decoder import make_decoder


def test_numbers_equal_those_of_the_json_module():
    rng = random.Random(0)
    texts = ["".join(chars) for size in range(1, 6) for chars in product("07.-e", repeat=size)]
    for integer_size, fraction_size, sign in product(range(1, 12), range(20), ("", "-")):
        digits = "".join(rng.choices("0123456789", k=integer_size + fraction_size))
        texts.append(f"{sign}{digits[:integer_size]}.{digits[integer_size:]}".rstrip("."))
    expected = {}
    for index, text in enumerate(texts):
        with suppress(ValueError):
            if abs(value := float(json.loads(text))) < MAX_VALUE:
                expected[index] = value
    config = load_config(None, ["features=[x]"])
    decoder = make_decoder(Schema.from_config(config), config.input, config.limits)
    (batch,) = decoder.decode_batches([b'{"x":%b}' % text.encode() for text in texts])
    actual = zip(batch.message_indices.tolist(), batch.rows[:, 0].tolist(), strict=True)
    assert dict(actual) == expected
