"""What a user gets who sets no option: any number of hosts, whole contexts and exact counts."""

import collections
import itertools
import logging

import numpy as np
import pytest

import textmix
import textmix.seqio
from tests.helpers import BYTES, feature, range_task, token_task
from tests.loader.numbered import (
    global_rows,
    hosts,
    make,
    numbered_task,
    rows,
    saved,
    shares,
    stored_task,
    task_of,
    tokens,
)
from textmix import Mixture, Packing, ShardInfo, TextmixError, preprocessors


def filled_task(name, count, length):
    """Registers a task of equally long documents, whose every token names the task and example."""
    first = (ord(name[0]) - ord("a")) * 10_000 + 1
    return token_task(name, [np.full(length, (first + index) * 1000) for index in range(count)])


@pytest.mark.parametrize("use_cached", [False, True])
def test_a_save_on_four_hosts_goes_on_on_any_number(tmp_path, use_cached):
    for name in "ab":
        stored_task(name, [1 + index * 7 % 40 for index in range(300)], tmp_path)
    mixture = Mixture("m", {"a": 1, "b": 2})
    options = {"packing": True, "batch_size": 24, "use_cached": use_cached}
    four = hosts(mixture, 4, **options)
    global_rows(four, 3)
    for loader in four:
        loader.save(tmp_path / "saves")
    wanted = global_rows(four, 5)

    for count in (1, 2, 3, 8):
        others = hosts(mixture, count, **options)
        for loader in others:
            loader.restore(tmp_path / "saves")
        assert global_rows(others, 5) == wanted
        for key in ("tokens", "examples"):
            totals = [
                sum(each.stats()["tasks"]["a"][key] for each in run) for run in (four, others)
            ]
            assert totals[0] == totals[1]


def test_a_cached_run_has_the_same_batches_and_one_state_on_any_number_of_hosts(tmp_path):
    stored_task("a", [1 + index * 7 % 40 for index in range(300)], tmp_path)
    options = {"packing": True, "batch_size": 12, "use_cached": True}
    alone, six = make("a", **options), hosts("a", 6, **options)
    assert global_rows(six, 9) == rows(alone, 9)
    assert all(saved(loader) == saved(alone) for loader in six)
    assert six[3].stats(all_hosts=True) == alone.stats()


@pytest.mark.slow
def test_no_cached_document_repeats_within_an_epoch_on_64_hosts(tmp_path):
    stored_task("a", [4] * 1112, tmp_path)
    loaders = hosts("a", 64, length=4, batch_size=64, use_cached=True)
    assert len(set(tokens(global_rows(loaders, 16)))) == 4 * 1024


def test_only_a_host_with_every_lane_knows_the_whole_run():
    numbered_task("a", [4] * 50)
    with pytest.raises(TextmixError, match="1 of the run's 2 lanes"):
        hosts("a", 2)[0].stats(all_hosts=True)


@pytest.mark.parametrize("rates", [(1, 1), (9, 1)])
def test_token_rates_cut_a_document_only_at_the_end_of_a_row(rates):
    for name in "ab":
        numbered_task(name, [20 * 16 + index for index in range(30)])
    mixture = Mixture("m", dict(zip("ab", rates, strict=True)), rate_unit="tokens")
    batches = list(itertools.islice(make(mixture), 40))
    targets = np.concatenate([batch["decoder_target_tokens"] for batch in batches])
    segments = np.concatenate([batch["decoder_segment_ids"] for batch in batches])

    assert np.mean(segments[:, -1] == 1) > 0.94
    starts = targets[:, 1:][segments[:, 1:] != segments[:, :-1]]
    assert (starts % 1000 == 0).all()  # Within a row, a segment starts only with a document.
    assert all(len(set(map(task_of, row))) == 1 for row in targets.tolist())


@pytest.mark.slow
@pytest.mark.parametrize("packing", ["concat", "best_fit"])
def test_every_batch_of_64_lanes_has_about_the_shares(packing):
    for name in "ab":
        filled_task(name, 200, 20 * 16)
    mixture = Mixture("m", {"a": 1, "b": 3}, rate_unit="tokens")
    for batch in rows(make(mixture, packing, batch_size=64, lanes=64), 8):
        assert shares([batch])["a"] == pytest.approx(0.25, abs=0.02)


@pytest.mark.slow
def test_unfinished_books_count_and_a_stage_begins_on_time():
    filled_task("books", 16, 200_000)
    filled_task("posts", 500, 30)
    stages = {1_000_000: {"posts": 1}}
    mixture = Mixture("m", {"books": 1}, rate_unit="tokens", stages=stages)
    loader = make(mixture, length=1024, batch_size=8, lanes=8)
    rows(loader, 100)
    assert loader.stats()["tasks"]["books"]["tokens"] == 819_200

    loader.set_shape(batch_size=16)
    rows(loader, 20)
    assert 1_000_000 <= loader.stats()["tasks"]["books"]["tokens"] < 1_000_000 + 8 * 1024


def test_a_stage_in_examples_changes_every_lane_within_a_few_steps():
    for name in "ab":
        numbered_task(name, [3 + index % 5 for index in range(3000)])
    loader = make(Mixture("m", {"a": 1}, stages={20_000: {"b": 1}}), True, 64, 32, lanes=16)
    tasks = ["".join(sorted(shares([batch]))) for batch in rows(loader, 60)]
    assert tasks == sorted(tasks) and tasks[0] == "a" and tasks[-1] == "b"
    assert tasks.count("ab") <= 3
    assert loader.stats()["tasks"]["a"]["examples"] == pytest.approx(20_000, abs=16 * 20)


@pytest.mark.slow
def test_setting_the_same_rates_again_and_again_leaves_the_shares():
    chance = np.random.default_rng(0)
    numbered_task("a", chance.integers(10, 61, 3000))
    numbered_task("b", chance.integers(200, 501, 1000))
    loader = make(Mixture("m", {"a": 1, "b": 1}, rate_unit="tokens"), True, 512, batch_size=1)
    batches = []
    for _ in range(200):
        loader.set_rates({"a": 1, "b": 1})
        batches += rows(loader, 10)
    assert shares(batches)["b"] == pytest.approx(0.5, abs=0.02)


def test_a_rare_task_keeps_its_share_under_frequent_changes():
    for name in "ab":
        numbered_task(name, [3 + index % 5 for index in range(3000)])
    loader = make(Mixture("m", {"a": 99, "b": 1}), True, batch_size=2)
    for _ in range(250):
        loader.set_rates({"a": 99, "b": 1})
        rows(loader, 2)
    counts = {name: task["examples"] for name, task in loader.stats()["tasks"].items()}
    assert counts["b"] == pytest.approx(0.01 * sum(counts.values()), abs=2)


def test_a_stage_still_begins_after_new_rates():
    for name in "abc":
        numbered_task(name, [4] * 500)
    loader = make(Mixture("m", {"a": 1, "b": 1}, rate_unit="tokens", stages={12_800: {"c": 1}}))
    rows(loader, 50)
    loader.set_rates({"b": 1})
    assert shares(rows(loader, 50)) == {"b": 1}
    assert shares(rows(loader, 5)) == {"c": 1}


def test_a_paused_task_stays_paused_when_the_mixture_is_renamed():
    for name in "ab":
        numbered_task(name, [4] * 500)
    loader, renamed = (make(Mixture(name, {"a": 1, "b": 1})) for name in ("old", "new"))
    loader.set_rates({"b": 1})
    renamed.set_state(saved(loader), allow_changes=True)
    assert shares(rows(renamed, 5)) == {"b": 1}


def test_short_documents_fill_very_long_rows():
    filled_task("a", 500, 20)
    loader = make("a", True, 131_072, batch_size=2)
    next(loader)
    assert loader.stats()["padding"] < 0.01


def test_a_long_document_is_split_and_not_cut_short():
    wanted = numbered_task("a", [1000])
    assert sorted(tokens(rows(make("a", True, 64, num_epochs=1)))) == wanted
    batches = textmix.get_dataset("a", sequence_length={"targets": 64}, batch_size=16)
    assert sorted(tokens([next(iter(batches))["targets"].numpy().tolist()])) == wanted


def test_what_a_loader_cuts_is_counted_and_logged(caplog):
    numbered_task("a", [1000])
    loader = make("a", Packing(overflow="truncate"), 64, num_epochs=1)
    with caplog.at_level(logging.WARNING):
        assert len(tokens(rows(loader))) == 64
    assert loader.stats()["tasks"]["a"]["tokens_cut"] == 936
    assert "936 tokens were cut" in caplog.text


def test_each_task_of_a_mixture_splits_or_cuts_for_itself():
    features = {"targets": feature(), "loss_mask": feature(aligned_with="targets")}
    examples = [
        {"targets": [5] * 12, "loss_mask": [0] * 4 + [1] * 8},
        {"targets": [6] * 12, "loss_mask": [0] * 10 + [1] * 2},
    ]
    chats = textmix.Task("chats", textmix.InMemoryDataSource({"train": examples}), features)
    mixture = Mixture("m", [chats, token_task("pages", [[7] * 20])], 1)
    loader = make(mixture, True, 8, num_epochs=1)
    assert collections.Counter(tokens(rows(loader))) == {5: 8, 7: 20}

    counts = loader.stats()["tasks"]["chats"]
    assert (counts["examples"], counts["tokens_cut"]) == (1, 8)
    assert counts["dropped_by_reason"]["overlong"] == 1  # Its cut left it no loss.


def test_the_vocabulary_gives_the_token_that_starts_each_input(hub_file):
    gpt2 = textmix.HuggingFaceVocabulary(
        hub_file("openai-community/gpt2", "tokenizer.json"), eos_token="<|endoftext|>"
    )
    source = textmix.InMemoryDataSource({"train": [{"targets": "Hello"}]})
    steps = [preprocessors.tokenize_and_append_eos]
    textmix.TaskRegistry.add("t", source, {"targets": textmix.Feature(gpt2)}, steps)
    assert next(make("t", True, 4, 1))["decoder_input_tokens"].tolist() == [[50256, 15496] * 2]

    converter = textmix.LMFeatureConverter()
    rows = textmix.seqio.get_dataset("t", {"targets": 2}, converter)
    assert next(rows.as_numpy_iterator())["decoder_input_tokens"].tolist() == [0, 15496]


def test_padding_is_what_the_batches_held_across_a_change_of_length():
    numbered_task("a", [3 + index % 9 for index in range(70)])
    loader = make("a", True, lanes=2, num_epochs=1)
    batches = rows(loader, 2)
    loader.set_shape(sequence_length={"targets": 64})
    batches += rows(loader)
    positions = sum(len(row) for batch in batches for row in batch)
    assert loader.stats()["padding"] == pytest.approx(1 - len(tokens(batches)) / positions)


def test_a_python_step_after_the_mark_works_on_a_host_with_no_example(tmp_path):
    source = textmix.InMemoryDataSource({"train": [{"targets": "one"}]})
    steps = [preprocessors.tokenize, textmix.CacheDatasetPlaceholder()]
    steps.append(preprocessors.map_python(lambda example: {"targets": example["targets"][:2]}))
    task = textmix.Task("t", source, {"targets": textmix.Feature(BYTES, add_eos=False)}, steps)
    textmix.cache_task(task, tmp_path)
    textmix.add_global_cache_dirs([tmp_path])
    loaders = hosts(task, 2, use_cached=True, num_epochs=1)
    assert BYTES.decode(tokens(global_rows(loaders))) == "on"


def test_a_change_works_when_a_lane_has_had_no_example():
    range_task("t", 2, 3)
    first, wider = (make("t", False, 1, size, lanes=4, num_epochs=2) for size in (4, 8))
    given = rows(first, 1)
    wider.set_state(saved(first), allow_changes=True)
    assert sorted(tokens(given + rows(wider))) == [2, 2, 3, 3, 4, 4]


def test_segments_start_at_multiples_of_align():
    token_task("t", [[5] * 3, [6] * 5, [7] * 2])
    (batch,) = make("t", Packing("in_order", align=4), 16, 1, num_epochs=1, shuffle=False)
    assert batch["decoder_target_tokens"].tolist() == [[5, 5, 5, 0, *[6] * 5, 0, 0, 0, 7, 7, 0, 0]]
    assert batch["decoder_input_tokens"].tolist() == [
        [0, 5, 5, 0, 0, *[6] * 4, 0, 0, 0, 0, 7, 0, 0]
    ]
    assert batch["decoder_segment_ids"].tolist() == [[1, 1, 1, 0, *[2] * 5, 0, 0, 0, 3, 3, 0, 0]]
    with pytest.raises(TextmixError, match="no multiple of align=4"):
        make("t", Packing(align=4), 10)


def test_a_converter_that_filters_rows_still_resumes_and_takes_changes():
    class EvenRows(textmix.LMFeatureConverter):
        def _convert_features(self, ds, lengths):
            packed = super()._convert_features(ds, lengths)
            return packed.filter(lambda row: row["decoder_target_tokens"][0] // 1000 % 2 == 0)

    for name in "ab":
        numbered_task(name, [3 + index % 5 for index in range(300)])

    def loader(shard=None):
        return textmix.Loader(
            Mixture("m", {"a": 1, "b": 1}),
            sequence_length={"targets": 16},
            feature_converter=EvenRows(),
            batch_size=4,
            lanes=1,
            shard_info=shard,
        )

    first, second_half = loader(), loader(ShardInfo(1, 2))
    rows(first, 3)
    first.set_rates({"b": 1})
    second_half.set_state(saved(first))
    batches = rows(first, 5)
    assert rows(second_half, 5) == [batch[2:] for batch in batches]
    assert shares(batches) == {"b": 1}
    assert all(row[0] // 1000 % 2 == 0 for batch in batches for row in batch)


def test_no_eos_stands_between_a_prefix_and_its_targets():
    source = textmix.InMemoryDataSource({"train": [{"inputs": "ab", "targets": "c"}]})
    features = dict.fromkeys(["inputs", "targets"], textmix.Feature(BYTES))
    task = textmix.Task("t", source, features, [preprocessors.tokenize_and_append_eos])
    (batch,) = textmix.Loader(
        task,
        sequence_length={"inputs": 3, "targets": 2},
        feature_converter=textmix.CausalLMFeatureConverter(),
        batch_size=1,
        num_epochs=1,
    )
    assert batch["input_ids"].tolist() == [[100, 101, 102, 1, 0]]
    assert batch["labels"].tolist() == [[-100, -100, 102, 1, -100]]
