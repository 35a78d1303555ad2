"""A stand-in for `neuron_parallel_compile`, with scripted ranks that use its cache."""

import os
import sys

from tests.support.launching import in_every_rank

TOOL = """#!{python}
import os, pathlib, subprocess, sys
from launch.remote.stores import open_store

subprocess.run(sys.argv[1:], env=os.environ | {{"NEURON_EXTRACT_GRAPHS_ONLY": "1"}}, check=True)
if error := {error!r}:
    print(error)
else:
    open_store(os.environ["NEURON_COMPILE_CACHE_URL"]).put(pathlib.Path(__file__), "model.neff")
print("Total graphs: 1")
print("Total successful compilations:", int(not error))
print("Total failed compilations:", int(bool(error)))
"""
RANK = """
from launch.remote.stores import open_store

if "NEURON_EXTRACT_GRAPHS_ONLY" in os.environ:
    os._exit(0)
cache = os.environ["NEURON_COMPILE_CACHE_URL"]
finish(notes=[f"{'hit' if open_store(cache).versions() else 'miss'} in {cache}"])
"""


def scripted_trainium(folder, error=""):
    """The environment for it. As the real tool may, it exits with 0 when a graph has an `error`."""
    environment = in_every_rank(folder, RANK)
    tool = folder / "neuron_parallel_compile"
    tool.write_text(TOOL.format(python=sys.executable, error=error))
    tool.chmod(0o755)
    return environment | {"PATH": os.pathsep.join([str(folder), os.defpath])}
