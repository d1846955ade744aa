"""`train.runs_per_card`: the jobs of one sweep, side by side on one card."""

import signal
import time
from collections.abc import Callable
from contextlib import ExitStack
from fractions import Fraction

from geoalloc.cli.isolation import Relay, Worker
from geoalloc.errors import Stopped, UserError


class Lanes:
    """Starts each job as soon as its share of the card is free."""

    def __init__(self) -> None:
        # Ctrl-C reaches the jobs from the terminal too, and they would take ours for a second one.
        self._relay = Relay(send=signal.SIGTERM)
        self._relaying = ExitStack()
        self._running: dict[Worker, tuple[Fraction, Callable[[UserError], None]]] = {}

    def start(
        self, job: Callable[[], None], share: Fraction, on_crash: Callable[[UserError], None]
    ) -> None:
        self._wait(until_free=share)
        if self._relay.received:
            self.finish()
        if not self._relay.workers:
            self._relaying.enter_context(self._relay)
        self._running[self._relay.start(job)] = (share, on_crash)

    def finish(self) -> None:
        """Wait for every job. If one was stopped, the others are too, and `Stopped` is raised."""
        with self._relaying:
            self._wait(until_free=Fraction(1))
        relay, self._relay = self._relay, Relay(self._relay.send)
        if relay.received:
            relay.stop()

    def _wait(self, until_free: Fraction) -> None:
        while sum(share for share, _ in self._running.values()) + until_free > 1:
            time.sleep(0.05)
            for worker in [each for each in self._running if each.process.poll() is not None]:
                _, on_crash = self._running.pop(worker)
                try:
                    worker.result()
                except Stopped as stop:
                    if not self._relay.received:
                        signal.raise_signal(stop.signal)
                except UserError as crash:
                    if not self._relay.received:
                        on_crash(crash)


LANES = Lanes()  # a process has one set of signal handlers, and so one of these
