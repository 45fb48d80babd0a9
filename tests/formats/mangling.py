"""Seeded damage to files, as bytes and as data."""

import copy
import math

_FRAGMENTS = [
    *(bytes([byte]) for byte in b"\0\t\n\r !\"#$%&'()*,-.:<=>?@[\\]`{|}\x1b\x80\xff"),
    *b"${{ }} {{ $[[ $( <<: &a *a !!int --- \\u \\ud800 1e999 .nan -.inf null 0x 0,5".split(),
    *(text.encode() for text in ("\ufeff", "\xa0", "\u2028", "\u0663", "\xb2", "\U0001f600")),
    b"9" * 400,
    b"[" * 40,
    b"{a: " * 40,
]
_NUMBERS = [0, 1, -1, 2, 0.5, -0.5, 1e-320, 1e-9, 700, 1e18, 2**63, 10**400, 1e308, -1e308]
_TEXTS = ["", " ", "a", "1", "1e3", "nan", "\xb2", "a.b", "a\nb", "\0", "\ud800", "x" * 5000]
_SYNTAX = ["{", "{x}", "${", "${{", "'", "$(", "(", "x > ", "1/0", "PARAM_X", "~", "-", "."]
_OTHERS = [None, True, False, math.nan, math.inf, [], {}, [[]], [None], [1, 1], {"": 1}, [{}]]


def mangle_bytes(content, rng):
    for _ in range(rng.choice([1, 1, 2, 5])):
        start = rng.randrange(len(content) + 1)
        end = start + rng.choice([0, 1, 1, 3, 20])
        lines = content.split(b"\n")
        one, other = rng.randrange(len(lines)), rng.randrange(len(lines))
        lines[one], lines[other] = lines[other], lines[one]
        content = rng.choice(
            [
                content[:start] + rng.choice(_FRAGMENTS) + content[end:],
                content[:start] + rng.choice(_FRAGMENTS) + content[start:],
                content[:start] + rng.randbytes(1) + content[end:],
                content[:start] + content[end:],
                content[:end] + content[start:],
                content[:start],
                b"\n".join(lines),
            ]
        )
    return content


def mangle_data(data, rng):
    """Values are deleted, swapped, renamed, buried or given another type."""
    data = copy.deepcopy(data)
    for _ in range(rng.choice([1, 1, 1, 2, 3])):
        if not (places := list(_places(data))):
            break
        (holder, key), (other_holder, other_key) = rng.choice(places), rng.choice(places)
        value, other = holder[key], copy.deepcopy(other_holder[other_key])
        way = rng.random()
        if way < 0.1:
            del holder[key]
        elif way < 0.2:
            holder[key] = other
        elif way < 0.3 and isinstance(holder, dict):
            holder[rng.choice([str(other_key), key.upper(), *_TEXTS])] = holder.pop(key)
        elif way < 0.4:
            for _ in range(rng.choice([1, 1, 25, 40])):
                holder[key] = [holder[key]] if way < 0.35 else {str(key): holder[key]}
        elif way < 0.7 and isinstance(value, int | float):
            holder[key] = rng.choice(_NUMBERS)
        elif way < 0.55 and isinstance(value, str):
            at = rng.randrange(len(value) + 1)
            holder[key] = value[:at] + rng.choice(_SYNTAX) + value[at:]
        else:
            holder[key] = copy.deepcopy(rng.choice(rng.choice([_NUMBERS, _TEXTS, _OTHERS])))
    return data


def _places(holder):
    for key in holder if isinstance(holder, dict) else range(len(holder)):
        yield holder, key
        if isinstance(holder[key], dict | list):
            yield from _places(holder[key])
