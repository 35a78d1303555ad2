"""The leaderboard of one or more sweeps."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path

from planner.sizes import format_count, format_mib
from reports import summary, wording
from reports.boards import Board, Entry, boards
from reports.details import tone, trial_details
from reports.page import Cell, Column, Page, Row, Section, Setup, Table, write_page
from reports.plots import board_plots
from reports.records import Objective, SweepRecord
from reports.redact import Redactor
from reports.tradeoffs import front

DETAIL_CHARACTERS = 4_000_000
"""Shared between the trials' logs and memory tables, so that a page can still be sent by mail."""

GOALS: dict[Objective, str] = {
    "parameters": "biggest model",
    "throughput": "highest throughput",
    "eval_accuracy": "best accuracy",
}
BLANK = Cell("")


def write_leaderboard(path: Path, sweeps: Sequence[SweepRecord]) -> None:
    redact = Redactor(secret for sweep in sweeps for secret in sweep.secrets)
    room = DETAIL_CHARACTERS // max(sum(len(sweep.trials) for sweep in sweeps), 1)
    names = {sweep.name for sweep in sweeps}
    page = Page(
        kind="Leaderboard" + f" of {len(sweeps)} sweeps" * (len(sweeps) > 1),
        title=" and ".join(sorted(names)) if len(names) <= 2 else f"{len(sweeps)} sweeps",
        sections=[_section(board, redact, room, len(sweeps)) for board in boards(sweeps)],
        running=any(sweep.running for sweep in sweeps),
        redact=redact,
    )
    write_page(path, page)


def _section(board: Board, redact: Redactor, room: int, on_page: int) -> Section:
    sweeps = board.sweeps.values()
    whose = f", by {next(iter(board.sweeps))}" if len(sweeps) == 1 < on_page else ""
    findings_title, findings = summary.failures(board, redact)
    ended = [sweep.conclusion for sweep in sweeps if len(sweeps) == 1 and not sweep.running]
    caveats = [note for sweep in sweeps for note in sweep.notes]
    for entry in board.ranked[:1]:
        caveats += [note for rank in entry.trial.result.ranks for note in rank.notes]
    return Section(
        title="The " + " and ".join(GOALS[objective] for objective in board.objectives),
        budget=wording.budget_in_words(board.cluster) + whose,
        headline=summary.headline(board),
        evidence=board.evidence,
        proof=summary.proof(board),
        caveats=list(dict.fromkeys(caveats)),
        notes=list(filter(None, ended)),
        findings_title=findings_title,
        findings=findings,
        plots=board_plots(board),
        table=_table(board, redact, room),
        setups=[_setup(label, sweep, len(sweeps) > 1) for label, sweep in board.sweeps.items()],
    )


def _setup(label: str, sweep: SweepRecord, with_result: bool) -> Setup:
    facts = {"budget": sweep.cluster.assumption, **sweep.environment}
    facts["result"] = sweep.conclusion * with_result
    return Setup(name=label, facts={k: v for k, v in facts.items() if v}, file=sweep.sweep_file)


def _table(board: Board, redact: Redactor, room: int) -> Table:
    columns = {column: list(map(cell, board.entries)) for column, cell in _columns(board).items()}
    columns = {column: cells for column, cells in columns.items() if any(c.text for c in cells)}
    rows = [
        Row(cells=cells, details=trial_details(e.trial, redact, room), winner=e is board.winner)
        for e, *cells in zip(board.entries, *columns.values(), strict=True)
    ]
    note = (
        "Model: layers x hidden size. Batch: micro / global. "
        "Predicted and peak: memory allocated on the fullest device."
    )
    return Table(title="Trials", noun="trials", columns=list(columns), rows=rows, note=note)


def _columns(board: Board) -> dict[Column, Callable[[Entry], Cell]]:
    """A column with nothing in it is dropped afterwards."""
    places = {entry: number for number, entry in enumerate(board.ranked, 1)}
    unbeaten = set(map(id, front(board.searched)))
    first, several = board.objectives[0], len(board.sweeps) > 1

    def place(entry: Entry) -> Cell:
        if entry not in places:
            return Cell({"search": "", "final": "final run"}.get(entry.trial.role, "miniature"))
        return Cell(f"{places[entry]:,}", places[entry])

    def score(objective: Objective, form: str) -> Callable[[Entry], Cell]:
        asked = objective in board.objectives
        return lambda entry: _number(board.score(entry.trial, objective) if asked else None, form)

    speed = "Tokens/s" if board.timed else "Estimated tokens/s"
    return {
        Column("Trial", on_phone=True, best_is_low=True): lambda e: _number(e.trial.number, "d"),
        Column("Place", on_phone=True, best_is_low=True): place,
        Column("Sweep", "text", on_phone=True, choice=True): lambda e: Cell(e.label * several),
        Column("Outcome", "outcome", on_phone=True, choice=True): _outcome,
        Column("Evidence", "text", on_phone=not several): lambda e: Cell(e.trial.result.evidence),
        Column("Accuracy", on_phone=first == "eval_accuracy"): score("eval_accuracy", ".1%"),
        Column(speed, on_phone=first == "throughput"): score("throughput", ",.0f"),
        Column("Size", on_phone=first == "parameters"): _size,
        Column("Front", "text"): lambda e: Cell("yes" * (id(e.trial) in unbeaten)),
        Column("Model"): _shape,
        Column("Layout", "text"): lambda e: Cell(wording.split_in_words(e.trial.request.job)),
        Column("Batch"): _batch,
        Column("Rate"): lambda e: _number(wording.learning_rate(e.trial.request.job), ".2g"),
        Column("Predicted"): lambda e: _memory(e.trial.predicted_peak_mib),
        Column("Peak"): _peak,
    }


def _number(value: float | None, form: str) -> Cell:
    return BLANK if value is None else Cell(format(value, form), value)


def _memory(mib: float | None) -> Cell:
    return Cell(format_mib(mib), round(mib, 1)) if mib else BLANK


def _peak(entry: Entry) -> Cell:
    """A job that died never reached its peak."""
    return _memory(entry.trial.result.measured_peak_mib) if entry.trial.passed else BLANK


def _batch(entry: Entry) -> Cell:
    job = entry.trial.request.job
    micro = job.training.micro_batch_size
    return Cell(f"{micro} / {job.global_batch:,}", micro)


def _outcome(entry: Entry) -> Cell:
    return Cell(wording.outcome_in_a_word(entry.trial.result), tone=tone(entry.trial.result))


def _size(entry: Entry) -> Cell:
    return Cell(format_count(entry.trial.parameters), entry.trial.parameters)


def _shape(entry: Entry) -> Cell:
    model = entry.trial.request.job.model
    return Cell(f"{model.num_layers} x {model.hidden_size:,}", model.num_layers)
