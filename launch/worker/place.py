"""Which rank this process is, by whatever started it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from planner.job import Job

# The variables for the rank, the number of ranks, and the rank within the node. The launcher
# nearest to the process comes first: torchrun may run under mpirun, and either under Slurm.
LAUNCHERS = (
    ("RANK", "WORLD_SIZE", "LOCAL_RANK"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK"),
    ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID"),
    ("SLURM_PROCID", "SLURM_NTASKS", "SLURM_LOCALID"),
)


@dataclass(frozen=True)
class Place:
    rank: int = 0
    size: int = 1
    local_rank: int = 0

    def stage(self, job: Job) -> int:
        """Megatron numbers ranks with the pipeline outermost."""
        return self.rank * job.pp // self.size

    @classmethod
    def from_environment(cls, environment: Mapping[str, str]) -> Place:
        for rank, size, local_rank in LAUNCHERS:
            if rank in environment and size in environment:
                local = int(environment.get(local_rank, 0))
                return cls(int(environment[rank]), int(environment[size]), local)
        return cls()
