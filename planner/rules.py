"""What Megatron accepts, from its `validate_args`, `TransformerConfig`, layers and schedules.

A rule is whether it holds, for one job or an array of them, and what to say if it does not.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator

import numpy as np

from planner import pipeline
from planner.errors import InputError
from planner.flags import BY_FIELD
from planner.job import Job, Num
from planner.patterns import MOST_LAYERS, expert_pattern, layout_chunks

Rule = tuple[Num, str | Callable[[], str]]

RECOMPUTE_MODULES = (
    "core_attn",
    "moe_act",
    "layernorm",
    "mla_up_proj",
    "mlp",
    "moe",
    "shared_experts",
)
MOST_PARAMETERS = 1e15
"""Counts are 64-bit integers; this keeps every product of sizes inside them."""

_MAY_BE_ZERO = ("wgrad_deferral_limit", "mtp_num_layers", "num_experts", "recompute_num_layers")
_SIZES = [name for name, flag in BY_FIELD.items() if flag.type is int and name not in _MAY_BE_ZERO]


def check(job: Job) -> None:
    """Raise an InputError for the first rule that one job breaks."""
    for holds, message in _rules(job):
        if not holds:
            raise InputError(message() if callable(message) else message)


def valid(job: Job) -> Num:
    """Whether the job keeps every rule; a mask for a job of arrays."""
    mask = np.True_
    for holds, _ in _rules(job):
        if np.ndim(holds) > 0:
            mask = mask & holds
        elif not holds:
            return mask & False  # later rules may rely on this one
    return mask


def _rules(job: Job) -> Iterator[Rule]:
    for rules in (_sizes, _model, _parallelism, _pipeline, _experts, _recompute, _kernels, _state):
        yield from rules(job)


def _needs(given: Num, needed: Num, flag: str, what: str) -> Rule:
    return np.logical_or(
        np.logical_not(given), needed
    ), f"{flag} needs {what}. Add that, or drop it."


def _divides(part: Num, whole: Num, part_name: str, whole_name: str, fix: str) -> Rule:
    """`fix` is the flag behind `whole`, to suggest the nearest values that would do."""

    def message() -> str:
        below = whole // part * part
        nearest = " or ".join(str(value) for value in (below, below + part) if value)
        return (
            f"{whole_name} {whole} is not divisible by {part_name} {part}. "
            f"Try {fix} {nearest}, or change {part_name}."
        )

    return whole % part == 0, message


def _flag_divides(part: Num, whole: Num, part_flag: str, whole_flag: str) -> Rule:
    return _divides(part, whole, f"--{part_flag}", f"--{whole_flag}", f"--{whole_flag}")


def _sizes(job: Job) -> Iterator[Rule]:
    settings, model = job.settings(), job.model
    yield job.gpus >= 1, "A job needs at least one device. Set --gpus to 1 or more."
    for name in _SIZES:
        if settings[name] is not None:
            yield settings[name] >= 1, f"--{BY_FIELD[name].name} must be at least 1."
    yield model.num_layers <= MOST_LAYERS, f"--num-layers is limited to {MOST_LAYERS:,}. Use fewer."
    yield job.pp <= MOST_LAYERS, f"--pipeline-model-parallel-size is limited to {MOST_LAYERS:,}."
    experts = 1.0 * job.expert_ffn_size * (model.num_experts or 0)
    widths = 4.0 * model.num_attention_heads * job.head_size + 3.0 * job.ffn_size + 3 * experts
    rough = model.hidden_size * (model.num_layers * widths + job.vocabulary + job.positions)
    yield (
        rough <= MOST_PARAMETERS,
        "The model is past the limit of 10^15 parameters. Check its sizes.",
    )
    for name in ("attention_dropout", "hidden_dropout", "optimizer_offload_fraction"):
        yield settings[name] <= 1, f"--{BY_FIELD[name].name} must be between 0 and 1."


def _model(job: Job) -> Iterator[Rule]:
    model, heads = job.model, job.model.num_attention_heads
    if model.kv_channels is None:
        yield _flag_divides(heads, model.hidden_size, "num-attention-heads", "hidden-size")
    yield _flag_divides(job.query_groups, heads, "num-query-groups", "num-attention-heads")
    yield job.ffn_size >= 1, "--hidden-size is too small for --swiglu. Set --ffn-hidden-size."
    yield not (model.swiglu and model.squared_relu), "Use --swiglu or --squared-relu, not both."
    rotary = model.position_embedding_type in ("rope", "yarn")
    if model.position_embedding_type == "learned_absolute":
        yield (
            job.positions >= job.training.seq_length,
            lambda: (
                f"--seq-length {job.training.seq_length} is longer than --max-position-embeddings "
                f"{job.positions}. Raise the second, or shorten the first."
            ),
        )
    yield _needs(
        model.mtp_num_layers,
        rotary or model.position_embedding_type == "none",
        "--mtp-num-layers",
        "--position-embedding-type rope",
    )
    if model.multi_latent_attention:
        yield (
            not model.group_query_attention,
            "Use --multi-latent-attention or --group-query-attention, not both.",
        )
        yield (
            not model.attention_output_gate,
            "Use --multi-latent-attention or --attention-output-gate, not both.",
        )
    if job.family == "bert":
        only_gpt = model.num_experts or model.multi_latent_attention or model.mtp_num_layers
        yield (
            not only_gpt,
            "Megatron's BERT has no experts, latent attention or multi-token prediction. Use --family gpt.",
        )


def _parallelism(job: Job) -> Iterator[Rule]:
    layout, training, tp = job.layout, job.training, job.tp
    yield _flag_divides(
        tp, job.model.num_attention_heads, "tensor-model-parallel-size", "num-attention-heads"
    )
    yield (
        job.gpus % (tp * job.pp * job.cp) == 0,
        lambda: (
            f"tensor {tp} x pipeline {job.pp} x context {job.cp} = {tp * job.pp * job.cp} does not "
            f"divide {job.gpus} GPUs. Change a parallel size, or use a multiple of "
            f"{tp * job.pp * job.cp} GPUs."
        ),
    )
    if job.model.group_query_attention:
        groups = job.query_groups
        yield (
            (groups % tp == 0) | (tp % groups == 0),
            lambda: (
                f"--num-query-groups {groups} is neither a multiple nor a divisor of "
                f"--tensor-model-parallel-size {tp}. Change one of them."
            ),
        )
    yield _flag_divides(tp, job.ffn_size, "tensor-model-parallel-size", "ffn-hidden-size")
    yield _divides(
        training.micro_batch_size * job.dp,
        job.global_batch,
        "micro batch x data parallel size",
        "--global-batch-size",
        "--global-batch-size",
    )
    shards = np.where(job.cp > 1, 2 * job.cp, 1)
    yield _divides(
        shards,
        training.seq_length,
        "twice the context parallel size",
        "--seq-length",
        "--seq-length",
    )
    yield _divides(
        job.sequence_shards * job.cp,
        training.seq_length,
        "the sequence and context parallel size",
        "--seq-length",
        "--seq-length",
    )
    yield _needs(
        job.cp > 1,
        job.transformer_engine and job.family == "gpt",
        "--context-parallel-size",
        "GPT with --transformer-impl transformer_engine",
    )
    yield _needs(
        layout.tp_comm_overlap,
        job.sequence_shards > 1,
        "--tp-comm-overlap",
        "--sequence-parallel and a tensor size above 1",
    )
    levels = layout.hierarchical_context_parallel_sizes
    yield _needs(
        layout.cp_comm_type == "a2a+p2p",
        bool(levels),
        "--cp-comm-type a2a+p2p",
        "--hierarchical-context-parallel-sizes",
    )
    if levels:
        yield (
            job.cp == math.prod(levels),
            "--hierarchical-context-parallel-sizes must multiply to --context-parallel-size.",
        )


def _pipeline(job: Job) -> Iterator[Rule]:
    layout, pp = job.layout, job.pp
    per_chunk, explicit = (
        layout.num_layers_per_virtual_pipeline_stage,
        layout.pipeline_model_parallel_layout,
    )
    ends = pipeline.uneven_ends(job)
    counted = (
        layout.account_for_embedding_in_pipeline_split or layout.account_for_loss_in_pipeline_split
    )
    ways = (per_chunk, layout.num_virtual_stages_per_pipeline_rank, explicit)
    yield (
        sum(way is not None for way in ways) <= 1,
        (
            "Use only one of --num-layers-per-virtual-pipeline-stage, "
            "--num-virtual-stages-per-pipeline-rank and --pipeline-model-parallel-layout."
        ),
    )
    yield (
        bool(ends) + counted + bool(explicit) <= 1,
        (
            "Use only one of --decoder-first/last-pipeline-num-layers, "
            "--account-for-embedding/loss-in-pipeline-split and --pipeline-model-parallel-layout."
        ),
    )
    if explicit:
        yield from _explicit_layout(job, layout_chunks(explicit))
    elif ends:
        yield (
            per_chunk is None,
            "Uneven stages are interleaved with --num-virtual-stages-per-pipeline-rank, not by layers.",
        )
        yield from _uneven_stages(job, ends)
    else:
        slots, name = pipeline.slots(job), "--num-layers" + " with the embedding and loss" * counted
        yield _divides(pp, slots, "--pipeline-model-parallel-size", name, "a count of")
        if per_chunk is not None:
            yield _divides(
                pp * per_chunk, slots, "pipeline size x layers a virtual stage", name, "a count of"
            )
        yield _divides(
            pp * pipeline.virtual_stages(job),
            slots,
            "pipeline size x virtual stages",
            name,
            "a count of",
        )
    yield from _interleaving(job)


def _explicit_layout(job: Job, chunks: tuple[str, ...]) -> Iterator[Rule]:
    letters = "".join(chunks)
    yield _divides(
        job.pp,
        len(chunks),
        "--pipeline-model-parallel-size",
        "The layout's stage count",
        "a count of",
    )
    for letter, count, flag in (
        ("t", job.model.num_layers, "--num-layers"),
        ("m", job.model.mtp_num_layers or 0, "--mtp-num-layers"),
    ):
        found = letters.count(letter)
        yield (
            found == count,
            f"--pipeline-model-parallel-layout has {found} of '{letter}'. Make that equal {flag}.",
        )


def _uneven_stages(job: Job, ends: list[Num]) -> Iterator[Rule]:
    layers, stages = job.model.num_layers - sum(ends), job.pp - len(ends)
    yield (
        np.where(
            stages > 0,
            (layers > 0) & (layers % np.maximum(stages, 1) == 0),
            (stages == 0) & (layers == 0),
        ),
        lambda: (
            f"The first and last stages leave {layers} layers for {stages} other stages, which must "
            "share them equally. Change --decoder-first-pipeline-num-layers or "
            "--decoder-last-pipeline-num-layers."
        ),
    )
    for count in (*ends, layers // np.maximum(stages, 1)):
        yield _divides(
            pipeline.virtual_stages(job),
            count,
            "the virtual stages",
            "A stage's layer count",
            "a count of",
        )


def _interleaving(job: Job) -> Iterator[Rule]:
    plain = pipeline.virtual_stages(job) == 1
    if np.all(plain):
        return
    group, count = pipeline.group_size(job), job.microbatches
    yield plain | (job.pp > 1), "Interleaving needs a --pipeline-model-parallel-size above 1."
    if "--no-overlap-p2p-communication" in job.other_args:
        yield (
            plain | (job.pp > 2),
            "Interleaving 2 stages needs overlap. Drop --no-overlap-p2p-communication.",
        )
    yield (
        plain | (group >= job.pp),
        "--microbatch-group-size-per-virtual-pipeline-stage must be at least the pipeline size.",
    )
    yield (
        plain | ((count >= group) & ((count % group == 0) | (count % group >= job.pp))),
        lambda: (
            f"Interleaving takes micro-batches in groups of {group}, but a step has {count}. Make "
            f"--global-batch-size a multiple of {group * job.training.micro_batch_size * job.dp}."
        ),
    )


def _experts(job: Job) -> Iterator[Rule]:
    model, training = job.model, job.training
    yield _needs(
        job.ep > 1, bool(model.num_experts), "--expert-model-parallel-size", "--num-experts"
    )
    yield _needs(
        model.moe_ffn_hidden_size is not None,
        bool(model.num_experts),
        "--moe-ffn-hidden-size",
        "--num-experts",
    )
    if not model.num_experts:
        return
    yield _flag_divides(job.ep, model.num_experts, "expert-model-parallel-size", "num-experts")
    yield (
        model.moe_router_topk <= model.num_experts,
        "--moe-router-topk cannot exceed --num-experts. Lower it.",
    )
    yield _divides(
        job.expert_tp * job.ep * job.pp,
        job.gpus,
        "expert tensor x expert x pipeline size",
        "The GPU count",
        "--gpus",
    )
    yield _flag_divides(
        job.expert_tp, job.expert_ffn_size, "expert-tensor-parallel-size", "moe-ffn-hidden-size"
    )
    if shared := model.moe_shared_expert_intermediate_size:
        yield _flag_divides(
            job.tp, shared, "tensor-model-parallel-size", "moe-shared-expert-intermediate-size"
        )
    yield _needs(
        job.tp > 1,
        job.layout.sequence_parallel,
        "Tensor parallelism with experts",
        "--sequence-parallel",
    )
    pattern = expert_pattern(model.moe_layer_freq)
    if not isinstance(pattern, int):
        yield (
            len(pattern) == model.num_layers,
            f"--moe-layer-freq lists {len(pattern)} layers. Make that equal --num-layers.",
        )
    yield _needs(
        training.moe_pad_expert_input_to_capacity,
        training.moe_expert_capacity_factor is not None,
        "--moe-pad-expert-input-to-capacity",
        "--moe-expert-capacity-factor",
    )


def _recompute(job: Job) -> Iterator[Rule]:
    training, modules = job.training, job.recomputed_modules
    full = training.recompute_granularity == "full"
    if training.recompute_granularity == "selective":
        plain = training.recompute_method is None and training.recompute_num_layers is None
        yield (
            plain,
            "Selective recompute takes no --recompute-method or --recompute-num-layers. Drop them.",
        )
    if full and training.recompute_method != "block" and training.recompute_num_layers is not None:
        yield training.recompute_num_layers >= 1, "--recompute-num-layers must be at least 1."
    for module in modules:
        yield (
            module in RECOMPUTE_MODULES,
            f"--recompute-modules cannot be {module!r}. Use any of: {', '.join(RECOMPUTE_MODULES)}.",
        )
    yield _needs(
        "moe_act" in modules, training.moe_grouped_gemm, "Recomputing moe_act", "--moe-grouped-gemm"
    )
    yield _needs(
        "mla_up_proj" in modules,
        job.model.multi_latent_attention,
        "Recomputing mla_up_proj",
        "--multi-latent-attention",
    )
    yield _needs(
        training.distribute_saved_activations,
        full & (job.tp > 1) & (job.sequence_shards == 1),
        "--distribute-saved-activations",
        "full recompute and a tensor size above 1, without --sequence-parallel",
    )


def _kernels(job: Job) -> Iterator[Rule]:
    training = job.training
    yield not (training.fp16 and training.bf16), "Use --fp16 or --bf16, not both."
    yield _needs(training.fp16_lm_cross_entropy, training.fp16, "--fp16-lm-cross-entropy", "--fp16")
    yield _needs(
        bool(training.fp8_format),
        job.transformer_engine,
        "--fp8-format",
        "--transformer-impl transformer_engine",
    )
    yield _needs(
        training.fp8_param_gather,
        bool(training.fp8_format) and job.layout.use_distributed_optimizer,
        "--fp8-param-gather",
        "--fp8-format and --use-distributed-optimizer",
    )
    yield _needs(
        training.attention_backend == "local",
        training.spec == "local",
        "--attention-backend local",
        "--spec local",
    )
    yield _needs(
        training.defer_embedding_wgrad_compute,
        (job.pp > 1) & training.gradient_accumulation_fusion,
        "--defer-embedding-wgrad-compute",
        "a pipeline and fused gradient accumulation",
    )


def _state(job: Job) -> Iterator[Rule]:
    layout, training = job.layout, job.training
    sharded, aware = layout.use_distributed_optimizer, training.use_precision_aware_optimizer
    yield _needs(
        layout.overlap_param_gather,
        sharded and layout.overlap_grad_reduce,
        "--overlap-param-gather",
        "--use-distributed-optimizer and --overlap-grad-reduce",
    )
    yield _needs(
        aware,
        sharded and training.optimizer == "adam",
        "--use-precision-aware-optimizer",
        "Adam and --use-distributed-optimizer",
    )
    yield _needs(
        training.optimizer_cpu_offload,
        aware,
        "--optimizer-cpu-offload",
        "--use-precision-aware-optimizer",
    )
    for name in ("main_grads_dtype", "main_params_dtype", "exp_avg_dtype", "exp_avg_sq_dtype"):
        yield _needs(
            getattr(training, name) != "fp32",
            aware,
            f"--{BY_FIELD[name].name}",
            "--use-precision-aware-optimizer",
        )
    fp32_twice = training.accumulate_allreduce_grads_in_fp32 and training.main_grads_dtype != "fp32"
    yield (
        not fp32_twice,
        "Use --accumulate-allreduce-grads-in-fp32 or --main-grads-dtype bf16, not both.",
    )
    yield _divides(
        layout.num_distributed_optimizer_instances,
        job.dp * job.cp,
        "--num-distributed-optimizer-instances",
        "The data parallel size",
        "a size of",
    )
    if job.stack == "megatron-lm-2021":
        newer = layout.sequence_parallel | sharded | (training.recompute_granularity == "selective")
        yield (
            np.logical_not(newer),
            (
                "Megatron-LM of 2021 has no sequence parallelism, selective recompute or distributed "
                "optimizer. Drop those flags, or use --stack megatron-lm-2023."
            ),
        )
