"""The estimates against published training runs. docs/accuracy.md has the results."""
