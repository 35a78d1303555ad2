"""Requests on the `transformers` stack, as a sweep would make them."""

from launch.data import finetune_settings
from tests.support.launching import tiny_request

STACK = {"stack": "transformers"}


def finetune_request(options=(), args="", gpus=2, settings=(), **fields):
    options = dict(options)
    settings = (
        STACK
        | finetune_settings(options, {})
        | {"family": "bert", "other_args": tuple(args.split()), "seq_length": 16}
        | dict(settings)
    )
    return tiny_request(gpus, settings=settings, workload="finetune", options=options, **fields)


def data_request(family, *words, settings=(), **fields):
    """Pretraining on `--data-path WORDS`."""
    own = {"family": family, "other_args": ("--data-path", *map(str, words))}
    return tiny_request(settings=own | dict(settings), workload=family, **fields)
