"""What the tests of the datasets run on ranks. A rank imports this module by name."""

import json

import pirkit.distributed as dist
from pirkit.dialects.errors import PirkitError


def keys(batches):
    return [batch["key"].ravel().tolist() for batch in batches]


def shuffle(dataset, files, folder):
    """Ranks 0 to 2 each load a list of files. Then ranks 1 and 2 shuffle among themselves."""
    dist.init_parallel_env()
    rank, pair = dist.get_rank(), dist.new_group([1, 2])
    dataset.set_filelist(files[rank])
    found = {"shares": []}
    for _ in range(2):
        dataset.load_into_memory()
        found["sizes"] = dataset.get_memory_data_size(), dataset.get_memory_data_size(dist)
        dataset.global_shuffle(seed=3)
        found["shares"].append(sum(keys(dataset.batches(rank, 3)), []))
    for batch in dataset:
        assert batch["tags"][batch["tags.lod"][:-1]].tolist() == batch["key"].tolist()
    found["whole"] = [len(batch) for batch in keys(dataset.batches(drop_last=True))]
    try:
        dataset.batches(rank, 4)
    except PirkitError as error:
        found["error"] = str(error)
    if pair.is_member():
        dataset.global_shuffle(pair)
        found["pair"] = sum(keys(dataset), [])
    (folder / f"{rank}.json").write_text(json.dumps(found))


def origins(dataset):
    """For each slot, the keys of the samples that its values came from."""
    found = {slot.name: [] for slot in dataset.use_var}
    for batch in dataset:
        for name, own in found.items():
            firsts = batch[f"{name}.lod"][:-1] if f"{name}.lod" in batch else slice(None)
            own += abs(batch[name][firsts]).ravel().tolist()
    return found


def mix_and_shuffle(datasets, folder):
    dist.init_parallel_env()
    dataset = datasets[dist.get_rank()]
    dataset.local_shuffle(seed=0)
    dataset.slots_shuffle(["user", "topics"], seed=1)
    dataset.global_shuffle(seed=2)
    mixed = origins(dataset)
    dataset.slots_shuffle([])
    (folder / f"{dist.get_rank()}.json").write_text(json.dumps({"mixed": mixed, "restored": origins(dataset)}))
