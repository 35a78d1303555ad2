"""The job that a launch script would start. The script is parsed, never run."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, get_args

from planner import flags, hardware
from planner.errors import InputError
from planner.formats import launcher, slurm, spelling, vocabulary
from planner.formats.shell.commands import Shell
from planner.formats.shell.expansion import TooMuch
from planner.formats.shell.flow import Jump, Launch
from planner.formats.shell.gaps import GAP, Gap, Gaps
from planner.formats.source import Source
from planner.job import Settings
from planner.settings import Family, Stack

REQUIRED = ("num_layers", "hidden_size", "num_attention_heads", "seq_length", "micro_batch_size")

_OTHER_MODELS = r"pretrain_(t5|mamba|hybrid|vlm|vision\w*|vit|retro|ict)\.py"
_BLANK = re.compile(r"<.*>|\?+|_+|\.\.\.|x{2,}|fill.?(in|me)\w*|change.?me|tbd|", re.IGNORECASE)
_HOLDS_FLAGS = re.compile(r"(args|opts|options|flags)\b|\bextra", re.IGNORECASE)


def parse(text: str, path: Path, variables: Mapping[str, str]) -> Source:
    text = GAP.sub("?", text)
    shell = Shell(path, {name: GAP.sub("?", v) for name, v in variables.items()}, _starts_training)
    launch = _launch(shell, text)
    before, words = _at_program(launch.words)
    given = _Flags(shell.gaps, f"{path}, line {launch.line}", words)
    given.notes += shell.notes
    own = slurm.options(" ".join(re.findall(r"^#[ \t]*plan:(.*)", text, re.MULTILINE)).split())
    family = _family(path, before, given.written)
    given.find_vocabulary(shell, family, own.get("vocab-size", ""))
    given.name_missing()
    return Source(
        name=str(path),
        kind="script",
        family=family,
        stack=_stack(own.get("stack"), before, given),
        **_hardware(before, launch, own.get("gpu"), shell),
        settings=given.settings,
        open=given.open,
        notes=tuple(dict.fromkeys(given.notes)),
    )


def _capacity_flags(words: list[str]) -> int:
    names = [word.partition("=")[0] for word in words if word.startswith("--")]
    return sum(bool(flags.fields_of(name)) for name in names)


def _starts_training(words: list[str]) -> bool:
    """Data tools and converters take a few of Megatron's flags too."""
    before, rest = _at_program(words)
    program = posixpath.basename(before[-1]) if before else ""
    if re.fullmatch(r"pretrain_\w+\.py", program):
        return True
    is_tool = program.endswith(".sh") or re.search("preprocess|convert|merge", program)
    return _capacity_flags(rest) >= 3 and not is_tool


def _at_program(words: list[str]) -> tuple[list[str], list[str]]:
    """The command through the training program's name, and Megatron's flags after it."""
    first = next((i for i, w in enumerate(words) if _capacity_flags([w])), len(words))
    named = [i for i, word in enumerate(words[:first]) if re.fullmatch(r"[^-\s]\S*\.(py|sh)", word)]
    if named:
        return words[: named[-1] + 1], words[named[-1] + 1 :]
    known = flags.carried_flags("current")
    carried = (i for i, w in enumerate(words) if w[:2] == "--" and w[2:].partition("=")[0] in known)
    first = min(first, next(carried, first))
    return words[:first], words[first:]


def _launch(shell: Shell, text: str) -> Launch:
    if re.match(r"(\s*#.*\n)*\s*--\w", text):  # a file of flags alone
        lines = [line.rstrip("\\ ") for line in text.splitlines() if line.strip()[:1] != "#"]
        text = "flags=(" + "\n".join(lines) + '\n); pretrain_model.py "${flags[@]}"'
    try:
        with suppress(Jump):
            shell.script(text, shell.name)
    except (TooMuch, RecursionError):
        if not shell.launches:
            raise InputError(
                f"{shell.name} loops or nests past what can be followed, near line {shell.line}. "
                "Give its flags after `--` instead."
            ) from None
    launches = shell.launches or _never_started(shell)
    if not launches:
        raise InputError(
            f"Found no Megatron command, such as `torchrun pretrain_gpt.py --num-layers 24 ...`, "
            f"in {shell.name}. {' '.join(shell.notes)} Give a launch script, a log that has "
            "Megatron's arguments, or a config.json.".replace("  ", " ")
        )
    pretraining = [x for x in launches if any("pretrain" in word for word in x.words)] or launches
    first = pretraining[0]
    if any(other.words != first.words for other in pretraining):
        shell.notes.append(f"The script starts several jobs. This is the first, line {first.line}.")
    return first


def _never_started(shell: Shell) -> list[Launch]:
    """A file that only sets variables, for another to source: the one with most flags."""
    values = [" ".join(variable.values()).split() for variable in shell.variables.values()]
    words = max(values, key=_capacity_flags)
    if not _starts_training(words):
        return []
    shell.notes.append("The script starts nothing, so these are the flags in its longest variable.")
    return [Launch(words, shell.variables, shell.line)]


class _Flags:
    """Megatron's flags, sorted into those that are known and those that are open."""

    def __init__(self, gaps: Gaps, where: str, words: list[str]) -> None:
        self.gaps, self.where = gaps, where
        self.settings: Settings = {}
        self.open: dict[str, str] = {}
        self.written: dict[str, list[str]] = {}
        self.notes: list[str] = []
        self._unknown: list[str] = []
        self._empty: list[Gap] = []
        words = [word for word in words if word.strip(" \\")]
        start = next((i for i, word in enumerate(words) if word.startswith("--")), len(words))
        self._empty += gaps.within("".join(words[:start]))
        try:
            for name, values, written in flags.split(words[start:]):
                self._add(name, values, written)
        except InputError as error:
            raise InputError(f"{where}: {GAP.sub('?', str(error))}") from None
        if "deepspeed" in self.written and self.settings.get("num_experts") == 1:
            del self.settings["num_experts"]  # how Megatron-DeepSpeed spells a dense model
        if self._unknown:
            self.notes.append(f"Left out, for want of a value: {', '.join(self._unknown)}.")
        self.notes += [f"No flags were taken from this: {gap}." for gap in self._empty]

    def _add(self, name: str, values: list[str], written: list[str]) -> None:
        fields = flags.fields_of(name)
        if unnamed := self.gaps.first(name):
            self._empty.append(unnamed)
            name = GAP.sub("", name)
            fields, written = flags.fields_of(name), [f"--{name}", *values]
        is_switch = bool(fields) and not flags.takes_value(name)
        while values and self._is_stray(
            values[-1], spare=is_switch or len(values) > 1, known=fields
        ):
            self._empty += self.gaps.within(values.pop())
            written = written[:-1] or [f"--{name}"]
        self.written[flags.canonical(name)] = values
        gap = self.gaps.first(*values)
        blank = None if is_switch else _BLANK.fullmatch(" ".join(values))
        if fields and (gap or blank):
            why = str(gap or (f"{blank[0]} is a placeholder" if any(values) else "it has no value"))
            self.open |= dict.fromkeys(fields, why)
            self.settings = {key: v for key, v in self.settings.items() if key not in fields}
        elif gap and flags.carried_flags().get(flags.canonical(name)) is False:
            self._unknown.append(f"--{name}")
        elif name:
            found = flags.parse([GAP.sub("?", word) for word in written])
            self.settings = flags.merge(self.settings, found)
            self.open = {key: why for key, why in self.open.items() if key not in found}

    def _is_stray(self, word: str, spare: bool, known: list[str]) -> bool:
        """Whether an unknown word is there for more flags, such as `$EXTRA_ARGS`, not a value."""
        gap = self.gaps.first(word)
        if gap is None or GAP.sub("", word) or gap.kind == "doubt":
            return False
        named_so = gap.kind == "unset" and _HOLDS_FLAGS.search(str(gap))
        return spare if known else bool(named_so)

    def find_vocabulary(self, shell: Shell, family: Family, stated: str) -> None:
        if "vocab_size" in self.open:
            return
        if stated and "vocab_size" not in self.settings:
            self.settings |= flags.parse(["--vocab-size", stated])
        given = {name: values[0] for name, values in self.written.items() if values}
        found = vocabulary.from_tokenizer(
            given, self.settings.get("vocab_size"), family, shell.locate
        )
        if found.size is None:
            self.open["vocab_size"] = found.words
        else:
            self.settings["vocab_size"] = found.size
            self.notes += [found.words] if found.words else []

    def name_missing(self) -> None:
        hints = [note for note in self.notes if note.startswith("Line ")]
        causes = [*map(str, self._empty), *(hint[0].lower() + hint[1:-1] for hint in hints)]
        for name in REQUIRED:
            if name not in self.settings:
                self.open.setdefault(name, "; ".join(["not in the command", *causes[:3]]))


def _family(path: Path, before: list[str], written: dict[str, list[str]]) -> Family:
    program = posixpath.basename(before[-1]).lower() if before else ""
    if found := re.fullmatch(_OTHER_MODELS, program):
        raise InputError(
            f"{path} starts {found[0]}, whose model is not planned for. Only GPT and BERT are."
        )
    tokenizer = "".join(written.get("tokenizer-type", []))
    by_flags = tokenizer.startswith("Bert") or "bert-no-binary-head" in written
    return "bert" if "bert" in program or (by_flags and "gpt" not in program) else "gpt"


def _stack(stated: Any, before: list[str], given: _Flags) -> Stack | None:
    if stated in get_args(Stack):
        return stated
    shown = spelling.stack_shown(given.written, old_launcher="torch.distributed.launch" in before)
    if shown:
        given.notes.append(f"{shown[1]} shows that this is for {shown[0]}; --stack overrides that.")
    return shown[0] if shown else None


def _hardware(
    before: list[str], launch: Launch, stated: str | None, shell: Shell
) -> dict[str, Any]:
    ranks = launcher.ranks(before, launch, shell.gaps)
    asked_for = launch.variables.get(slurm.ASKED_FOR, {}).get("0", "")
    gpu = hardware.device(stated).name if stated else slurm.card(asked_for)
    problem = f"{shell.name} leaves the number of GPUs open ({ranks.problem}). Add --gpus N."
    return {
        "gpus": ranks.total,
        "nodes": ranks.nodes,
        "gpus_per_node": ranks.each,
        "gpu": gpu,
        "gpus_problem": problem if ranks.problem else None,
    }
