"""How fast the planner is. Run `python -m benchmarks.speed`; docs/speed.md has the method."""
