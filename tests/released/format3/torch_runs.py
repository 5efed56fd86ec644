"""The pinned runs of `textmix.torch.Dataset`. Add to them, but change none."""

import contextlib
import itertools

import torch

import textmix.torch
from tests.released.format3 import playing, runs
from tests.released.format3.playing import Run

FINITE = {"num_epochs": 1, "batch_size": 32}
# An event is a loop that takes at most so many batches. One of 99 reaches the end of a finite run.
RUNS = {
    "torch_endless": Run(runs.WEB),
    "torch_on_hosts": Run(runs.mixture(runs.THREE), hosts=2),
    "torch_at_the_end_of_a_loop": Run(runs.WEB, FINITE, [99], [99, 3]),
    "torch_in_the_second_loop": Run(runs.WEB, FINITE, [99, 4], [99, 99], hosts=2),
    "torch_cache_in_the_second_loop": Run(runs.SHARDED, FINITE | runs.CACHED, [99, 4], [99, 3], 2),
    "torch_with_a_group": Run(runs.WEB, {"lanes": 2}),
}


@contextlib.contextmanager
def datasets(name, store):
    with contextlib.ExitStack() as stack:
        group = None
        if name == "torch_with_a_group":
            rendezvous = torch.distributed.HashStore()
            torch.distributed.init_process_group("gloo", store=rendezvous, rank=0, world_size=1)
            stack.callback(torch.distributed.destroy_process_group)
            group = torch.distributed.group.WORLD
        player = stack.enter_context(playing.Player(RUNS[name], store, RUNS[name].provider))
        yield [textmix.torch.Dataset(loader, group=group) for loader in player.loaders]


def loops(hosts, counts):
    digests = []
    for count, dataset in itertools.product(counts, hosts):
        digests += map(playing.digest, itertools.islice(dataset, count))
    return digests


def from_the_start(name, store):
    """Returns what a new run gives, and each host's `state_dict` after its history."""
    with datasets(name, store) as hosts:
        digests = loops(hosts, RUNS[name].history)
        states = [dataset.state_dict() for dataset in hosts]
        digests += loops(hosts, RUNS[name].future)
    return {"batches": playing.summary(digests)}, states


def from_its_states(name, store, states):
    with datasets(name, store) as hosts:
        for dataset, state in zip(hosts, states, strict=True):
            dataset.load_state_dict(state)
        return {"batches": playing.summary(loops(hosts, RUNS[name].future))}
