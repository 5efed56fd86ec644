"""A task that is read by its index gives the rows, counts and states of one that is streamed."""

import tempfile

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import textmix
from textmix import preprocessors
from textmix.readers import indexed
from textmix.readers.indexed import IndexedReader


class Small(textmix.PassThroughVocabulary):
    """Its pad id, EOS and BOS are 0, 1 and 2, which the documents hold too."""

    bos_id = 2


DOCUMENTS = st.lists(st.lists(st.integers(0, 5), max_size=12), min_size=1, max_size=30)
ENDINGS = [preprocessors.append_eos, preprocessors.append_eos_after_trim]
PACKINGS = [True, False, textmix.Packing("concat"), textmix.Packing(overflow="drop")]


def read(task, packing):
    loader = textmix.Loader(
        task,
        sequence_length={"targets": 6},
        feature_converter=textmix.LMFeatureConverter(pack=packing),
        batch_size=2,
        num_epochs=2,
        use_cached=True,
    )
    (reader,) = loader._now.window.start.lanes[0].readers
    batches = [{key: rows.tolist() for key, rows in batch.items()} for batch in loader]
    return isinstance(reader, IndexedReader), (batches, loader.stats(), loader.get_state())


@pytest.mark.slow
@given(DOCUMENTS, st.sampled_from(ENDINGS), st.sampled_from(PACKINGS), st.booleans(), st.booleans())
def test_spans_equal_the_steps_on_tokens(monkeypatch, documents, ending, packing, add_bos, add_eos):
    source = textmix.InMemoryDataSource(
        {"train": [{"targets": np.array(d, np.int32)} for d in documents]}
    )
    features = {"targets": textmix.Feature(Small(6, eos_id=1), add_eos, add_bos=add_bos)}
    task = textmix.Task("t", source, features, [textmix.CacheDatasetPlaceholder(), ending])
    with tempfile.TemporaryDirectory() as folder:
        textmix.cache_task(task, folder)
        textmix.set_global_cache_dirs([folder])
        is_indexed, by_index = read(task, packing)
        with monkeypatch.context() as patch:
            patch.setattr(indexed, "holds_only_tokens", lambda schema: False)
            assert read(task, packing) == (False, by_index)
    assert is_indexed


def test_a_step_that_only_renames_keeps_a_task_indexed(tmp_path):
    source = textmix.InMemoryDataSource({"train": [{"ids": np.array([3, 4], np.int32)}]})
    rename = textmix.map_over_dataset(lambda example: {"targets": example["ids"]})
    steps = [textmix.CacheDatasetPlaceholder(), rename, preprocessors.append_eos]
    task = textmix.Task("t", source, {"targets": textmix.Feature(Small(6, eos_id=1))}, steps)
    textmix.cache_task(task, tmp_path)
    textmix.set_global_cache_dirs([tmp_path])
    is_indexed, (batches, _, _) = read(task, True)
    assert is_indexed
    assert batches[0]["decoder_target_tokens"][0] == [3, 4, 1, 3, 4, 1]
