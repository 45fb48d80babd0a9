"""A search space, checked and compiled: a map from points of the unit cube to configs."""

from collections.abc import Mapping, Sequence

from tunery.model.errors import InputError, under
from tunery.model.values import Config, Json
from tunery.space.compiler import Compiler, ListFiles
from tunery.space.completion import complete
from tunery.space.domains import Point
from tunery.space.encoding import coordinates, encode
from tunery.space.notation import describe_space
from tunery.space.parameters import Group, as_group, split_group
from tunery.space.plain import brief
from tunery.space.reconciliation import reconcile_block


def _no_files(pattern: str) -> Sequence[str]:
    raise InputError(f"the files of {pattern!r} can't be listed here. Give them as a choice.")


class Space:
    """Built from the Python form of a space. `list_files` gives the paths that a glob matches.

    Attributes:
        paths: Where each parameter is in a config, in the order written.
        names: The same, dotted.
        groups: The dotted names of the groups.
        dimensions: How many coordinates a point has.
        coordinates: The domain of each.
        categories: For each, the number of choices if they have no order, and else 0.
        finite: Whether every parameter has finitely many values.
        objects: The classes and functions, by the text that stands for each in a config.
        block, constraints: The compiled form.
    """

    def __init__(
        self,
        mapping: Mapping[str, object],
        constraints: Sequence[str] = (),
        list_files: ListFiles = _no_files,
    ) -> None:
        with under("space"):
            self._written = _top_level(mapping)
        compiler = Compiler(list_files)
        self.block = compiler.space(self._written)
        self.constraints = tuple(
            compiler.constraint(text, ("constraints", place))
            for place, text in enumerate(_listed(constraints))
        )
        self.paths = tuple(leaf.path for leaf in self.block.leaves)
        self.names = tuple(leaf.name for leaf in self.block.leaves)
        self.groups = tuple(compiler.groups)
        self.dimensions = self.block.dimensions
        self.coordinates = tuple(coordinates(self.block))
        self.categories = tuple(domain.categories for domain in self.coordinates)
        self.finite = self.block.finite
        self.objects = compiler.objects.by_path

    def decode(self, point: Point) -> Config:
        """The config at a point whose coordinates are in [0, 1). Constraints may rule it out."""
        return self.block.decode(point, 0, {})

    def encode(self, config: Config) -> list[float | None]:
        """Undoes `decode`. A coordinate is None if inactive, unused or outside this space."""
        return encode(self.block, config, {})

    def allows(self, config: Config) -> bool:
        """Whether every constraint holds. One that names an inactive parameter does."""
        return not self.constraints or all(each.holds(config) for each in self.constraints)

    def complete(self, partial: Mapping[str, object], point: Point) -> Config:
        """The config that has the given values, nested or dotted, and those of `point` elsewhere.

        A parameter that isn't given takes another value where a given one needs that to be active.
        Raises `InputError`, keyed within `partial`, for values that the space doesn't have.
        Constraints aren't checked.
        """
        config: Config = complete(self.block, partial, point, 0, {})
        return config

    def reconcile(self, values: Mapping[str, Json], point: Point) -> Config:
        """The config that keeps those of the dotted values that are active, without checking them.

        Whatever else is active is drawn from `point`, and a list is cut or filled to its length.
        Names that the space lacks are dropped. Constraints aren't checked.
        """
        return reconcile_block(self.block, values, point, 0, {})

    def describe(self) -> dict[str, Json]:
        """The space as a sweep file would have it."""
        return describe_space(self._written)


def _top_level(mapping: object) -> Group:
    if not isinstance(mapping, Mapping):
        raise InputError(f"must be a mapping of names to parameters, not {brief(mapping)}.")
    if split_group(mapping)[1] is not None:
        raise InputError(
            "a whole space can't have a condition. Move `when` into the parameter that it is for, "
            "or use `constraints`. For a constant of that name write Value(...), or {value: ...}.",
            ("when",),
        )
    return as_group(mapping)


def _listed(constraints: object) -> Sequence[str]:
    if isinstance(constraints, str):
        return [constraints]
    if not isinstance(constraints, Sequence):
        raise InputError(
            f"must be a list of expressions, such as ['a < b'], not {brief(constraints)}.",
            ("constraints",),
        )
    return constraints
