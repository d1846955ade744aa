"""A task of lm-evaluation-harness, an optional library, which does all the scoring."""

import hashlib
import inspect
import json
import logging
import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from importlib.metadata import version
from importlib.util import find_spec
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
import torch
import yaml

from geoalloc.errors import UserError, require
from geoalloc.evaluation.scorer import MIXED, Machine, Measured, Scorer
from geoalloc.evaluation.stored import Measure
from geoalloc.model.saving import load_tokenizer
from geoalloc.runs import Run

_SEED = 1234  # the harness's own, for the examples before a question
# What turns a task's answers into its figures. Its prompts count as they were rendered.
_MARKING = ("output_type", "metric_list", "filter_list", "process_results", "repeats")


def load_tasks(
    machine: Machine,
    names: Sequence[str],
    include_path: str | None,
    fewshot: int | None,
    limit: int | None,
) -> list["Task"]:
    """A scorer for each of `names`, which are tasks, groups, or their YAML files."""
    require(
        find_spec("lm_eval"),
        "tasks= needs lm-evaluation-harness. In the clone, run "
        "`EXTRAS=lm-eval launch/install.sh`, or pip install '.[lm-eval]' in your own environment.",
    )
    from lm_eval.tasks import TaskManager

    logging.getLogger("lm_eval.models.huggingface").setLevel(logging.ERROR)  # of its own options
    folders = [Path(include_path).expanduser()] if include_path else []
    specs, files = [], set()
    for name in dict.fromkeys(names):
        if not name.endswith((".yaml", ".yml")):
            specs.append(name)
        elif group := _group_in(path := Path(name).expanduser()):
            specs.append(group)  # the harness loads a group only by its name
            folders.append(path.parent)
        else:
            specs.append(str(path))
            files.add(str(path))
    with _explained("The tasks cannot be listed"):
        manager = TaskManager(include_path=folders, include_defaults=False)
        # Listing the harness's own thousands of tasks takes a while.
        if any(spec not in (*files, *manager.all_subtasks) for spec in specs):
            manager = TaskManager(include_path=folders)
    for spec in specs:
        require(
            spec in files or spec in manager.all_tasks,
            f"There is no task {spec}. `lm_eval ls tasks` lists the harness's. For your own, give "
            "its YAML file, or its folder as include_path=.",
        )
    tasks = []
    for spec in specs:
        with _explained(f"The task {spec} cannot be loaded"):
            loaded = manager.load([spec])
            name = next(iter(loaded["tasks"])) if spec in files else spec
            tasks.append(Task(machine, name, loaded, fewshot, limit))
    return tasks


def _group_in(path: Path) -> str | None:
    require(path.is_file(), f"The task {path} is not a file. Check the path.")
    with _explained(f"The task {path} cannot be read"):
        return yaml.load(path.read_bytes(), yaml.BaseLoader).get("group")  # it runs no !function


class Task(Scorer):
    """One task, or a group of them."""

    def __init__(
        self, machine: Machine, name: str, loaded: Any, fewshot: int | None, limit: int | None
    ) -> None:
        self._loaded, self._limit = loaded, limit
        tasks = loaded["tasks"].values()
        for task in tasks:
            own = task.get_config("num_fewshot")  # as in the harness, a task's own 0 wins
            task.set_config("num_fewshot", (own or 0) if fewshot is None or own == 0 else fewshot)
        shots = "/".join(map(str, sorted({task.get_config("num_fewshot") for task in tasks})))
        require(
            not fewshot or shots != "0", f"The task {name} takes no examples. Leave out fewshot=."
        )
        about = f"the task {name}, {shots}-shot" + (f", limit {limit:,}" if limit else "")
        settings = {"task": name, "fewshot": shots, "limit": limit, "questions": self._digest()}
        super().__init__(machine, "task", name, about, settings)

    def _seed(self) -> None:
        """Seed the harness, so that every run gets the same prompts."""
        random.seed(0)
        np.random.seed(_SEED)  # noqa: NPY002
        torch.manual_seed(_SEED)
        for task in self._loaded["tasks"].values():
            task.set_fewshot_seed(_SEED)

    def _digest(self) -> str:
        """A hash of the prompts, answers and marking, wherever their files lie."""
        self._seed()
        digest = hashlib.sha256()
        for name, task in self._loaded["tasks"].items():
            task.build_all_requests(limit=self._limit)
            asked = ((each.args, each.doc, task.doc_to_target(each.doc)) for each in task.instances)
            for part in (name, *map(task.get_config, _MARKING), *asked):
                digest.update(json.dumps(part, default=_source).encode())
        for name, group in self._loaded["groups"].items():
            digest.update(json.dumps([name, group.aggregate_metric_list], default=_source).encode())
        return digest.hexdigest()[:16]

    def score(self, run: Run, model: Any) -> Measured:
        from lm_eval.evaluator import evaluate
        from lm_eval.models.huggingface import HFLM

        assert run.result
        context = model.config.max_position_embeddings
        precision = self.machine.precision(run.result)
        wrapped = HFLM(
            model,
            backend="causal",
            tokenizer=load_tokenizer(run.folder),
            max_length=context,
            batch_size=self.machine.microbatch(context),
            # In training a document follows the end-of-text token, and no other begins it.
            add_bos_token=False,
            prefix_token_id=model.config.eos_token_id,
            mixed_precision_dtype=torch.bfloat16 if precision == MIXED else None,
            softmax_dtype=torch.float32,
        )
        self._seed()
        with _explained(f"The task {self.label} failed, in a context of {context} tokens"):
            found = evaluate(
                wrapped, self._loaded, self._limit, bootstrap_iters=0, log_samples=False
            )
        assert found
        values = dict(self._values(found))
        require(values, f"The task {self.label} gives no figure.")
        questions = sum(each["effective"] for each in found["n-samples"].values())
        return Measured(
            values, {"questions": questions}, precision, {"lm_eval": version("lm_eval")}
        )

    def _values(self, found: Any) -> Iterator[tuple[Measure, float]]:
        """The task's or group's own figures, and then those of its parts."""
        for task in sorted(found["results"], key=lambda task: task != self.label):
            for column, value in found["results"][task].items():
                metric, _, answers = column.partition(",")  # after the filter of that name
                if not answers or metric.endswith("_stderr") or not isinstance(value, Real):
                    continue
                parts = (task * (task != self.label), metric, answers * (answers != "none"))
                key = ".".join(filter(None, parts))
                yield Measure(key, metric, "", _direction(found, task, metric)), float(value)


def _direction(found: Any, task: str, metric: str) -> bool | None:
    """Whether higher is better, if all tasks under `task` agree. A group of groups never says."""
    leaves, said = [task], set()
    for name in leaves:
        leaves += found.get("group_subtasks", {}).get(name, [])
        said.add(found["higher_is_better"].get(name, {}).get(metric))
    return bool(known.pop()) if len(known := said - {None}) == 1 else None


def _source(value: Any) -> Any:
    """A stable form of what JSON cannot hold: for a function its source, as its repr varies."""
    if not callable(value):
        return vars(value) if hasattr(value, "__dict__") else str(value)
    with suppress(TypeError, OSError):
        return inspect.getsource(value)
    return getattr(value, "__qualname__", type(value).__name__)


@contextmanager
def _explained(failure: str) -> Iterator[None]:
    """Turn a task's own exception into a one-line error that begins with `failure`."""
    try:
        yield
    except (UserError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # a task is anyone's code and data
        cause = " ".join(f"{type(error).__name__}: {error}".split())[:400]
        raise UserError(f"{failure} ({cause}).") from error
