"""`pretokenized` reads ids, labels and masks as transformers and TRL mean them."""

import functools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import textmix
from tests import stored
from tests.stored import GPT2_IDS, E
from textmix import TextmixError, preprocessors

TARGETS = {"targets": textmix.Feature(GPT2_IDS, add_eos=False)}
MASKED = TARGETS | {"loss_mask": textmix.ContinuousFeature(aligned_with="targets")}


def task_of(*records, features=MASKED, before=()):
    source = textmix.InMemoryDataSource({"train": records})
    return textmix.Task("t", source, features, [*before, preprocessors.pretokenized])


@pytest.mark.parametrize(
    "fields",
    [
        {"labels": [-100, 12, E, -100, -100]},
        {"labels": [-100, 12, E, E, 7]},
        {"input_ids": [11.0, 12.0, E, E, E], "labels": [-100.0, 12.0, E, -100, -100]},
        {"completion_mask": [0, 1, 1, 1, 1]},
        {"assistant_masks": [False, True, True, False, False]},
    ],
)
def test_padding_is_removed_and_only_marked_tokens_are_learned(fields):
    record = {"input_ids": [11, 12, E, E, E], "attention_mask": [1, 1, 1, 0, 0], **fields}
    (batch,) = stored.loader(task_of(record), 4, textmix.LMFeatureConverter())
    assert batch["decoder_target_tokens"].tolist() == [[11, 12, E, 0]]
    assert batch["decoder_loss_weights"].tolist() == [[0, 1, 1, 0]]
    assert stored.given(task_of(record), "labels") == [[-100, 12, E]]


TOKENS = st.tuples(st.integers(1, 99), *[st.booleans()] * 4)


@given(rows=st.lists(st.lists(TOKENS, min_size=1, max_size=8), min_size=1, max_size=6))
def test_all_the_masks_of_a_record_hold_together(rows):
    records = []
    for row in rows:
        ids, is_real, is_labelled, is_completion, is_answer = map(np.array, zip(*row, strict=True))
        masks = {"completion_mask": is_completion, "assistant_masks": is_answer}
        labels = np.where(is_labelled, ids, -100)
        records.append({"input_ids": ids, "labels": labels, "attention_mask": is_real, **masks})

    labels = [[id_ if all(bits) else -100 for id_, *bits in row if bits[0]] for row in rows]
    first_is_masked = [[-100, *row[1:]] if row else [] for row in labels]
    assert stored.given(task_of(*records), "labels") == first_is_masked


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"labels": [12, E, -100]}, "the id 11 has the label 12, which is neither -100"),
        ({"labels": [11]}, "'labels' has 1 values, but 'input_ids' has 3"),
        ({"labels": 1}, "'labels' must be a list with a whole number for each token"),
        ({"completion_mask": [-100, 1, 1]}, "must hold zeros and ones, not -100"),
        ({"input_ids": [11, 99999]}, "the id 99999"),
        ({"input_ids": [11, (1 << 32) + 5]}, "the id 4294967301"),
        ({"input_ids": np.array([1, 2], np.uint8)}, "uint8, which ends at 255"),
        ({"input_ids": [11.0, 12.5]}, "holds 12.5, which is no token id"),
        ({"input_ids": "[11, 12]"}, "'input_ids' must be a list"),
    ],
)
def test_a_record_that_would_be_misread_is_an_error(fields, message):
    with pytest.raises(TextmixError, match=message):
        stored.given(task_of({"input_ids": [11, 12, E], **fields}))


def test_labels_need_a_loss_mask_and_plain_ids_do_not():
    padded = {"input_ids": [E, 11, 12], "attention_mask": [0, 1, 1]}
    assert stored.given(task_of(padded, features=TARGETS)) == [[11, 12]]
    with pytest.raises(TextmixError, match=r"'labels'.*Declare 'loss_mask'"):
        stored.given(task_of(padded | {"labels": [-100, 11, 12]}, features=TARGETS))


def test_ids_under_another_name_are_read_as_the_error_advises():
    with pytest.raises(TextmixError, match=r"rekey, key_map=\{'input_ids': 'tokens'\}"):
        stored.given(task_of({"tokens": [5, 6]}))
    rekey = functools.partial(preprocessors.rekey, key_map={"input_ids": "tokens"})
    assert stored.given(task_of({"tokens": [5, 6]}, before=[rekey])) == [[5, 6]]
