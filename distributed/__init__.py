"""Collectives, launching and datasets, in the spelling of `paddle.distributed`."""
