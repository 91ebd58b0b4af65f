"""What is particular to each task. A new one is a file in this folder, and a line of `TASKS`."""

import numpy as np

from skghofl._base.errors import InputError
from skghofl._evaluation.tasks.base import ExactTask, NoisyTask, Pairs, Task
from skghofl._evaluation.tasks.classes import ClassTask, NoisyClassTask
from skghofl._evaluation.tasks.labels import LabelTask, NoisyLabelTask
from skghofl._evaluation.tasks.numbers import NoisyNumberTask, NumberTask
from skghofl._heads.fitted import FittedHead
from skghofl._io.targets import task_in_words

# By the task's name: how it is evaluated exactly, and how under noise.
TASKS: dict[str | None, tuple[type[ExactTask], type[NoisyTask] | None]] = {
    None: (ClassTask, NoisyClassTask),
    "multilabel": (LabelTask, NoisyLabelTask),
    "regression": (NumberTask, NoisyNumberTask),
}


def noisy_form(task: Task, ranges: Pairs = ()) -> NoisyTask:
    if (noisy := TASKS[task.name][1]) is None:
        raise InputError(
            f"An evaluation of {task_in_words(task.name)} cannot have noise. Evaluate on public "
            "rows, or under a study with a secure sum alone."
        )
    return noisy(task.labels, ranges=ranges)


def task_of(head: FittedHead) -> ExactTask:
    units = () if head.units is None else np.transpose(head.units).tolist()
    return TASKS[head.estimator.task][0](head.names, tuple(map(tuple, units)))
