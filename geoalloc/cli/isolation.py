"""Run a job in a fresh process, so that its memory, compiled code and crashes stay its own."""

import logging
import os
import pickle
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any, NoReturn, Self, cast

import cloudpickle

from geoalloc.errors import Stopped, UserError
from geoalloc.logs import (
    current_log_file,
    log_failure,
    log_to_file,
    log_to_terminal,
    outlive_readers,
)
from geoalloc.machine import STOP_SIGNALS, collect_garbage_rarely, exit_with_parent, is_leader
from geoalloc.store import T

log = logging.getLogger("geoalloc.cli.isolation")  # __name__ is __main__ in the worker

# Lightning would take these, left by an outer launcher, to mean that the ranks already exist.
_RANK_VARIABLES = ("RANK", "LOCAL_RANK", "NODE_RANK", "GROUP_RANK", "WORLD_SIZE")


def run_isolated(function: Callable[..., T], *arguments: Any) -> T:
    """`function(*arguments)` in a new process, which gets the inputs as they were resolved here.

    A stop signal is passed on. Once the worker has saved and left, `Stopped` is raised.
    """
    with Relay() as relay:
        worker = relay.start(function, *arguments)
        worker.process.wait()
    if relay.received:
        if worker.failure:
            log.error("Error while stopping: %s", worker.failure)
        relay.stop()
    return cast(T, worker.result())


class Worker:
    """One call in a process of its own."""

    def __init__(self, function: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
        self._scratch = tempfile.TemporaryDirectory(prefix="geoalloc-")
        Path(self._scratch.name, "request").write_bytes(cloudpickle.dumps((function, arguments)))
        command = [self._scratch.name, current_log_file() or os.devnull, str(os.getpid())]
        environment = {k: v for k, v in os.environ.items() if k not in _RANK_VARIABLES}
        self.process = subprocess.Popen([sys.executable, "-m", __name__, *command], env=environment)

    @cached_property
    def _replies(self) -> list[dict[str, Any]]:
        with self._scratch as scratch:
            files = sorted(Path(scratch).glob("reply*"))
            return [pickle.loads(file.read_bytes()) for file in files]

    @property
    def failure(self) -> str | None:
        """What the call raised, once the process has ended."""
        return next((reply["error"] for reply in self._replies if "error" in reply), None)

    def result(self) -> Any:
        code = self.process.wait()
        if self.failure:
            raise UserError(self.failure)
        for number in STOP_SIGNALS:
            if code in (-number, 128 + number):
                raise Stopped(number)
        if code == -signal.SIGKILL:
            raise UserError(
                "The job was killed (SIGKILL), most likely for using too much host memory. Give "
                "it more, or on a CPU lower train.microbatch, and run the command again."
            )
        if code != 0 or not self._replies:
            raise UserError(f"The job's process ended with status {code}.")
        return self._replies[0]["value"]


class Relay:
    """While it is entered, stop signals go to its workers, and are noted in `received`."""

    def __init__(self, send: int | None = None) -> None:
        self.send = send  # in place of the signal that came
        self.workers: list[Worker] = []
        self.received: list[int] = []

    def __enter__(self) -> Self:
        self._previous = {number: signal.signal(number, self._relay) for number in STOP_SIGNALS}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)

    def start(self, function: Callable[..., Any], *arguments: Any) -> Worker:
        self.workers.append(worker := Worker(function, arguments))
        if self.received:
            worker.process.terminate()
        return worker

    def _relay(self, number: int, frame: Any) -> None:
        impatient = number == signal.SIGINT and number in self.received
        self.received.append(number)
        for worker in self.workers:
            worker.process.send_signal(signal.SIGKILL if impatient else self.send or number)

    def stop(self) -> NoReturn:
        """End as the signals asked. Call it once the workers have left."""
        for number in dict.fromkeys(self.received):
            # submitit requeues from its handler, which must wait until the checkpoint is safe.
            if callable(handler := signal.getsignal(number)):
                handler(number, None)
        raise Stopped(self.received[0])


def _work(scratch: str, log_file: str, parent: str) -> int:
    exit_with_parent(int(parent) if is_leader() else os.getppid())
    collect_garbage_rarely()
    outlive_readers()
    log_to_terminal()
    if not is_leader():
        logging.getLogger("geoalloc").setLevel(logging.ERROR)
    reply = Path(scratch, f"reply-{os.environ.get('LOCAL_RANK', 0)}")
    with log_to_file(Path(log_file)):
        try:
            function, arguments = pickle.loads(Path(scratch, "request").read_bytes())
            value = function(*arguments)
        except (KeyboardInterrupt, Stopped) as stop:
            # Lightning kills the first rank, saving or not, if another exits with a failure.
            return int(getattr(stop, "code", 128 + signal.SIGINT)) if is_leader() else 0
        except Exception as error:
            reply.write_bytes(pickle.dumps({"error": log_failure(error)}))
            return 1
    reply.write_bytes(pickle.dumps({"value": value}))
    return 0


if __name__ == "__main__":
    sys.exit(_work(*sys.argv[1:]))
