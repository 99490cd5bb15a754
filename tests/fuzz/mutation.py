"""Damage to bytes, to text and to JSON values, drawn from a seeded generator."""

import copy

EDGES = [0, 1, 2, 3, 7, 8, 16, 24, 31, 32, 33, 48, 64, 96, 128, 255, 256, 512, 1024, 4096, 65535, 65536]
EDGES += [2**power + step for power in (20, 24, 30, 31, 32, 48, 63, 64) for step in (-1, 0)]
REALS = [0.0, -0.0, 1e-320, 1e-45, 1e-30, 0.5, 1.0, 1.0000001, -1.0, 1e30, 9e37, 1e300, float("inf"), float("nan")]
FRAGMENTS = [
    *",=:;./\\-_ \t\n\r\0'\"{}[]%~",
    *("", "\x1b[2J", "\x9b", "\u202e", "\ufeff", "\udcff", "é", "İ", "٣", "²", "漢", "🙂", "\u2581"),
    *("nan", "inf", "-1", "0", "1e999", "0x10", "1_0", "true", "GiB", ".json", "9" * 400, "9" * 5000, "a" * 5000),
    *("<|im_end|>", "<0x0A>", "</s>", "{{", "{%"),
]


def damaged_bytes(rng, original):
    data = bytearray(original)
    for _ in range(rng.randint(1, 3)):
        # The structure lies at a file's two ends, and its middle is mostly vocabulary.
        near = rng.randrange(min(len(data), 1500) + 1)
        at = rng.choice([near, len(data) - near, rng.randrange(len(data) + 1)])
        width = rng.choice([1, 1, 4, 8])
        match rng.randrange(8):
            case 0:
                del data[at:]
            case 1:
                del data[at : at + rng.randint(1, 40)]
            case 2:
                data[at:at] = data[at : at + rng.randint(1, 40)] * rng.choice([1, 1, 3000])
            case 3 | 4:
                data[at : at + width] = rng.randbytes(width)
            case _:
                data[at : at + width] = (rng.choice(EDGES) % 256**width).to_bytes(width, "little")
    return bytes(data)


def damaged_text(rng, text):
    for _ in range(rng.randint(1, 3)):
        at = rng.randrange(len(text) + 1)
        text = text[:at] + rng.choice(FRAGMENTS) + text[at + rng.choice([0, 0, 1, 5]) :]
    return text


def any_text(rng):
    return "".join(rng.choices(FRAGMENTS, k=rng.randint(0, 4)))


def any_json(rng, depth=2):
    match rng.randrange(7 if depth else 5):
        case 0:
            return rng.choice([None, True, False])
        case 1 | 2:
            return rng.choice(EDGES) * rng.choice([1, 1, 1, -1, 10**400])
        case 3:
            return rng.choice(REALS)
        case 4:
            return any_text(rng)
        case 5:
            return [any_json(rng, depth - 1) for _ in range(rng.randint(0, 3))]
    return {any_text(rng): any_json(rng, depth - 1) for _ in range(rng.randint(0, 2))}


def damaged_json(rng, original):
    """A copy in which a few values, at any depth, are dropped, replaced or taken from another place."""
    root = [copy.deepcopy(original)]
    for _ in range(rng.randint(1, 3)):
        places = list(_places(root))
        (owner, key), (other, other_key) = rng.choice(places), rng.choice(places)
        match rng.randrange(6):
            case 0 if owner is not root:
                del owner[key]
            case 1:
                owner[key] = copy.deepcopy(other[other_key])
            case 2 | 3 if isinstance(owner[key], str):
                owner[key] = damaged_text(rng, owner[key])
            case 2 | 3 if type(owner[key]) is int:
                owner[key] = rng.choice(EDGES)
            case _:
                owner[key] = any_json(rng)
    return root[0]


def _places(owner):
    for key in owner if isinstance(owner, dict) else range(len(owner)):
        yield owner, key
        if isinstance(owner[key], dict | list):
            yield from _places(owner[key])
