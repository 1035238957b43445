"""The launches that list_launches.py may list, and why."""

import re
from typing import NamedTuple


class Accepted(NamedTuple):
    kernels: str  # a pattern, as is the next
    calls: str
    reason: str
    kind: str = "too few items"

    def covers(self, offence):
        is_named = re.search(self.kernels, offence.kernel) and re.search(self.calls, offence.call)
        return bool(is_named) and offence.kind == self.kind


ACCEPTED = [
    Accepted("^(attention|convolution|matmul)/|scaled_matmul", "", "Not split yet"),
    Accepted("^(attention|convolution|matmul)/", "", "Not cut yet", "too long"),
    # Other families
    Accepted("^(core|fusion|linalg|normalization|random|sorting)/", "", "Not split yet"),
]
