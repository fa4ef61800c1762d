"""What a prompt's own options mean for a family."""

from collections.abc import Sequence
from dataclasses import replace

from trainer.engine.sampling import Sampling
from trainer.events import warn
from trainer.families.base import Family
from trainer.families.samplers import samplers_of
from trainer.recipe.prompts import Prompt


def samplings_for(prompts: Sequence[Prompt], default: Sampling, family: Family) -> list[Sampling]:
    """One for each prompt. Warns once of each kind of option that cannot be taken as it stands."""
    notes: dict[str, None] = {}
    samplings = [_sampling(prompt, default, family, notes) for prompt in prompts]
    for note in notes:
        warn(note)
    return samplings


def sampling_for(prompt: Prompt, default: Sampling, family: Family) -> Sampling:
    """Without the warnings."""
    return _sampling(prompt, default, family, {})


def most_demanding(samplings: Sequence[Sampling]) -> Sampling:
    """Whatever plan fits this fits them all."""
    if len(set(samplings)) == 1:
        return samplings[0]
    return replace(
        max(samplings, key=lambda each: each.width * each.height),
        steps=max(each.steps for each in samplings),
        guidance=max(each.guidance for each in samplings),
        negative_prompt=max((each.negative_prompt or "" for each in samplings), key=len) or None,
    )


def _sampling(prompt: Prompt, default: Sampling, family: Family, notes: dict[str, None]) -> Sampling:
    multiple = family.sample_multiple
    asked = prompt.width or default.width, prompt.height or default.height
    width, height = (max(multiple, side - side % multiple) for side in asked)
    if (width, height) != asked:
        notes[f"{asked[0]}x{asked[1]} is drawn at {width}x{height}: {family.title} takes multiples of {multiple}."] = (
            None
        )
    guidance, negative = prompt.cfg_scale, default.negative_prompt
    if family.uses_negative_prompt:
        if prompt.negative_prompt is not None:
            negative = prompt.negative_prompt or None
        if prompt.distilled_guidance is not None:
            notes[f"--g does not apply to {family.title}, whose guidance is set by --l."] = None
    else:
        # kohya's --l was once the distilled guidance. Now --g is, and `--l 1` says that there is no other.
        if prompt.distilled_guidance is not None or guidance == 1:
            if guidance not in (None, 1):
                notes[f"--l is not used beside --g: {family.title} is drawn with its distilled guidance alone."] = None
            guidance = prompt.distilled_guidance
        if prompt.negative_prompt:
            notes[f"--n is not used: {family.title} takes no negative prompt."] = None
    if guidance is None:
        guidance = default.guidance
    sampler = default.sampler
    if prompt.sampler in samplers_of(family):
        sampler = prompt.sampler
    elif prompt.sampler:
        notes[f"--ss {prompt.sampler} is not used: {family.title} has {', '.join(samplers_of(family))}."] = None
    steps = prompt.steps or default.steps
    return replace(
        default, width=width, height=height, steps=steps, guidance=guidance, negative_prompt=negative, sampler=sampler
    )
