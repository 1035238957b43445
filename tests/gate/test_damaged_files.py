"""Whatever is done to a results file or a baseline, it either opens or is refused with a reason."""

import json
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import damage
from custom_gate import results
from custom_gate.baselines import baseline
from custom_gate.files import UsageError
from custom_gate.reporting import dashboard, markdown, status
from custom_gate.speed import results as speed_results

DATA = Path(__file__).with_name("data")
USES = {
    "results-v1.json": lambda path: dashboard.render([("run", results.load(path))]),
    "speed-v1.json": lambda path: dashboard.render([("run", speed_results.load(path))]),
    "baseline-v2.json": lambda path: status.render([baseline.load(path)]),
    "results-v3.json": lambda path: markdown.render(results.load(path)),
    "baseline-v4.json": lambda path: status.render([baseline.load(path)]),
}


@pytest.mark.parametrize("name", USES)
@settings(max_examples=200)
@given(data=st.data())
def test_damage_never_escapes_as_another_error(name, data, tmp_path):
    whole = (DATA / name).read_bytes()
    documents = damage.documents(json.loads(whole)).map(
        lambda document: json.dumps(document).encode()
    )
    text = data.draw(documents | damage.bytes_of(whole))
    (tmp_path / name).write_bytes(text)
    with suppress(UsageError):
        assert "2.13" in USES[name](tmp_path / name) or b'"torch": "2.13' not in text
