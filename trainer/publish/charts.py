"""The geometry of the report's curves. Positions are percentages, so that a chart fits any width."""

import math
from dataclasses import dataclass

import numpy as np

from trainer.store.metrics import Point

_MOST_POINTS = 500
_MOST_DOTS = 60


@dataclass(frozen=True)
class Chart:
    line: str
    faint_line: str
    dots: list[tuple[float, float]]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    best: tuple[float, float | None] | None
    last_step: int

    def position(self, step: int) -> float:
        return round(100 * step / self.last_step, 2)


def chart(points: list[Point], last_step: int, best_step: int | None = None, smooth: bool = False) -> Chart | None:
    if not points:
        return None
    steps, values = np.array(points, dtype=float).T
    smooth = smooth and len(points) > _MOST_DOTS
    raw = _averaged(steps, values, _MOST_POINTS)
    drawn = _averaged(steps, _moving_average(values, len(values) // 40), _MOST_POINTS) if smooth else raw
    # One spike must not flatten the rest, so the faint line may leave the frame.
    shown = np.concatenate([drawn[1], np.quantile(raw[1], [0.01, 0.99])])
    y_ticks = _ticks(shown.min(), shown.max())
    low, high, last_step = y_ticks[0], y_ticks[-1], max(last_step, points[-1][0], 1)

    def place(step: float, value: float) -> tuple[float, float]:
        return round(float(100 * step / last_step), 2), round(float(100 * (high - value) / (high - low)), 2)

    def line(curve: tuple[np.ndarray, np.ndarray]) -> str:
        return " ".join("{},{}".format(*place(*point)) for point in zip(*curve, strict=True))

    best = None
    if best_step is not None:
        value = next((value for step, value in points if step == best_step), None)
        x, y = place(best_step, value or 0)
        best = x, None if smooth or value is None else y
    return Chart(
        line=line(drawn),
        faint_line=line(raw) if smooth else "",
        dots=[place(*point) for point in points] if len(points) <= _MOST_DOTS else [],
        x_ticks=[(place(t, low)[0], f"{t:,.0f}") for t in _ticks(0, last_step) if t <= last_step and t == int(t)],
        y_ticks=[(place(0, t)[1], _label(t)) for t in y_ticks],
        best=best,
        last_step=last_step,
    )


def _averaged(steps: np.ndarray, values: np.ndarray, most: int) -> tuple[np.ndarray, np.ndarray]:
    starts = np.linspace(0, len(steps), min(most, len(steps)), endpoint=False).astype(int)
    counts = np.diff(starts, append=len(steps))
    return np.add.reduceat(steps, starts) / counts, np.add.reduceat(values, starts) / counts


def _moving_average(values: np.ndarray, reach: int) -> np.ndarray:
    sums, index = np.concatenate([[0], np.cumsum(values)]), np.arange(len(values))
    first, end = np.maximum(index - reach, 0), np.minimum(index + reach + 1, len(values))
    return (sums[end] - sums[first]) / (end - first)


def _label(value: float) -> str:
    if not 0 < value < 0.001:
        return f"{value:.5g}"
    digits, exponent = f"{value:.4e}".split("e")
    return f"{float(digits):g}e{int(exponent)}"


def _ticks(low: float, high: float) -> list[float]:
    """Round numbers that enclose the range."""
    if high - low <= 1e-3 * abs(high):
        low, high = (0, 2 * abs(high) or 1)
    unit = 10 ** math.floor(math.log10((high - low) / 4))
    gap = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= (high - low) / 5)
    return [gap * i for i in range(math.floor(low / gap + 1e-9), math.ceil(high / gap - 1e-9) + 1)]
