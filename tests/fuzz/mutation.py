"""Small edits to valid bytes."""

# Tags, and the edges of a varint's byte.
_TELLING = bytes([0, 1, 2, 4, 0x08, 0x0A, 0x0B, 0x0C, 0x0D, 0x12, 0x1A, 0x7E, 0x7F, 0x80, 0xFF])


def mutated(rng, data):
    data = bytearray(data)
    for _ in range(rng.choice((1, 1, 1, 2, 3))):
        at, edit = rng.randrange(len(data) + 1), rng.randrange(10) if data else 9
        byte = min(at, len(data) - 1)
        if edit <= 1:
            data[byte] ^= 1 << rng.randrange(8)
        elif edit == 2:
            data[byte] = rng.choice(_TELLING)
        elif edit == 3:
            data[byte] = (data[byte] + rng.choice((-2, -1, 1, 2))) % 256
        elif edit == 4:
            del data[at:]
        elif edit == 5:
            del data[at : at + rng.randint(1, 8)]
        elif edit == 6:
            start = rng.randrange(len(data))
            data[at:at] = data[start : start + rng.randint(1, 40)]
        elif edit == 7:
            size = rng.randint(1, 12)
            data[at : at + size] = rng.choice((b"\x80", b"\xff", b"\0")) * size
        elif edit == 8:
            data[byte] = rng.randrange(256)
        else:
            data[at:at] = rng.randbytes(rng.randint(1, 4))
    return bytes(data)
