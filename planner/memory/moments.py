"""What is alive at each moment of a run. The peak is the largest moment."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from planner import kernels, pipeline
from planner.hardware import MIB, Cluster, Device
from planner.huggingface import memory as huggingface
from planner.job import Job, Num
from planner.memory import ends, overhead
from planner.memory.attention import scores
from planner.memory.layers import Activations, activations
from planner.memory.state import State, clipping_copy, master_weight_bytes, moment_bytes, state
from planner.memory.tensors import Tensors, hidden_states, largest, total
from planner.parameters import Share, attention_matrices, mlp_matrices, share


@dataclass(frozen=True)
class Timeline:
    """One rank of one stage."""

    share: Share
    always: Tensors
    moments: dict[str, Tensors]  # added to `always`; negative for what is not yet made
    largest_block: Num  # the largest tensor that comes and goes

    @cached_property
    def lasting(self) -> Num:
        return total(self.always)

    @cached_property
    def peak(self) -> Num:
        return self.lasting + largest(map(total, self.moments.values()))


def timeline(job: Job, cluster: Cluster, stage: Num) -> Timeline:
    mine = share(job, stage)
    if job.stack == "transformers":
        return _of_hugging_face(job, cluster, mine)
    held, layers = state(job, mine), activations(job, cluster.device, stage, mine)
    training = _training(job, stage, mine, layers)
    resting = _resting(job, mine, layers)
    moments = {"build": _building(job, mine, held)}
    moments |= {name: held.training | tensors for name, tensors in training.items()}
    moments |= {name: held.resting | tensors for name, tensors in resting.items()}
    moments["load"] = _loading(job, mine)
    always = held.always | {
        "library workspaces": overhead.workspace_mib(job, cluster) * MIB,
        "reused buffers": _reused_buffers(job, cluster.device, mine),
    }
    return Timeline(mine, always, moments, _largest_block(job, cluster.device, mine))


def _of_hugging_face(job: Job, cluster: Cluster, mine: Share) -> Timeline:
    workspaces = {"library workspaces": overhead.workspace_mib(job, cluster) * MIB}
    # The one stage is an axis too.
    always = {name: mine.first * size for name, size in huggingface.lasting(job).items()}
    moments, block = huggingface.moments(job), huggingface.largest_block(job)
    return Timeline(mine, always | workspaces, moments, block)


def _building(job: Job, mine: Share, held: State) -> Tensors:
    """The distributed optimizer moves the weights into buffers, and so briefly has them twice.

    It takes one chunk at a time, and its experts apart from the rest.
    """
    moved = 0
    if job.layout.use_distributed_optimizer and job.stack == "megatron-core":
        most = np.maximum(mine.in_experts, mine.parameters - mine.in_experts)
        moved = most * job.element_bytes / pipeline.virtual_stages(job)
    to_come = {name: -held.always[name] for name in ("master weights", "optimizer moments")}
    return to_come | {"weights": moved}


def _training(job: Job, stage: Num, mine: Share, layers: Activations) -> dict[str, Tensors]:
    first, last, size = mine.first, mine.last, job.element_bytes
    stream, logits = hidden_states(job) * size, ends.logits(job)
    passes = pipeline.chunks_in_flight(job, stage)
    beside = _beside_layers(job, mine, passes)
    head = ends.head_activations(job) + ends.earlier_losses(job)
    at_loss = {"activations": last * (layers.at_loss + beside + head)}
    at_loss["deferred gradients"] = last * ends.deferred_gradients(job)
    in_flight = layers.in_flight + beside

    # Autograd holds a tied output matrix's gradient until the embedding's arrives, then adds them.
    table = ends.embedding_gradient(job)
    output = 0 if ends.keeps_output_gradient(job) else table
    tied = (first & last) * (not job.model.untie_embeddings_and_output_weights)
    moments = {
        "loss": at_loss | {"logits": last * logits * ends.loss_bytes(job)[0]},
        "output backward": at_loss
        | {
            "logits": last * logits * size,
            "weight gradients": last * (output + stream * job.sequence_shards),
        },
        "layer backward": {
            "activations": in_flight,
            "layer working set": layers.backward,
            "weight gradients": tied * output,
        },
        "embedding backward": {
            "activations": first
            * (in_flight - _passes_done(job, passes) * layers.one_pass + stream),
            "weight gradients": first * table + tied * (output + table),
        },
    }
    if not kernels.has_gradient_buffer(job):
        for name, size in _gradients_to_come(job, mine, layers, passes).items():
            moments[name]["gradients"] = -size
    return moments


def _passes_done(job: Job, passes: Num) -> Num:
    """How many fewer than `passes` are in flight when the first backward pass meets the embedding.

    Interleaved, the later chunks go first, and a short step has nothing to put in their place.
    """
    chunks = pipeline.virtual_stages(job)
    left = job.microbatches * chunks - (chunks - 1) * pipeline.group_size(job)
    return 1 + np.maximum(passes - left, 0)


def _beside_layers(job: Job, mine: Share, passes: Num) -> Num:
    """What micro-batches in flight hold outside the layers."""
    states = hidden_states(job)
    held = ends.attention_mask(job) * (mine.first | mine.last)
    if job.model.hidden_dropout:
        held = held + mine.first * pipeline.passes_through(job, 0, passes) * states
    spent = _spent_inputs(job, mine, np.minimum(pipeline.virtual_stages(job), 2))
    held = held + (job.microbatches > 1) * spent
    if job.stack == "megatron-lm-2021":  # later stacks free a stage's output once it is sent
        held = held + np.logical_not(mine.last) * passes * states * job.element_bytes
    return held


def _spent_inputs(job: Job, mine: Share, chunks: Num) -> Num:
    """A chunk's last input from the stage before, and its gradient, outlive their micro-batch."""
    return (chunks - mine.first) * hidden_states(job) * (2 * job.element_bytes)


def _gradients_to_come(job: Job, mine: Share, layers: Activations, passes: Num) -> dict[str, Num]:
    """By moment. With no buffer, gradients come into being during a step's first backward pass.

    So all of them meet all micro-batches in flight only if one more micro-batch follows.
    """
    gradients, alone = mine.parameters * job.element_bytes, job.microbatches == 1
    drained = job.microbatches * pipeline.virtual_stages(job) <= passes
    return {
        "loss": alone * gradients,
        "output backward": alone * gradients,
        "layer backward": drained * np.minimum(layers.one_pass, gradients),
        "embedding backward": drained * mine.first * ends.embedding_gradient(job),
    }


def _resting(job: Job, mine: Share, layers: Activations) -> dict[str, Tensors]:
    """Evaluation and saving follow an optimizer step, so they come on top of what it left."""
    loss = mine.last * (
        ends.logits(job) * ends.loss_bytes(job)[0] + hidden_states(job) * job.element_bytes
    )
    mask = ends.attention_mask(job) * (mine.first | mine.last)
    spent = {"activations": _spent_inputs(job, mine, pipeline.virtual_stages(job))}
    return {
        "optimizer step": spent | {"clipped gradient": clipping_copy(job, mine)},
        "evaluation": {"activations": np.maximum(layers.forward_only, loss) + mask},
        "save": spent,  # tensors go straight to the host
    }


def _loading(job: Job, mine: Share) -> Tensors:
    """A checkpoint is read in place, but SwiGLU's first matrix is stored as two and joined."""
    if not job.model.swiglu or job.legacy_layers:
        return {}
    up, _ = mlp_matrices(job, job.ffn_size / job.tp)
    joined = mine.dense_layers * up.weights + mine.in_experts * 2 / 3
    optimizer = (
        0 if job.layout.use_distributed_optimizer else master_weight_bytes(job) + moment_bytes(job)
    )
    return {"joined shards": joined * (job.element_bytes + optimizer)}


def _reused_buffers(job: Job, device: Device, mine: Share) -> Num:
    """Scratch space that is allocated once and never freed."""
    size, shards = job.element_bytes, job.sequence_shards
    scratch = 0
    if job.stack != "megatron-lm-2021":
        # One buffer serves local attention's scores and Megatron's own sequence gathers.
        gathers = mine.last if job.transformer_engine else True
        scratch = (gathers & (shards > 1)) * hidden_states(job) * shards * size
        if kernels.attention(job, device) == "local":
            scratch = np.maximum(scratch, scores(job) * size)
    if not ends.keeps_output_gradient(job):
        return scratch
    # The Engine hands autograd a dummy in place of each weight gradient: one for each shape.
    dummies = sum(matrix.weights for matrix in attention_matrices(job, job.tp))
    mlps = [(mine.dense_layers > 0, job.ffn_size / job.tp)]
    if job.model.num_experts:
        shared = (job.model.moe_shared_expert_intermediate_size or 0) / job.tp
        mlps += [
            (mine.expert_layers > 0, width)
            for width in (job.expert_ffn_size / job.expert_tp, shared)
        ]
    for present, width in mlps:
        dummies = dummies + present * sum(matrix.weights for matrix in mlp_matrices(job, width))
    return scratch + dummies * size + mine.last * ends.embedding_gradient(job)


def _largest_block(job: Job, device: Device, mine: Share) -> Num:
    size = job.element_bytes
    blocks = [
        mine.last * ends.logits(job) * ends.loss_bytes(job)[1],
        mine.first * ends.embedding_gradient(job),
        job.tokens_per_microbatch * job.ffn_size / job.tp * (size * (1 + job.model.swiglu)),
    ]
    if kernels.stores_scores(job, device):
        blocks.append(scores(job) * size)
    if not kernels.has_gradient_buffer(job):  # all gradients are flattened for the all-reduce
        blocks.append(mine.parameters * size)
    return largest(blocks)
