"""Launches scaling.cl."""

from custom_backend.kernels.core.lines import splits_per_row
from custom_backend.kernels.linalg.matrices import workspace
from custom_backend.kernels.linalg.team import launch_groups, launch_teams
from custom_backend.view import View


def load_scaled(a: View, source: View, scales: View, hermitian: bool) -> None:
    """`source` may be `a`, unless it is `hermitian`."""
    count, rows, columns = a.sizes
    parts = min(splits_per_row(a.device.schedule, count, rows * columns), columns)
    if parts == 1:
        return launch_teams("scaling scale", a, source, scales, HERMITIAN=hermitian)
    arguments = source, scales, workspace(a, 2 * parts, dtype=scales.dtype), parts
    for measures in (True, False):
        launch_groups(
            "scaling scale_in_parts", count * parts, a, *arguments, measures, HERMITIAN=hermitian
        )
