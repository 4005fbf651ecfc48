"""Overlaps filling the UVM cache for one batch with the compute of the previous batch."""

from collections.abc import Callable

import torch


class PrefetchStream:
    """A second CUDA stream for cache fills. Each batch's fill records its own CUDA event.

    Batch i + 1 is queued here before batch i is looked up. A lookup that waited for the whole
    stream would wait for that fill too, and nothing would overlap.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device)

    def start(
        self, fill: Callable[[torch.cuda.Stream, torch.cuda.Stream], None]
    ) -> torch.cuda.Event:
        """Queue `fill(this stream, compute stream)` behind the compute that is queued so far."""
        compute = torch.cuda.current_stream(self._device)
        self._stream.wait_stream(compute)
        with torch.cuda.stream(self._stream):
            fill(self._stream, compute)
        return self._stream.record_event()

    def wait_for(self, filled: torch.cuda.Event) -> None:
        torch.cuda.current_stream(self._device).wait_event(filled)
