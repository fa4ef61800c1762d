"""What the model is asked, and how the sentences of its answer begin."""

import re
from dataclasses import dataclass

from trainer.data.captions import clean
from trainer.data.subject import class_prompt
from trainer.errors import BadInput

SUBJECT, STYLE, TAGS = NAMES = ("subject", "style", "tags")
MAX_INSTRUCTION_CHARACTERS = 4000
MAX_TRIGGER_CHARACTERS = 200

_ARTICLE = re.compile("^an? ")
_BACKGROUND = "In the background, there is"
_SUBJECT_QUESTION = (
    "Describe this image in three short, plain sentences: first the main subject's pose or position, with any "
    "clothing; then the background; then the lighting. Say only what is visible, and leave out the subject's own "
    "lasting features."
)
_STYLE_QUESTION = (
    "Describe what this image depicts in two short, plain sentences: first the main things and what they are doing, "
    "then the background. Leave out the medium, the art style and the mood."
)
_TAGS_QUESTION = "List everything that is visible in this image as short tags, separated by commas."


@dataclass(frozen=True)
class Instruction:
    question: str
    name: str | None = None
    """None for a question of the user's own."""
    opening: str = ""
    """The answer's first words, which are given to the model."""
    later_openings: tuple[str, ...] = ()
    """Those of each further sentence. If there are any, the answer ends with the last of these sentences."""
    most_tokens: int = 128
    trigger: str | None = None
    kind: str | None = None
    """What the trigger says that the subject is: `dog` for `sks dog`."""


def instruction_for(asked: str, trigger: str | None) -> Instruction:
    """`asked` is one of `NAMES`, or a question."""
    asked, trigger = clean(asked), _checked_trigger(trigger)
    name = asked.lower()
    if name == SUBJECT:
        # The model is never shown the trigger: it would take a made-up word for something in the picture.
        kind = _kind_named_by(trigger)
        opening = _shown(kind) if kind else "The main subject is"
        later, noun = (_BACKGROUND, "The lighting is"), kind and _ARTICLE.sub("", kind)
        return Instruction(_SUBJECT_QUESTION, name, opening, later, trigger=trigger, kind=noun)
    if name == STYLE:
        return Instruction(_STYLE_QUESTION, name, "This is a picture of", (_BACKGROUND,), trigger=trigger)
    if name == TAGS:
        return Instruction(_TAGS_QUESTION, name, "The visible things are:", trigger=trigger)
    if asked.isascii() and " " not in asked:
        raise BadInput(
            f"There is no instruction {asked!r}.",
            f'Use {", ".join(NAMES)}, or a sentence of your own in quotes, such as "Describe the clothes."',
        )
    if len(asked) > MAX_INSTRUCTION_CHARACTERS:
        raise BadInput(
            f"The instruction is past the limit of {MAX_INSTRUCTION_CHARACTERS:,} characters.", "Shorten it."
        )
    return Instruction(asked, most_tokens=256, trigger=trigger)


def _shown(kind: str) -> str:
    """Words that can go on only with a pose or a place. After `The image shows a dog` comes the colour of its fur."""
    return f"In this image, the {_ARTICLE.sub('', kind)} {'is' if _ARTICLE.match(kind) else 'are'} shown"


def _checked_trigger(trigger: str | None) -> str | None:
    trigger = clean(trigger or "").strip(", ")
    if len(trigger) > MAX_TRIGGER_CHARACTERS:
        raise BadInput(
            f"The trigger is past the limit of {MAX_TRIGGER_CHARACTERS} characters.",
            "Use a few words, such as sks dog.",
        )
    return trigger or None


def _kind_named_by(trigger: str | None) -> str | None:
    prompt = class_prompt(trigger, None) if trigger else None
    return prompt.partition(" of ")[2] if prompt else None
