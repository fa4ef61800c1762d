"""What the user's own words say of the subject: its made-up name, its class and its trigger."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence

from trainer.data.captions import holds, split_tags

_USUAL_IDENTIFIERS = frozenset({"sks", "ohwx", "zwx", "ukj", "xyz", "tok", "olis", "bnha"})
# Real words and abbreviations that the rules in `is_identifier` would take for made-up ones.
_ORDINARY = frozenset(
    re.findall(
        r"\S+",
        "bbq bmw bmx btw bw cctv cd cds cg cm crt dc dj dlc dr ds dslr dvd dvds fps fx gfx gps gt gtr hd hdr hq jpg jr "
        "kg km lcd lp lq mm mr mrs ms mtb nsfw nft pc pcs pdf png ps psp rc rgb rpg rtx rv sfw sfx slr sr st tv tvs "
        "vcr vfx vhs vr vs vw wc xl xs xxl b2b h2o r2d2 c3po y2k",
    )
)
_NOT_A_CLASS = frozenset(
    re.findall(
        r"\S+",
        "a an the my and or as at by for from in inside into is near of on over to under with style styles art artwork "
        "aesthetic photo picture image portrait",
    )
)
_SUBJECT_PHRASE = re.compile(
    r"(?P<lead>(?:an? )?(?:[a-z-]+ )?"
    r"(?:photo|photograph|picture|image|portrait|painting|drawing|illustration|render|rendering) of )?"
    r"(?P<article>(?:an?|the|my) )?(?P<rest>.+?)\.?",
    re.IGNORECASE,
)
_COMMON_OPENING_TAG = re.compile(
    r"\d\+?(girl|boy|other)s?|solo|no humans|masterpiece|(best|high) quality|score_\w+|photo\w*|realistic|anime"
    r"|man|woman|person|portrait|(an?|the|this) .*",
    re.IGNORECASE,
)
_MOST_CLASS_WORDS = 3
_MOST_TRIGGER_WORDS = 3


def is_identifier(word: str) -> bool:
    """Whether a word is plainly made up to name a subject, as `sks`, `p3r5on`, `[V]` and `<my-cat>` are."""
    if word.lower() in _USUAL_IDENTIFIERS:
        return True
    if word in _ORDINARY or re.match(r"\d", word):
        return False
    return bool(re.fullmatch(r"[b-df-hj-np-tv-xz]{2,}|[a-z]+(\d+[a-z]+)+\d*|\[[A-Z]\]|<[\w-]+>", word))


def class_prompt(prompt: str, trigger: str | None) -> str | None:
    """`a photo of sks teapot` without the subject's name: `a photo of a teapot`. None unless that is certain."""
    phrase = _SUBJECT_PHRASE.fullmatch(prompt)
    if phrase is None:
        return None
    rest = phrase["rest"]
    first, _, others = rest.partition(" ")
    if is_identifier(first):
        kind = others
    elif trigger and rest.startswith(f"{trigger} "):
        kind = rest.removeprefix(f"{trigger} ")
    elif trigger and not holds(prompt, trigger) and (phrase["article"] or "").lower() in ("a ", "an "):
        kind = rest  # The trigger names the subject, so the prompt only describes it.
    else:
        return None
    words = kind.split()
    if not 1 <= len(words) <= _MOST_CLASS_WORDS or not all(map(_can_name_a_class, words)):
        return None
    return f"{phrase['lead'] or 'a photo of '}{_with_article(kind)}"


def find_triggers(groups: Iterable[tuple[str | None, Sequence[str]]], trigger: str | None) -> tuple[str, ...]:
    """The words that call up each group's subject. A group is a folder's prompt, if any, and its trained captions."""
    found = []
    for prompt, captions in groups:
        for candidate in _trigger_candidates(prompt, captions, trigger):
            if 2 * sum(holds(caption, candidate) for caption in captions) > len(captions):
                found.append(candidate)
                break
    return tuple(dict.fromkeys(found))


def count_tags(captions: Iterable[str]) -> dict[str, int]:
    """How many captions hold each comma-separated part, the most frequent first."""
    counts = Counter(tag for caption in captions for tag in dict.fromkeys(split_tags(caption)))
    return dict(counts.most_common())


def _trigger_candidates(prompt: str | None, captions: Sequence[str], trigger: str | None) -> list[str]:
    """The user's own choices first. Then what every caption shares: an opening tag, or a made-up word."""
    candidates = [text for text in (trigger, prompt) if text]
    shared = [word for word in re.split(r"[\s,.;:]+", captions[0]) if word and is_identifier(word)]
    shared = [word for word in shared if all(holds(caption, word) for caption in captions)]
    opening, comma, _ = captions[0].partition(",")
    is_short = len(opening.split()) <= _MOST_TRIGGER_WORDS and not _COMMON_OPENING_TAG.fullmatch(opening)
    is_everywhere = all(caption.partition(",")[0] == opening for caption in captions)
    names_the_subject = any(holds(opening, word) for word in shared) if shared else len(captions) > 1
    if (comma or len(captions) > 1) and is_short and is_everywhere and names_the_subject:
        candidates.append(opening)
    return candidates + shared


def _can_name_a_class(word: str) -> bool:
    return bool(re.fullmatch(r"[a-z]+(-[a-z]+)*", word)) and word not in _NOT_A_CLASS and not is_identifier(word)


def _with_article(kind: str) -> str:
    if re.search(r"[^sui]s$", kind):
        return kind
    if re.match(r"(?!uni|uk|eu)[aeiou]|hour", kind):
        return f"an {kind}"
    return f"a {kind}"
