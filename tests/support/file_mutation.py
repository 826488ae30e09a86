"""Seeded corruption of file contents, for fuzz tests."""

import random


def corrupt_bytes(data, seed):
    rng, data = random.Random(seed), bytearray(data)
    for _ in range(rng.choice([1, 1, 3, 10])):
        index, source_index = (rng.randrange(min(len(data), 32_000)) for _ in range(2))
        choices = [bytes([rng.randrange(256)]), data[source_index : source_index + 1], b"-", b"9", b"0"]
        if data[:4] != b"IMOD":
            choices += [b"", b"9" * 17, data[source_index : source_index + 40]]
        data[index : index + 1] = rng.choice(choices)
    return data
