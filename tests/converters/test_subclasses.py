"""Users' own converters, written against SeqIO's hooks."""

import pytest
import tensorflow as tf

import textmix
from tests.helpers import dataset_of, feature, read

Spec = textmix.FeatureConverter.FeatureSpec
EXAMPLES = [{"inputs": [4, 1], "targets": [5, 1]}, {"inputs": [6], "targets": [7, 8, 1]}]
LENGTHS = {"inputs": 4, "targets": 6}


@pytest.fixture(params=["dataset", "task"])
def convert(request):
    def run(converter, lengths=LENGTHS):
        if request.param == "dataset":
            return read(converter(dataset_of(EXAMPLES), lengths))
        source = textmix.InMemoryDataSource({"train": EXAMPLES})
        task = textmix.Task("pairs", source, dict.fromkeys(LENGTHS, feature()))
        return read(textmix.get_dataset(task, sequence_length=lengths, feature_converter=converter))

    return run


class FromScratch(textmix.FeatureConverter):
    TASK_FEATURES = {"targets": Spec(tf.int32)}
    MODEL_FEATURES = {"shifted": Spec(tf.int32)}
    PACKING_FEATURE_DTYPES = {"segments": tf.int32}

    def _convert_features(self, ds, task_feature_lengths):
        def convert(row):
            ids = row.get("targets_segment_ids")
            shifted = textmix.make_autoregressive_inputs(row["targets"], ids, bos_id=self.bos_id)
            return {"shifted": shifted} | ({"segments": ids} if self.pack else {})

        rows = self._pack_or_pad(ds, task_feature_lengths)
        return rows.map(convert, num_parallel_calls=tf.data.AUTOTUNE)

    def get_model_feature_lengths(self, task_feature_lengths):
        return dict.fromkeys(["shifted", "segments"], task_feature_lengths["targets"])


@pytest.mark.slow
def test_a_converter_from_scratch_packs_and_pads(convert):
    packed = convert(FromScratch(bos_id=9), {"targets": 6})
    assert packed == [{"shifted": [9, 5, 9, 7, 8, 0], "segments": [1, 1, 2, 2, 2, 0]}]
    padded = convert(FromScratch(pack=False), {"targets": 3})
    assert padded == [{"shifted": [0, 5, 1]}, {"shifted": [0, 7, 8]}]


def test_a_converters_output_is_checked(convert):
    class WrongLength(FromScratch):
        def get_model_feature_lengths(self, task_feature_lengths):
            return {"shifted": 5}

    class Forgetful(FromScratch):
        MODEL_FEATURES = {"weights": Spec(tf.int32)}

    with pytest.raises(tf.errors.InvalidArgumentError, match="exactly 5"):
        convert(WrongLength(), {"targets": 6})
    with pytest.raises(textmix.TextmixError, match="output validation, names 'weights'"):
        convert(Forgetful(), {"targets": 6})


def test_a_converter_must_declare_its_features():
    class Undeclared(FromScratch):
        PACKING_FEATURE_DTYPES = None

    with pytest.raises(textmix.TextmixError, match="must define PACKING_FEATURE_DTYPES"):
        Undeclared()


KINDS = [textmix.EncDecFeatureConverter, textmix.PrefixLMFeatureConverter]


@pytest.mark.slow
@pytest.mark.parametrize("pack", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_convert_example_gets_one_row_of_tensors(convert, kind, pack):
    class Counting(kind):
        def _convert_example(self, features):
            found = dict(super()._convert_example(features))
            return found | {"count": tf.reduce_sum(found["decoder_loss_weights"])}

    rows = convert(Counting(pack=pack))
    assert [row.pop("count") for row in rows] == ([5] if pack else [2, 3])
    assert rows == convert(kind(pack=pack))


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_convert_features_may_do_anything_to_the_dataset(convert, kind):
    class Skipping(kind):
        def _convert_features(self, ds, task_feature_lengths):
            return super()._convert_features(ds.skip(1), task_feature_lengths).repeat(2)

    assert convert(Skipping(pack=False)) == convert(kind(pack=False))[1:] * 2


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_pack_or_pad_may_be_replaced(convert, kind):
    class OwnPadding(kind):
        def _pack_or_pad(self, ds, packed_lengths):
            return textmix.trim_and_pad_dataset(ds.take(1), packed_lengths)

    assert convert(OwnPadding(pack=False)) == convert(kind(pack=False))[:1]


@pytest.mark.parametrize("pack", [False, True])
def test_the_joining_of_a_prefix_may_be_changed(convert, pack):
    class Swapped(textmix.PrefixLMFeatureConverter):
        def _concat_and_add_masks(self, features):
            swapped = {"inputs": features["targets"], "targets": features["inputs"]}
            return super()._concat_and_add_masks(swapped)

    row = convert(Swapped(pack=pack))[0]
    assert row["decoder_target_tokens"][:4] == [5, 1, 4, 1]
    assert row["decoder_loss_weights"] == [0, 0, 1, 1, 0, 0, 0, int(pack), 0, 0]


class OwnJoining(textmix.PrefixLMFeatureConverter):
    def _concat_and_add_masks(self, features):
        return super()._concat_and_add_masks(features)


def test_a_subclasss_widths_of_zero_are_not_taken_for_padding():
    examples = dataset_of([{"inputs": [], "targets": [5, 1]}, {"inputs": [8], "targets": [9, 1]}])
    (row,) = read(OwnJoining()(examples, {"inputs": 3, "targets": 3}))
    assert row["decoder_loss_weights"] == [1, 1, 0, 1, 1, 0]


def test_a_subclass_cannot_lose_a_loss_mask_unnoticed():
    source = textmix.InMemoryDataSource({"train": [EXAMPLES[0] | {"loss_mask": [0, 1]}]})
    mask = textmix.ContinuousFeature(aligned_with="targets")
    task = textmix.Task("masked", source, dict.fromkeys(LENGTHS, feature()) | {"loss_mask": mask})
    with pytest.raises(textmix.TextmixError, match=r"drops \['loss_mask'\]"):
        textmix.get_dataset(task, sequence_length=LENGTHS, feature_converter=OwnJoining())
