"""Launches ctc_loss.cl."""

from custom_backend.kernels.core.library import kernel, longs
from custom_backend.view import View


def align(paths: View, emissions: View, skips: View, lengths: View, backward: bool) -> None:
    """All fill their buffers from the start. Each sample's two lengths have been shown to fit."""
    if 0 in paths.sizes:
        return
    device, (samples, steps, states) = paths.device, paths.sizes
    device.launch(
        kernel(device, "losses/ctc_loss.cl", "align", T=paths.dtype),
        samples * device.schedule.group,
        *[view.buffer for view in (paths, emissions, skips, lengths)],
        *longs(steps, states, -1 if backward else 1),
    )
