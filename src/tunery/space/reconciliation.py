"""Makes a config whole again after some of its values were changed."""

from tunery.model.configs import copied
from tunery.model.values import Config, Json
from tunery.space.blocks import Block, Domain, Repeated
from tunery.space.domains import Point
from tunery.space.expression import Inactive, Values, look_up

_MISSING = object()  # None is a value like any other.


def reconcile_block(block: Block, given: Values, point: Point, at: int, outer: Values) -> Config:
    """The active leaves of `block`: as given, unchecked, or else drawn from `point`."""
    known = dict(outer)
    for leaf in block.order:
        if leaf.is_active(known):
            try:
                value = look_up(given, ".".join(leaf.path))
            except Inactive:
                value = _MISSING
            start = at + block.offsets[leaf.name]
            known[leaf.name] = _reconcile(leaf.domain, value, point, start, known)
    return block.nest(known)


def _reconcile(domain: Domain, given: Json, point: Point, at: int, known: Values) -> Json:
    if isinstance(domain, Block):
        return reconcile_block(domain, given if isinstance(given, dict) else {}, point, at, known)
    if isinstance(domain, Repeated):
        return _reconcile_list(domain, given if isinstance(given, list) else [], point, at, known)
    return domain.decode(point, at, known) if given is _MISSING else copied(given)


def _reconcile_list(
    domain: Repeated, given: list[Json], point: Point, at: int, known: Values
) -> list[Json]:
    length, width = domain.length(known), domain.item.dimensions
    # An unchecked length can outrun the list's coordinates. The places past them get medians.
    own = [*point[at : at + domain.dimensions], *[0.5] * width * (length - domain.longest)]
    items = given + [_MISSING] * (length - len(given))
    return [
        _reconcile(domain.item, items[place], own, place * width, known) for place in range(length)
    ]
