"""What a run remembers of how it read its data, so that a resume sees the same pictures at the same steps."""

from dataclasses import dataclass

from trainer.data.example import Example

FIRST_RULES = 1
RULES = 2


@dataclass(frozen=True)
class Reading:
    """Pictures are first taken in name order. That order is kept here without the names, which may then change."""

    rules: int = RULES
    """Which release's conventions for a data folder apply."""
    subjects: str = ""
    priors: str = ""


def order_of(examples: tuple[Example, ...]) -> str:
    """Each example's place among them all when they are sorted by content."""
    by_content = sorted(range(len(examples)), key=lambda index: examples[index].key)
    places = {index: place for place, index in enumerate(by_content)}
    return " ".join(str(places[index]) for index in range(len(examples)))


def in_order(examples: tuple[Example, ...], order: str) -> tuple[Example, ...]:
    """The examples in an order from `order_of`. If it is for another number of them, they stay as they are."""
    places = order.split()
    if sorted(places) != sorted(map(str, range(len(examples)))):
        return examples
    by_content = sorted(examples, key=lambda example: example.key)
    return tuple(by_content[int(place)] for place in places)
