"""A subset that has left a mixture is found again, though the program has defined it before."""

import textmix
from tests.loader.numbered import global_rows, hosts, stored_task


def test_going_back_reads_the_latest_subset_of_that_name(tmp_path):
    features = {"targets": textmix.Feature(textmix.ByteVocabulary())}
    source = textmix.InMemoryDataSource({"train": [{"targets": [5, 6]}]})
    earlier = textmix.Task("earlier", source, features)
    outdated = [earlier.subset("part", repeats=2) for _ in range(50)]
    stored_task("a", [5] * 40, tmp_path)
    stored_task("b", [5] * 40, tmp_path)
    part = textmix.TaskRegistry.get("a").subset("part", repeats=2)
    assert part not in outdated

    options = {"length": 12, "batch_size": 12, "use_cached": False}
    (first,) = hosts(textmix.Mixture("mix", {part: 1, "b": 1}), 1, **options)
    rows = global_rows([first], 3)
    (second,) = hosts(textmix.Mixture("mix", {"b": 1}), 1, **options)
    second.set_state(first.get_state(), allow_changes=True)
    second.seek(0)
    assert global_rows([second], 3) == rows
