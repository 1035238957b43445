"""Whatever is done to a results file or a baseline, it either opens or is refused with a reason."""

import json
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from custom_gate import baseline, dashboard, results, status
from custom_gate.files import UsageError

DATA = Path(__file__).with_name("data")
USES = {
    "results-v1.json": lambda path: dashboard.render([("run", results.load(path))]),
    "baseline-v1.json": lambda path: status.render([baseline.load(path)]),
}
SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=4)
VALUES = (
    SCALARS
    | st.lists(SCALARS, max_size=2)
    | st.dictionaries(st.text(max_size=2), SCALARS, max_size=2)
)


def places(value):
    keys = (
        range(len(value)) if isinstance(value, list) else value if isinstance(value, dict) else ()
    )
    for key in keys:
        yield value, key
        yield from places(value[key])


@pytest.mark.parametrize("name", USES)
@settings(max_examples=400)
@given(data=st.data())
def test_damage_never_escapes_as_another_error(name, data, tmp_path):
    document = json.loads((DATA / name).read_text())
    holder, key = data.draw(st.sampled_from(list(places(document))))
    damage = data.draw(st.sampled_from(["replace", "remove", "bytes"]))
    if damage == "replace":
        holder[key] = data.draw(VALUES)
    elif damage == "remove":
        del holder[key]
    text = json.dumps(document).encode()
    if damage == "bytes":
        at = data.draw(st.integers(0, len(text)))
        text = (
            text[:at]
            + data.draw(st.binary(max_size=3))
            + text[at + data.draw(st.integers(0, 999)) :]
        )
    (tmp_path / name).write_bytes(text)
    with suppress(UsageError):
        assert "2.13" in USES[name](tmp_path / name) or b"2.13" not in text
