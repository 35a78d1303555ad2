"""The layout of GLUE's classification tasks (Wang et al. 2019), as its TSV files come."""

from __future__ import annotations

from dataclasses import dataclass

from launch.data.labelled import Column
from planner.errors import InputError

ENTAILMENT = ("entailment", "not_entailment")


@dataclass(frozen=True)
class Task:
    texts: tuple[Column, ...]
    label: Column = "label"
    labels: tuple[str, ...] = ("0", "1")
    eval_file: str = "dev.tsv"
    f1: bool = False  # whether GLUE also scores it by the F1 of the label "1"


TASKS = {
    "cola": Task((4,), 2),  # the only one without a header
    "mnli": Task(
        ("sentence1", "sentence2"),
        "gold_label",
        ("contradiction", "entailment", "neutral"),
        "dev_matched.tsv",
    ),
    "mrpc": Task(("#1 String", "#2 String"), "Quality", f1=True),
    "qnli": Task(("question", "sentence"), labels=ENTAILMENT),
    "qqp": Task(("question1", "question2"), "is_duplicate", f1=True),
    "rte": Task(("sentence1", "sentence2"), labels=ENTAILMENT),
    "sst2": Task(("sentence",)),
    "wnli": Task(("sentence1", "sentence2")),
}


def task(name: str) -> Task:
    if found := TASKS.get(name.strip().lower().replace("-", "")):
        return found
    raise InputError(f"{name!r} is no classification task of GLUE. Use one of: {', '.join(TASKS)}.")
