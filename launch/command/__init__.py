"""`workload: command`: a user's own training, with the job's flags filled in."""

from launch.command.template import check

__all__ = ["check"]
