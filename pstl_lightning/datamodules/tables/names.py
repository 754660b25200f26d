"""How the names of columns and the ids of people are compared, in every table."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence

_PUNCTUATION = re.compile(r"[\W_]")
_ADDED_OR_LOST = re.compile(r"^x(?=[\d.])")
_WHOLE = re.compile(r"(-?\d+)[.,]0+", re.ASCII)
_PERSON = re.compile(
    r"(subject|patient|participant|donor|individual|person|family)(?:id|no|nr|number)?|(sample)name|(lesion)id"
)
_ALSO_QUESTIONS = ("subject", "individual", "person", "family")


def bare(name: str) -> str:
    """Return a column's name without its case, spaces and punctuation."""
    return _PUNCTUATION.sub("", name.casefold())


def loose(name: str) -> str:
    """Return what is left of a name after R (``X9344.1``), Excel (``007``) or a change of case."""
    key = _ADDED_OR_LOST.sub("", _PUNCTUATION.sub(".", name.casefold()))
    return key.lstrip("0") or "0" if key.isdigit() else key


def without_point(cell: str) -> str:
    """Return ``7`` for ``7.0``, as pandas and spreadsheets write it in a column with gaps."""
    whole = _WHOLE.fullmatch(cell)
    return whole[1] if whole else cell


def id_key(cell: str) -> str:
    """Return what all spellings of an id share: ``7.0`` is ``007``, and ``P-7`` is ``p_7``."""
    return loose(without_point(cell))


def match(
    wanted: Sequence[str], given: Sequence[str], loose: Callable[[str], str] = loose
) -> list[int | None]:
    """Return each wanted name's place in ``given``: its exact spelling, else its only loose one."""
    exact = {name: at for at, name in enumerate(given)}
    found = [exact.get(name) for name in wanted]
    left = {at: loose(name) for at, name in enumerate(wanted) if found[at] is None}
    if left:
        taken = set(found)
        free = defaultdict(list)
        for at, name in enumerate(given):
            if at not in taken:
                free[loose(name)].append(at)
        asked = Counter(left.values())
        for at, key in left.items():
            if asked[key] == 1 and len(free.get(key, ())) == 1:
                found[at] = free[key][0]
    return found


def person_word(name: str) -> str | None:
    """Return ``patient`` for a column called ``Patient ID``, and so on; None if its name means nobody."""
    found = _PERSON.fullmatch(bare(name))
    return next(filter(None, found.groups())) if found else None


def names_people(name: str, ids: Sequence[str]) -> bool:
    """Tell whether a column such as ``patient`` says whose each sample is. Missing ids are empty."""
    people = set(ids) - {""}
    if person_word(name) is None or len(people) <= 2:
        return False
    if bare(name) not in _ALSO_QUESTIONS or len(people) > len(ids) / 10 + 2:
        return True
    # A few words are answers, such as a photograph's subject. So are a few sizes of families.
    return bare(name) != "family" and all(re.search(r"\d", person) for person in people)
