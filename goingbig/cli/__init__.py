"""The `plan` and `sweep` command lines."""
