"""Strategies that spoil a JSON document or a file's bytes in one place."""

import copy

from hypothesis import strategies as st

SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=4)
VALUES = (
    SCALARS
    | st.lists(SCALARS, max_size=2)
    | st.dictionaries(st.text(max_size=2), SCALARS, max_size=2)
)


def _places(value):
    if isinstance(value, list | dict):
        for key in range(len(value)) if isinstance(value, list) else value:
            yield value, key
            yield from _places(value[key])


@st.composite
def documents(draw, document):
    """One value is removed, made up, or taken from elsewhere in the document."""
    document = copy.deepcopy(document)
    places = list(_places(document))
    holder, key = draw(st.sampled_from(places))
    if draw(st.integers(0, 3)):
        others = st.sampled_from([copy.deepcopy(container[at]) for container, at in places])
        holder[key] = draw(VALUES | others)
    else:
        del holder[key]
    return document


@st.composite
def bytes_of(draw, whole):
    at = draw(st.integers(0, len(whole)))
    return whole[:at] + draw(st.binary(max_size=3)) + whole[at + draw(st.integers(0, 999)) :]
