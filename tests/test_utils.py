import dataclasses
import functools

import numpy as np

import textmix
from textmix import utils


def test_the_module_exports_its_list_and_shares_objects_with_the_top_level():
    assert sorted(name for name in vars(utils) if not name.startswith("_")) == utils.__all__
    shared = set(utils.__all__) & set(textmix.__all__)
    assert {"Feature", "LazyTfdsLoader", "map_over_dataset", "trim_and_pack_dataset"} <= shared
    assert all(getattr(utils, name) is getattr(textmix, name) for name in shared)


def test_only_arguments_that_a_function_takes_are_bound():
    def transform(value, scale):
        return value * scale

    assert utils.add_kwargs_to_transform(transform, scale=3, other=1)(2) == 6


def test_only_fields_that_a_dataclass_has_are_set():
    @dataclasses.dataclass
    class Scale:
        scale: int = 1

    assert utils.add_kwargs_to_transform(Scale(), scale=3, other=1) == Scale(3)


def test_stateless_shuffle_follows_its_seed_and_keeps_the_shape():
    value = np.arange(20).reshape(4, 5)
    first, again, other = (utils.stateless_shuffle(value, [0, n]).numpy() for n in (1, 1, 2))
    assert first.shape == (4, 5)
    assert sorted(first.ravel()) == list(range(20))
    assert first.tolist() == again.tolist() != other.tolist()


def test_files_are_sorted_and_shard_counts_are_not_expanded(tmp_path):
    names = ["a.txt", "b.txt", "c-00000-of-00002", "c-00001-of-00002"]
    for name in names:
        (tmp_path / name).touch()
    found = utils.list_files([tmp_path / "b*", tmp_path / "*.txt", tmp_path / "c@2"])
    assert found == [str(tmp_path / "a.txt"), str(tmp_path / "b.txt")]


def test_names_of_functions_and_classes():
    assert utils.function_name(functools.partial(functools.partial(max, 1), 2)) == "max"
    assert utils.fully_qualified_class_name(np.zeros(1)) == "numpy.ndarray"
