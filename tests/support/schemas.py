"""Seeded random JSON schemas, whose every instance is short."""

import random

_NAMES = ["a", "id", "naïve", "x y", 'q"', "items", "properties", "type"]
_PATTERNS = ["^[a-c]{1,4}$", r"^\d{3}-\d{2}$", "^(cat|dog)s?$"]
_FORMATS = ["date", "ipv4", "uuid"]


def random_schema(seed):
    rng = random.Random(seed)
    return {"$defs": {"shared": _leaf(rng)}} | _object(rng, depth=2)


def _schema(rng, depth):
    kind = rng.choice([_object, _array, _either, _reference, None, None]) if depth else None
    return kind(rng, depth - 1) if kind else _leaf(rng)


def _object(rng, depth):
    names = rng.sample(_NAMES, rng.randint(1, 4))
    return {
        "type": "object",
        "properties": {name: _schema(rng, depth) for name in names},
        "required": rng.sample(names, rng.randint(1, len(names))),
        "additionalProperties": False,
    }


def _array(rng, depth):
    fewest = rng.randint(0, 2)
    bounds = {"minItems": fewest, "maxItems": fewest + rng.randint(0, 2)}
    first = {"prefixItems": [_leaf(rng)]} if rng.random() < 0.3 else {}
    return {"type": "array", "items": _schema(rng, depth)} | first | bounds


def _either(rng, depth):
    return {"anyOf": [_schema(rng, depth) for _ in range(rng.randint(2, 3))]}


def _reference(rng, depth):
    return {"$ref": "#/$defs/shared"}


def _leaf(rng):
    low = rng.randint(-500, 500)
    return rng.choice(
        [
            {"type": ["boolean", "null"]},
            {"type": "integer", "minimum": low, "maximum": low + rng.randint(0, 900)},
            {"type": "integer", "minimum": low, "maximum": low + 50, "multipleOf": 7},
            {"type": "number", "minimum": low / 4, "maximum": low / 4 + 3},
            {"type": "string", "minLength": rng.randint(0, 3), "maxLength": 8},
            {"type": "string", "pattern": rng.choice(_PATTERNS)},
            {"type": "string", "format": rng.choice(_FORMATS)},
            {"enum": rng.sample(["red", "a\nb", "鼠", 3, 2.5, None, [1], {"k": True}], 3)},
            {"const": rng.choice(_NAMES)},
        ]
    )
