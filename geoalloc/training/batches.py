"""The DataModule: step t's rows, sliced by rank, from wherever the run stands."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

import lightning
import numpy as np
import torch


class StepBatches(lightning.LightningDataModule):
    def __init__(self, rows_at: Callable[[int], np.ndarray], steps: int) -> None:
        super().__init__()
        self.rows_at = rows_at
        self.steps = steps

    def train_dataloader(self) -> "_Loader":
        assert self.trainer is not None
        return _Loader(self.rows_at, self.steps, self.trainer)


class _Loader:
    """Has the whole run's length but starts at `global_step`, which makes a resume exact."""

    def __init__(
        self, rows_at: Callable[[int], np.ndarray], steps: int, trainer: lightning.Trainer
    ) -> None:
        self.rows_at = rows_at
        self.steps = steps
        self.trainer = trainer

    def __len__(self) -> int:
        return self.steps

    def __iter__(self) -> Iterator[torch.Tensor]:
        first = self.trainer.global_step
        device = self.trainer.strategy.root_device
        if device.type == "cpu":  # a reading thread would only take a core from the step
            yield from map(self._share, range(first, self.steps))
            return
        with ThreadPoolExecutor(1, initializer=torch.cuda.set_device, initargs=(device,)) as reader:
            ahead = reader.submit(self._pinned, first)
            for step in range(first, self.steps):
                ready, ahead = ahead, reader.submit(self._pinned, min(step + 1, self.steps - 1))
                yield ready.result()

    def _share(self, step: int) -> torch.Tensor:
        rows = self.rows_at(step)[self.trainer.global_rank :: self.trainer.world_size]
        return torch.from_numpy(np.ascontiguousarray(rows))

    def _pinned(self, step: int) -> torch.Tensor:
        return self._share(step).pin_memory()
