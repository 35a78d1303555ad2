"""Megatron-LM's lines, in their old wordings and in the newest."""

import pytest

from launch.diagnosis.megatron import KEPT_ITERATIONS, Follower

OLD = b"""
 > number of parameters on (tensor, pipeline) model parallel rank (0, 1): 354871296
 iteration        1/       3 | consumed samples:  8 | elapsed time per iteration (ms): 901.5 | \
loss scale: 1024.0 | number of skipped iterations:   1 | number of nan iterations:   0 |
 iteration        2/       3 | consumed samples: 16 | elapsed time per iteration (ms): 310.0 | \
lm loss: 1.096E+01 | number of skipped iterations:   0 | number of nan iterations:   0 |
[Rank 1] (after 2 iterations) memory (MB) | allocated: 6768.6 | max allocated: 7811.25 \
| reserved: 8000.0 | max reserved: 8200.0
 validation loss at iteration 2 | lm loss value: 1.05E+01 | lm loss PPL: 3.6E+04 |
saving checkpoint at iteration       2 to /c
"""
NEW = b"""
 > number of parameters on (tensor, gtp_weight_remat, pipeline) model parallel rank (0, 0, 1): \
354871296
 [2026-01-05 10:00:00.5] iteration        1/       3 | consumed samples:  8/  24 (33.33%) | \
elapsed time per iteration (ms): 901.5 | number of skipped iterations:   1 |
\x1b[0m\xff [2026-01-05 10:00:01.5] iteration        2/       3 | elapsed time per iteration (ms): \
310.0 | lm loss: 1.096E+01 | number of skipped iterations:   0 | number of nan iterations:   0 |\r
[Rank 1] (after 2 iterations) memory (MB) | allocated: 6768.60 | max allocated: 7811.25 \
| reserved: 8000.00 | max reserved: 8200.00 | total device memory used: 9000.00
 validation loss at iteration 2 on validation set | lm loss value: 1.05E+01 |
[2026-01-05 10:00:02.5] saving checkpoint at iteration       2 to /c in torch_dist format
"""


def follow(output, **options):
    follower = Follower(**options)
    follower.read(output)
    return follower.progress


@pytest.mark.parametrize("output", [OLD, NEW, OLD + OLD], ids=["old", "new", "echoed"])
def test_a_run(output):
    seen = follow(output)
    assert (seen.applied_steps, seen.skipped_steps, seen.not_finite) == (1, 1, "")
    assert (seen.iterations[-1].loss, seen.iterations[-1].step_ms) == (10.96, 310)
    assert (seen.parameters, seen.eval_loss, seen.phase) == ({1: 354871296}, 10.5, "save")
    assert (seen.peak_allocated_mib, seen.peak_reserved_mib) == ({1: {"train": 7811.25}}, {1: 8200})


def test_a_resumed_run_counts_only_its_own_steps():
    loaded = b"  successfully loaded checkpoint from /c [ t 1/1, p 1/1 ] at iteration 30\n"
    seen = follow(loaded + b" iteration 31/ 32 | lm loss: 2.0E+00 |", resuming=True)
    assert (seen.loaded, seen.applied_steps, seen.phase) == (30, 1, "resume")


def test_a_long_run_is_counted_but_not_kept():
    seen = follow(b"".join(b" iteration %d/ 9000 |\n" % n for n in range(2, 2400, 2)))
    assert (seen.applied_steps, len(seen.iterations)) == (2398, KEPT_ITERATIONS)


@pytest.mark.parametrize("words", [b"lm loss: NAN |", b"number of nan iterations:   1 |"])
def test_a_loss_that_is_not_finite(words):
    assert follow(b" iteration 1/ 3 | " + words).not_finite
