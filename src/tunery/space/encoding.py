"""The way back from configs to points. A config may come from before the space was edited."""

from tunery.model.configs import flatten
from tunery.model.errors import InputError
from tunery.model.values import Config, Json
from tunery.space.blocks import Block, Domain, Leaf, Repeated
from tunery.space.domains import Scalar
from tunery.space.expression import Values


def coordinates(domain: Domain) -> list[Scalar]:
    """The domain that each coordinate of a point is a share of."""
    if isinstance(domain, Block):
        return [scalar for leaf in domain.leaves for scalar in coordinates(leaf.domain)]
    if isinstance(domain, Repeated):
        return coordinates(domain.item) * domain.longest
    return [domain] * domain.dimensions


def encode(domain: Domain, value: Json, outer: Values) -> list[float | None]:
    """The coordinates of `value`, with None for those that it says nothing about."""
    if isinstance(domain, Block):
        return _encode_block(domain, value if isinstance(value, dict) else {}, outer)
    if isinstance(domain, Repeated):
        items = value[: domain.longest] if isinstance(value, list) else []
        used = [share for item in items for share in encode(domain.item, item, outer)]
        return used + [None] * (domain.dimensions - len(used))
    return [domain.share(value)] * domain.dimensions


def _encode_block(block: Block, config: Config, outer: Values) -> list[float | None]:
    given = flatten(config, (leaf.path for leaf in block.leaves))
    known = dict(outer)
    point: list[float | None] = [None] * block.dimensions
    for leaf in block.order:
        if (name := ".".join(leaf.path)) in given and _is_active(leaf, known):
            known[leaf.name] = given[name]
            at = block.offsets[leaf.name]
            point[at : at + leaf.domain.dimensions] = encode(leaf.domain, given[name], known)
    return point


def _is_active(leaf: Leaf, known: Values) -> bool:
    try:
        return leaf.is_active(known)
    except InputError:  # Today's condition makes no sense of an older value.
        return False
