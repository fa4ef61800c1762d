"""The few sizes that pictures are trained at."""

import math
from dataclasses import dataclass
from functools import cache

from trainer.errors import BadInput
from trainer.recipe.schema import Data

WIDEST_ASPECT = 2
# Sides move in sixteenths of the resolution. Finer steps would crop less, but leave few pictures to a bucket.
_STEPS_PER_SIDE = 16
_LEAST_AREA_SHARE = 0.75


@dataclass(frozen=True, order=True, slots=True)
class Bucket:
    width: int
    height: int

    @property
    def area(self) -> int:
        return self.width * self.height

    def __str__(self) -> str:
        return f"{self.width}x{self.height}"


def resolutions(data: Data) -> list[int]:
    """The distinct sides in `data.resolution`, smallest first."""
    if data.resolution is None:
        raise ValueError("data.resolution must be resolved before the data is read")
    return sorted(set(data.resolution)) if isinstance(data.resolution, list) else [data.resolution]


def square_bucket(side: int, multiple: int) -> Bucket:
    """The largest square within `side` that the model takes."""
    if side < multiple:
        raise BadInput(f"A resolution of {side} is too small for this model.", f"Use at least {multiple}.")
    return Bucket(side - side % multiple, side - side % multiple)


def all_buckets(data: Data, multiple: int) -> list[Bucket]:
    """Every bucket that a picture could land in."""
    return sorted({bucket for side in resolutions(data) for bucket in _buckets(side, multiple, data.buckets)})


def buckets_for(size: tuple[int, int], data: Data, multiple: int) -> list[Bucket]:
    """At each resolution, the bucket that crops least from a picture of this size."""
    aspect = math.log(size[0] / size[1])
    return [
        min(_buckets(side, multiple, data.buckets), key=lambda b: abs(math.log(b.width / b.height) - aspect))
        for side in resolutions(data)
    ]


@cache
def _buckets(side: int, multiple: int, keep_shape: bool) -> tuple[Bucket, ...]:
    square = square_bucket(side, multiple)
    if not keep_shape:
        return (square,)
    buckets = [square]
    step = multiple * max(1, side // _STEPS_PER_SIDE // multiple)
    for short in range(square.width - step, 0, -step):
        long = min(side * side // short, WIDEST_ASPECT * short)
        long -= (long - short) % step
        if short * long >= _LEAST_AREA_SHARE * square.area:
            buckets += [Bucket(long, short), Bucket(short, long)]
        if long + step > WIDEST_ASPECT * short:
            break
    return tuple(buckets)
