"""Where a trial runs."""

from launch.executors.base import Executor, State, run_to_end
from launch.executors.config import ExecutorConfig, LocalConfig

__all__ = ["Executor", "ExecutorConfig", "LocalConfig", "State", "make_executor", "run_to_end"]


def make_executor(config: ExecutorConfig | None = None) -> Executor:
    """The executor that a sweep file asks for. Its module, and its SDK, load only now."""
    from launch.executors.local import LocalExecutor

    config = config or LocalConfig()
    assert config.kind == "local"
    return LocalExecutor(config)
