"""Checkpoints that survive a kill or a full disk, saved on a timer and on a signal."""

import logging
import pickle
import signal
import time
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import lightning
import torch
from lightning.pytorch.plugins import TorchCheckpointIO

from geoalloc.errors import Stopped, UserError
from geoalloc.machine import STOP_SIGNALS
from geoalloc.runs import Identity
from geoalloc.store import atomic_write, check_format
from geoalloc.training.record import Record

log = logging.getLogger(__name__)

FORMAT = 1


class SafeCheckpointIO(TorchCheckpointIO):
    """Writes a checkpoint atomically, and refuses one that is damaged or is another run's.

    Lightning's own writer stages the file on another disk, and swallows some errors.
    """

    def __init__(self, run: Identity | None) -> None:
        self.run = run

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None
    ) -> None:
        with atomic_write(Path(path)) as partial, partial.open("wb") as file:
            try:
                torch.save(
                    {**checkpoint, "format": FORMAT, "run": self.run and self.run.place}, file
                )
            except RuntimeError as error:
                # After a failed write torch fails again, closing the archive, and hides the cause.
                if isinstance(error.__context__, OSError):
                    raise error.__context__ from None
                raise

    def load_checkpoint(self, path: Any, *_: Any, **__: Any) -> dict[str, Any]:
        with Path(path).open("rb") as file:
            try:
                # torch writes a CRC for each tensor, and never checks it.
                with zipfile.ZipFile(file) as archive:
                    if entry := archive.testzip():
                        raise zipfile.BadZipFile(f"wrong checksum for {entry}")
                file.seek(0)
                checkpoint = torch.load(file, map_location="cpu", weights_only=True)
                found = checkpoint["format"]
            except (
                zipfile.BadZipFile,
                zlib.error,
                pickle.UnpicklingError,
                EOFError,
                KeyError,
                OSError,
                RuntimeError,
                ValueError,
            ) as error:
                raise UserError(
                    f"The checkpoint {path} is damaged, or is not geoalloc's "
                    f"({type(error).__name__}). Restore it, or delete it to start this run again."
                ) from error
        check_format(Path(path), found, FORMAT)
        if self.run:
            self.run.require_own(Path(path), checkpoint.get("run"))
        return dict(checkpoint)


class Checkpoints(lightning.Callback):
    """Saves between steps. It must come last, so that the others have finished with the step."""

    def __init__(self, path: Path, record: Record) -> None:
        self.path = path
        self.record = record
        self.signal = 0
        self.has_begun = False
        self.is_compiling = record.hardware.compile

    @contextmanager
    def listening(self) -> Iterator[None]:
        """Defer stop signals to the end of a step. After the last step, the run simply finishes."""
        before = {number: signal.getsignal(number) for number in STOP_SIGNALS}
        self._listen()
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)

    def _listen(self) -> None:
        # Before the first update there is nothing to save, so a signal may end the process. An
        # exception would have to wait for the compiler's threads, and torch might catch it.
        for number in STOP_SIGNALS:
            signal.signal(number, signal.SIG_DFL if self.is_compiling else self._note)

    def _note(self, number: int, frame: Any) -> None:
        self.signal = number
        if not self.has_begun:
            raise Stopped(number)

    def on_train_start(self, trainer: lightning.Trainer, module: Any) -> None:
        self.saved_at, self.has_begun = time.monotonic(), True
        self._listen()  # to replace Lightning's handler, which saves nothing and exits with 0

    def on_before_optimizer_step(self, *_: Any) -> None:
        if self.is_compiling:
            self.is_compiling = False
            self._listen()

    def on_train_batch_end(self, trainer: lightning.Trainer, module: Any, *_: Any) -> None:
        if self.record.diverged:
            return
        settings = self.record.job.train
        if trainer.global_step == self.record.job.steps:
            if settings.keep_optimizer:
                trainer.save_checkpoint(self.path, weights_only=False)
            return
        stop = self.signal
        due = time.monotonic() - self.saved_at >= 60 * settings.checkpoint_minutes
        if trainer.world_size > 1:  # all processes must save at the same step
            wishes = torch.tensor([stop, due], device=module.device)
            stop, due = trainer.strategy.reduce(wishes, reduce_op="max").tolist()
        if stop or due:
            trainer.save_checkpoint(self.path, weights_only=False)
            self.saved_at = time.monotonic()
        if stop:
            self.record.teardown()  # which ends the bar's line
            log.info("Saved step %d. Run the same command to resume.", trainer.global_step)
            raise Stopped(stop)
