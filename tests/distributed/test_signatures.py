"""Each call that `pirkit.distributed` shares with Paddle takes Paddle's parameters, in its order, with its defaults."""

import inspect
from inspect import Parameter

import paddle.distributed
import paddle.distributed.cloud_utils
import paddle.distributed.collective
import pirkit.distributed as dist

NAMESPACES = [
    (dist, paddle.distributed),
    (dist, paddle.distributed.sharding),
    (dist, paddle.distributed.fleet),
    (dist, paddle.distributed.collective),
    (dist, paddle.distributed.auto_parallel.api),
    (dist.stream, paddle.distributed.stream),
    (dist.cloud_utils, paddle.distributed.cloud_utils),
]
EXCEPTIONS = {
    "Group.__init__",  # users get a group from new_group
    "new_group(timeout)",  # by default the job's, which is by default Paddle's 30 minutes
}


def shared_functions():
    for ours, theirs in NAMESPACES:
        for name in ours.__all__:
            own, peer = getattr(ours, name), getattr(theirs, name, None)
            if inspect.isfunction(peer):
                yield name, own, peer
            elif inspect.isclass(peer):
                for member, method in inspect.getmembers(peer, inspect.isfunction):
                    is_public = member == "__init__" or not member.startswith("_")
                    if is_public and inspect.isfunction(getattr(own, member, None)):
                        yield f"{name}.{member}", getattr(own, member), method


def differences(name, own, peer):
    ours = inspect.signature(own).parameters
    for position, theirs in enumerate(inspect.signature(peer).parameters.values()):
        if theirs.kind in (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD):
            continue
        is_in_place = list(ours)[position : position + 1] == [theirs.name]
        if not is_in_place or theirs.default not in (Parameter.empty, ours[theirs.name].default):
            yield f"{name}({theirs.name})"


def test_every_shared_function_takes_paddles_parameters():
    shared = [entry for entry in shared_functions() if entry[0] not in EXCEPTIONS]
    assert len(shared) > 80
    assert {found for entry in shared for found in differences(*entry)} - EXCEPTIONS == set()


def test_stream_has_all_of_paddles_calls():
    assert set(dist.stream.__all__) == set(paddle.distributed.stream.__all__)
