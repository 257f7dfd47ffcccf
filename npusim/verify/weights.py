"""Traces each constant of a lowered graph back to the source's, through the casts and quantisers on the way."""

from collections.abc import Hashable, Iterator
from copy import copy
from functools import cache, cached_property

import numpy as np

from npusim.ir import F32, Array, Graph, Recipe, Stacked, Value
from npusim.ir.recipes import Cast, Cropped, Dequantise, Quantise, Reshaped, Transposed
from npusim.quant import Quantised
from npusim.verify.rounding import is_dequantised, is_groupwise_rounding
from npusim.verify.signatures import leaves
from npusim.verify.tolerance import Tolerance

_HEAD = 64  # elements that are compared before a whole tensor is
RECOGNISABLE = 4  # a constant with fewer elements could equal another by chance


def plain(recipe: Recipe) -> Recipe:
    """Floats and quantised values as f32."""
    if recipe.type.quantised:
        return recipe.dequantise()
    return recipe.cast(F32) if recipe.type.is_float else recipe


def _loses(recipe: Recipe) -> Hashable:
    """What the last step of a recipe rounds to, if it rounds."""
    if isinstance(recipe, Quantise):
        return recipe.scheme
    narrows = isinstance(recipe, Cast) and recipe.to.is_float and recipe.to is not F32
    return recipe.type.element if narrows else None


def _steps_of(recipe: Recipe) -> Iterator[Recipe]:
    yield recipe
    if isinstance(recipe, Stacked):
        for part in recipe.parts:
            yield from _steps_of(part)
    elif isinstance(recipe, Cast | Cropped | Dequantise | Quantise | Reshaped | Transposed):
        yield from _steps_of(recipe.source)


def coarsest(recipe: Recipe) -> Recipe:
    """The constant as it is stored, before it is widened."""
    while isinstance(recipe, Dequantise) or (isinstance(recipe, Cast) and recipe.to is F32):
        if not (recipe.source.type.quantised or recipe.source.type.is_float):
            break
        recipe = recipe.source
    return recipe


class WeightTracer:
    """With `lossy`, a constant that is a rounding or a quantisation of the source's stands for the source's."""

    def __init__(self, source: Graph, lossy: bool, least: int = RECOGNISABLE) -> None:
        self.lossy, self._least = lossy, least
        self._constants = {x.recipe: x.name for x in source.constants if x.recipe}
        self._leaves = {leaf for recipe in self._constants for leaf in leaves(recipe)}
        self._losses = {
            (leaf, _loses(step))
            for recipe in self._constants
            for step in _steps_of(recipe)
            for leaf in leaves(step)
        }
        self._found: dict[Recipe, tuple[Recipe, bool] | None] = {}
        self._head = cache(lambda recipe: _flat(recipe, _HEAD))

    def near(self, piece: Graph) -> "WeightTracer":
        """Those of one piece of the source, among which even a scalar can be recognised."""
        return WeightTracer(piece, self.lossy, least=1)

    def untraced(self) -> "WeightTracer":
        """The same, but a constant that is not exactly the source's counts as new."""
        other = copy(self)
        other._found = {
            recipe: found if found and not found[1] else None for recipe, found in self._found.items()
        }
        return other

    def restored(self, constant: Value) -> Recipe | None:
        """The constant in terms of the source's, as `plain` gives them. None if it is new."""
        found = self._trace(constant)
        return found[0] if found else None

    def derives(self, constant: Value) -> bool:
        """Whether its recipe starts from these very constants, so that no search is needed."""
        assert constant.recipe is not None
        return self._leaves.issuperset(leaves(constant.recipe))

    def loses(self, constant: Value) -> bool:
        """Whether it was restored, and differs from what it stands for."""
        found = self._trace(constant)
        return bool(found and found[1])

    def with_signs_of(self, steps: Array) -> Iterator[Recipe]:
        """The float constants, perhaps transposed, that codes with unknown scales could stand for."""
        signs = np.sign(steps.ravel()[:_HEAD])
        for recipe in self._candidates:
            alike = recipe.type.is_float and recipe.type.size == steps.size
            if alike and (np.sign(self._head(recipe)) * signs >= 0).all():
                yield recipe.reshape(steps.shape)

    def _trace(self, constant: Value) -> tuple[Recipe, bool] | None:
        recipe = constant.recipe
        assert recipe is not None
        if recipe not in self._found:
            if self.derives(constant):
                lost = self.lossy and any(map(self._is_new_loss, _steps_of(recipe)))
                self._found[recipe] = (self._undone(recipe) if lost else plain(recipe), lost)
            else:
                self._found[recipe] = self._search(recipe, constant.name)
        return self._found[recipe]

    def _is_new_loss(self, step: Recipe) -> bool:
        loss = _loses(step)
        return loss is not None and any((leaf, loss) not in self._losses for leaf in leaves(step))

    def _undone(self, recipe: Recipe) -> Recipe:
        if not any(map(self._is_new_loss, _steps_of(recipe))):
            return plain(recipe)
        if isinstance(recipe, Stacked):
            return Stacked(tuple(map(self._undone, recipe.parts)))
        assert isinstance(recipe, Cast | Cropped | Dequantise | Quantise | Reshaped | Transposed)
        inner = self._undone(recipe.source)
        if isinstance(recipe, Transposed):
            return inner.transpose(recipe.perm)
        if isinstance(recipe, Cropped):
            return inner.crop(recipe.box)
        return inner.reshape(recipe.type.shape).cast(plain(recipe).type.dtype)

    def _search(self, recipe: Recipe, name: str) -> tuple[Recipe, bool] | None:
        """Looks for source constants that, end to end and perhaps transposed, have the same values."""
        if recipe.type.size < self._least:
            return None
        values, stored = plain(recipe).array(), coarsest(recipe)
        tolerances: list[Array] = [np.zeros((), np.float32)]
        if self.lossy and values.dtype.kind == "f" and stored.type.element is not F32:
            tolerances.append(Tolerance(stored).array())
        for lost, tolerance in enumerate(tolerances):
            limit = stored.type.dtype.range[1] if lost and stored.type.is_float else np.inf
            tolerance = np.broadcast_to(tolerance, values.shape)
            for perm in _orientations(values.ndim):
                turned = values.transpose(perm)
                if parts := self._cover(turned.ravel(), tolerance.transpose(perm).ravel(), limit, name):
                    joined = (
                        Stacked(tuple(x.reshape((x.type.size,)) for x in parts)) if parts[1:] else parts[0]
                    )
                    return joined.reshape(turned.shape).transpose(perm), bool(lost)
        return self._quantised_from(values, stored) if self.lossy and recipe.type.size >= _HEAD // 4 else None

    def _quantised_from(self, values: Array, stored: Recipe) -> tuple[Recipe, bool] | None:
        """For codes that are not the nearest, and for those that were dequantised on import."""
        packed, head = stored.read(), values.ravel()[:_HEAD]
        for recipe in self._candidates:
            if recipe.type.shape == values.shape and recipe.type.is_float and values.dtype.kind == "f":
                if not np.abs(head - self._head(recipe)).sum() <= np.abs(head).sum() / 2:
                    continue
                weights = recipe.array().astype(np.float64)
                if (
                    is_groupwise_rounding(packed, weights)
                    if isinstance(packed, Quantised)
                    else is_dequantised(values, weights)
                ):
                    return recipe, True
        return None

    def _cover(self, values: Array, tolerance: Array, limit: float, name: str) -> list[Recipe]:
        parts: list[Recipe] = []
        while values.size:
            fitting = {
                each: data
                for each in self._candidates
                if each.type.size <= values.size
                and _fits(self._head(each), values, tolerance, limit)
                and _fits(data := _flat(each, each.type.size), values, tolerance, limit)
            }
            if not fitting:
                return []
            best = max(fitting, key=lambda each: (each.type.size, self._candidates[each] == name))
            data = fitting[best]
            # If two different ones round to it, only its name can tell which it stands for.
            rivals = (
                other.size == data.size and not np.array_equal(other, data) for other in fitting.values()
            )
            if self._candidates[best] != name and any(rivals):
                return []
            parts.append(best)
            values, tolerance = values[data.size :], tolerance[data.size :]
        return parts

    @cached_property
    def _candidates(self) -> dict[Recipe, str]:
        return {
            plain(recipe).transpose(perm): name
            for recipe, name in self._constants.items()
            if recipe.type.size >= self._least
            for perm in _orientations(recipe.type.rank)
        }


def _fits(theirs: Array, values: Array, tolerance: Array, limit: float) -> bool:
    """Whether `values` begin with what `theirs` may become. Finite numbers saturate at `limit`."""
    ours = values[: theirs.size]
    if theirs.dtype != ours.dtype or ours.dtype.kind != "f":
        return theirs.dtype == ours.dtype and np.array_equal(ours, theirs)
    with np.errstate(invalid="ignore", over="ignore"):
        near = np.abs(ours - np.clip(theirs, -limit, limit)) <= tolerance[: theirs.size]
    return bool(np.where(np.isinf(theirs), ours == theirs, near).all())


def _orientations(rank: int) -> list[tuple[int, ...]]:
    return [(0, 1), (1, 0)] if rank == 2 else [tuple(range(rank))]


def _flat(recipe: Recipe, count: int) -> Array:
    """The first elements in row-major order."""
    if not recipe.type.rank:
        return recipe.array().ravel()
    rows = -(-count * recipe.type.shape[0] // recipe.type.size)
    return np.array(recipe.array(slice(rows)).ravel()[:count])
