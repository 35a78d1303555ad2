"""A user's training script in miniature: Megatron-LM's flags, lines and checkpoint folder.

It computes nothing, so that it starts at once. `--do` makes it misbehave. As in Megatron, the first
rank prints the checkpoints and the last one the steps.
"""

import argparse
import json
import os
import signal
import socket
import sys
import time
from contextlib import suppress
from pathlib import Path

TRACKER = "latest_checkpointed_iteration.txt"
OOM = (
    "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB. GPU 0 has a total "
    "capacity of 39.39 GiB. Of the allocated memory 38.00 GiB is allocated by PyTorch"
)

parser = argparse.ArgumentParser(allow_abbrev=False)
parser.add_argument("--train-iters", type=int)
parser.add_argument("--save", type=Path)
parser.add_argument("--load", type=Path)
parser.add_argument("--do", default="")
parser.add_argument("--peak", type=float, default=12.5)
parser.add_argument("--parameters", type=int)
parser.add_argument("--wait-for", type=Path)
parser.add_argument("--echo", action="append", default=[])
parser.add_argument("--place", nargs=2, type=int)
args, _ = parser.parse_known_args()
rank, size = args.place or (
    int(os.environ.get(name, os.environ.get(f"OMPI_COMM_WORLD_{mpi}", alone)))
    for name, mpi, alone in (("RANK", "RANK", 0), ("WORLD_SIZE", "SIZE", 1))
)


def say(line, by=rank):
    if by % size == rank:
        os.write(1, f"{line}\n".encode())


def connect():
    """The second rank's line to the first. Under torchrun the port is taken, and there is none."""
    if size == 1 or "TORCHELASTIC_RUN_ID" in os.environ:
        return None
    address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    if rank == 0:
        with socket.create_server(address) as server:
            return server.accept()[0]
    while True:
        with suppress(ConnectionRefusedError):
            return socket.create_connection(address)
        time.sleep(0.1)


def barrier():
    """Like NCCL, it waits for ever for a rank that has died."""
    with suppress(OSError):
        if not peer or (peer.send(b".") and peer.recv(1)):
            return
    time.sleep(900)


def load():
    if not args.load or args.do == "start-afresh":
        return 0
    iteration = int((args.load / TRACKER).read_text())
    for shard in range(size):
        json.loads((args.load / f"iter_{iteration:07}" / f"{shard}.json").read_text())
    say(f"  successfully loaded checkpoint from {args.load} at iteration {iteration}", by=0)
    return iteration


def step(iteration):
    if iteration == 2 and rank == size - 1:
        misbehave()
    skipped = args.do == "skip" or (args.do == "skip-one" and iteration == 1)
    nan = args.do == "nan" and iteration > 1
    loss = "" if skipped or nan else f" lm loss: {10 - iteration / 10:.6E} |"
    say(
        f" [2025-01-01 10:00:00] iteration {iteration:8d}/{args.train_iters:8d} | consumed samples:"
        f" {iteration * 4:12d} | elapsed time per iteration (ms): 20.0 |{loss} loss scale: 1.0 |"
        f" number of skipped iterations: {skipped:3d} | number of nan iterations:   0 |",
        by=-1,
    )
    say(
        f"[Rank {rank}] (after {iteration} iterations) memory (MB) | allocated: 5.0 | "
        f"max allocated: {args.peak + rank} | reserved: 14.0 | max reserved: 14.0"
    )


def misbehave():
    if args.do.startswith("oom"):
        say(f"[rank{rank}]: {OOM}")
        time.sleep(900 if args.do == "oom-and-hang" else 0)
        sys.exit(1)
    if args.do == "die":
        os.kill(os.getpid(), signal.SIGKILL)
    if args.do == "hang":
        time.sleep(900)


def save(iteration):
    say(f"saving checkpoint at iteration {iteration:7d} to {args.save}", by=0)
    if args.do == "crash-saving":
        raise RuntimeError("unexpected pos 704 vs 598")
    folder = args.save / f"iter_{iteration:07}"
    folder.mkdir(parents=True, exist_ok=True)
    (folder / f"{rank}.json").write_text("[1, 2" if args.do == "tear" else "[1, 2]")
    barrier()
    if rank == 0:
        (args.save / TRACKER).write_text(str(iteration))
    barrier()
    say(f"  successfully saved checkpoint from iteration {iteration:7d} to {args.save}", by=0)


for word in args.echo:
    say(f"echo: {word}")
if args.parameters:
    line = " > number of parameters on (tensor, pipeline) model parallel rank (0, 0):"
    say(f"{line} {args.parameters}", by=0)
peer = connect()
first = load() + 1
say("[before the start of training step] datetime: 2025-01-01 10:00:00", by=0)
while args.wait_for and not args.wait_for.exists():
    args.wait_for.with_name("waiting").touch()
    time.sleep(0.1)
for iteration in range(first, args.train_iters + 1):
    step(iteration)
say(f" validation loss at iteration {args.train_iters} | lm loss value: 9.5E+00 |", by=-1)
if args.do != "no-save":
    save(args.train_iters)
