"""What `plan` prints. Each function gives the sections of one screen, or one section."""

from __future__ import annotations

from typing import Any

from goingbig.answers import Plan
from goingbig.cli import text
from goingbig.questions import Question
from planner import flags, pipeline
from planner.estimate import EVIDENCE_IN_WORDS, TOKENS_PER_PARAMETER, Estimate
from planner.job import Job
from planner.sizes import format_count, format_mib

MOST_PARTS = 9
MOST_STAGES = 8
BAR_WIDTH = 24


def plan_screen(plan: Plan) -> list[str]:
    cluster, space = plan.cluster, plan.space
    title = {
        "biggest": f"The biggest {space.family.upper()} models that fit",
        "fastest": "The fastest layouts that fit",
    }[plan.kind]
    limits = f"{space.shape}; utilisation of at least {space.min_utilisation:.0%}."
    context = text.facts(
        [
            ("Evidence", _evidence("estimated")),
            ("Assumed", cluster.assumption),
            ("Held", "; ".join(space.held(cluster))),
            ("Limits", "" if space.has_one_model else limits),
        ]
    )
    notes = "\n".join(map(text.paragraph, plan.notes))
    if plan.smallest:
        return [notes, context, _memory(plan.smallest), *_warnings(plan.smallest)]
    best = plan.candidates[0]
    return [
        text.heading(title),
        context,
        notes,
        _ranking(plan),
        _memory(best, "Number 1: "),
        *_warnings(best),
        _next_step(plan.question, best),
    ]


def check_screen(question: Question, found: Estimate) -> list[str]:
    job, model = found.job, found.job.model
    shape = (
        f"{job.family.upper()}, {found.parameters:,} parameters: {model.num_layers} layers, "
        f"hidden size {model.hidden_size:,}, {model.num_attention_heads} heads"
    )
    batch = f"sequence {job.training.seq_length:,}, global batch {job.global_batch:,}"
    context = [
        ("Evidence", _evidence(found.evidence)),
        ("Assumed", found.cluster.assumption),
        ("Model", shape),
        ("Job", f"{layout_in_words(job)}; {job.precision}, {batch}"),
        ("Kernels", f"{found.attention}; {found.adam}"),
    ]
    return [
        text.heading(_verdict(found)),
        text.facts(context),
        _stages(found),
        _memory(found),
        *_warnings(found),
        _next_step(question, found),
    ]


def devices_screen(listing: dict[str, Any]) -> list[str]:
    devices = [("--gpu", "Usable", "16-bit TFLOP/s", "Memory GB/s", "Link GB/s", "bf16")] + [
        (
            row["name"] + " (a core)" * (row["kind"] == "neuron"),
            format_mib(row["memory_mib"]),
            *(f"{row[rate]:,.0f}" for rate in ("half_tflops", "memory_gb_s", "link_gb_s")),
            "yes" if row["bf16"] else "no",
        )
        for row in listing["devices"]
    ]
    instances = [("--instance", "Devices", "", "Network Gbit/s")] + [
        (
            row["name"],
            f"{row['gpus']} x",
            row["device"] + " (stands in)" * (not row["catalogued"]),
            f"{row['network_gbps']:,.0f}" if row["network_gbps"] else "assumed",
        )
        for row in listing["instances"]
    ]
    found = listing["detected"]
    return [
        "\n".join(text.table(devices)),
        "\n".join(text.table(instances, left=(0, 2))),
        text.paragraph(f"This machine: {found['assumed'] if found else 'no GPU or NeuronCore.'}"),
        "Next, plan for some of them:\n  plan" + ("" if found else " --gpus 8 --gpu H100-80GB"),
    ]


def layout_in_words(job: Job) -> str:
    chunks = pipeline.virtual_stages(job)
    sizes = {"tensor": job.tp, "pipeline": job.pp, "context": job.cp, "data": job.dp}
    split = " x ".join(f"{name} {size:,}" for name, size in sizes.items() if size > 1)
    recompute = job.training.recompute_granularity
    parts = [
        split or "one device",
        job.ep > 1 and f"expert {job.ep}",
        chunks > 1 and f"{chunks} virtual stages",
        f"micro batch {job.training.micro_batch_size}",
        recompute and f"{recompute} recompute",
        job.sequence_shards > 1 and "sequence parallel",
        job.layout.use_distributed_optimizer and "distributed optimizer",
    ]
    return ", ".join(part for part in parts if part)


def _evidence(grade: Any) -> str:
    return f"{grade}: {EVIDENCE_IN_WORDS[grade]}"


def _verdict(found: Estimate) -> str:
    need, budget = found.fullest.device_mib, found.cluster.budget_mib
    needs = f"it needs {format_mib(need)} of {format_mib(budget)} on its fullest device"
    return {
        "fits": f"fits: {needs}, with {format_mib(budget - need)} to spare",
        "tight": f"tight: {needs}, and that may be out by {format_mib(found.error_mib)}",
        "too-big": f"too-big: {needs}, {format_mib(need - budget)} too much",
        "unknown": f"unknown: without the flags that are not modelled, {needs}",
    }[found.verdict]


def _ranking(plan: Plan) -> str:
    header = ("", "Parameters", "Layers", "Hidden", "Heads", "Memory", "Tokens/s", "MFU", "Days")
    rows = [
        (
            str(rank),
            format_count(found.parameters),
            str(found.job.model.num_layers),
            f"{found.job.model.hidden_size:,}",
            str(found.job.model.num_attention_heads),
            format_mib(found.fullest.device_mib),
            format_count(found.tokens_per_second),
            f"{found.utilisation:.0%}",
            _figure(found.days()),
        )
        for rank, found in enumerate(plan.candidates, 1)
    ]
    first, *others = text.table([header, *rows])
    lines = [first]
    for line, found in zip(others, plan.candidates, strict=True):
        lines += [line, text.paragraph(layout_in_words(found.job), "     ")]
    legend = (
        f"MFU is model FLOPs utilisation. Days are for {TOKENS_PER_PARAMETER} tokens a parameter."
    )
    return "\n".join([*lines, "", text.paragraph(legend)])


def _figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 10 else f"{value:.1f}" if value >= 1 else f"{value:.2g}"


def _stages(found: Estimate) -> str:
    """Of a long pipeline: its ends and its fullest stage."""
    stages = found.stages
    if len(stages) == 1:
        return ""
    ends = {0, 1, stages.index(found.fullest), len(stages) - 1}
    header = ("Stage", "Layers", "Parameters", "At rest", "Peak", "In all", "Peaks at")
    rows = [
        (
            str(index),
            str(stage.layers),
            format_count(stage.parameters),
            *map(format_mib, (stage.resident_mib, stage.peak_allocated_mib, stage.device_mib)),
            stage.peak_moment,
        )
        for index, stage in enumerate(stages)
        if len(stages) <= MOST_STAGES or index in ends
    ]
    return "\n".join(text.table([header, *rows], left=(0, 6)))


def _memory(found: Estimate, whose: str = "") -> str:
    """The fullest device at its peak, largest part first."""
    stage = found.fullest
    parts = sorted(stage.parts_mib.items(), key=lambda part: -part[1])
    if len(parts) > MOST_PARTS:
        rest = parts[MOST_PARTS - 1 :]
        parts[MOST_PARTS - 1 :] = [(f"{len(rest)} smaller parts", sum(size for _, size in rest))]
    rows = [
        (
            f"  {name[:38]}",
            format_mib(size),
            f"{size / stage.device_mib:.0%}",
            "#" * round(BAR_WIDTH * size / stage.device_mib),
        )
        for name, size in parts
    ]
    rows.append(("  in all", format_mib(stage.device_mib), "", ""))
    where = f"stage {found.stages.index(stage)}" if len(found.stages) > 1 else "a device"
    title = f"{whose}{'m' if whose else 'M'}emory of {where} at its peak ({stage.peak_moment})"
    return "\n".join([text.heading(title), *text.table(rows, left=(0, 3))])


def _warnings(found: Estimate) -> list[str]:
    labelled = [("Warning", line) for line in found.warnings]
    return [text.facts(labelled + [("Note", line) for line in found.notes])]


def _next_step(question: Question, found: Estimate) -> str:
    options = question.budget.options()
    options += ["--family", found.job.family] * (found.job.family != "gpt")
    options += ["--stack", found.job.stack] * (found.job.stack != "megatron-core")
    if found.verdict == "too-big":
        return "Next, find what does fit:\n" + text.command(["plan", *options])
    if found.evidence == "traced":
        return "Next, prove it with real training and a checkpoint:\n  sweep init"
    words = ["plan", "check", *options, "--trace", "--", *flags.to_args(found.job)]
    return "Next, run Megatron's own code on it, with no GPU:\n" + text.command(words)
