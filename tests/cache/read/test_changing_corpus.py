"""Files arrive, change and go while a run reads their cache. Each run has one epoch."""

import collections
import gzip
import itertools
import json
import pathlib
import shutil

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

import textmix
from tests.cache.read.test_versions import loader_of, restored, texts
from tests.fixtures import formats
from tests.helpers import BYTES, text_task
from textmix import Mixture, TextmixError, cache_task, preprocessors
from textmix.cache.format import contents, versions
from textmix.cache.format.row_maps import NOWHERE, RowMap


def lines_of(name, count, first=0):
    return [f"{name}{number:03d}" for number in range(first, first + count)]


class Corpus:
    """Text files, their cache, and a run that reads it."""

    def __init__(self, folder, after=()):
        self.folder = folder
        self.cache = folder / "cache"
        self.after = after
        self.patterns = ["*"]
        self.exclude = None
        self.options = {"num_epochs": 1}
        self.given = []
        textmix.set_global_cache_dirs([self.cache])

    def path(self, name):
        return self.folder / "data" / name

    def write(self, name, lines):
        self.path(name).parent.mkdir(parents=True, exist_ok=True)
        content = "".join(f"{line}\n" for line in lines).encode()
        self.path(name).write_bytes(gzip.compress(content) if name.endswith(".gz") else content)
        return lines

    @property
    def task(self):
        task = text_task("t", list(map(self.path, self.patterns)), after=self.after)
        return task.replace(exclude=self.exclude)

    def build(self):
        cache_task(self.task, self.cache)

    def start(self, steps):
        if self.options.get("use_cached", True):
            self.build()
        self.loader = loader_of(self.task, **self.options)
        return self.read(steps)

    def restart(self, allow_changes=False):
        self.loader = restored(self.task, self.loader.get_state(), allow_changes, **self.options)

    def take_in(self, steps=None):
        self.build()
        self.restart(allow_changes=True)
        return self.read(steps)

    def read(self, steps=None):
        lines = texts(self.loader, steps)
        self.given += lines
        return lines

    @property
    def excluded(self):
        return self.loader.stats()["tasks"]["t"]["dropped_by_reason"]["excluded"]


@pytest.fixture
def corpus(tmp_path):
    return Corpus(tmp_path)


@pytest.fixture(params=["indexed", "streamed", "remote"])
def any_corpus(request, tmp_path):
    corpus = Corpus(tmp_path, [preprocessors.map_python(dict)] * (request.param == "streamed"))
    if request.param == "remote":
        corpus.cache = f"memory://{tmp_path}/cache"
        textmix.set_global_cache_dirs([corpus.cache])
    return corpus


def test_a_deleted_file_leaves_at_once_and_is_counted(any_corpus, caplog):
    corpus = any_corpus
    kept = corpus.write("a", lines_of("a", 300))
    deleted = corpus.write("b", lines_of("b", 300))
    before = corpus.start(20)
    corpus.path("b").unlink()
    after = corpus.take_in()

    assert sorted(after) == sorted(set(kept) - set(before))
    assert corpus.excluded == len(set(deleted) - set(before))
    assert "0 documents are new, 300 are gone, and 0 have only moved" in caplog.text


def test_appended_lines_come_once_and_an_edited_line_only_as_it_is_now(any_corpus, caplog):
    corpus = any_corpus
    lines = corpus.write("a", lines_of("a", 100))
    before = corpus.start(5)
    unseen = next(line for line in lines if line not in before)
    edited = [{unseen: "edit1", before[0]: "edit2"}.get(line, line) for line in lines]
    present = corpus.write("a", edited + lines_of("a", 30, first=100))

    assert sorted(corpus.take_in()) == sorted(set(present) - set(before))
    assert "32 documents are new, 2 are gone, and 98 have only moved" in caplog.text


@pytest.mark.parametrize("names", [["a.gz"], ["z"], ["a1", "a2"]], ids=["gzip", "rename", "cut"])
def test_documents_that_only_move_come_once_under_their_new_ids(any_corpus, names):
    corpus = any_corpus
    moved = corpus.write("a", lines_of("a", 60))
    others = corpus.write("b", lines_of("b", 20))
    corpus.start(5)
    corpus.path("a").unlink()
    for name, part in zip(names, np.array_split(moved, len(names)), strict=True):
        corpus.write(name, part)

    last = corpus.take_in(1)
    for segment, line in zip(corpus.loader.explain(), last, strict=True):
        name = pathlib.Path(segment.path).name
        assert name in (names if line in moved else "b") and segment.id == f"{name}:{segment.line}"
    corpus.read()
    assert sorted(corpus.given) == moved + others


@pytest.mark.parametrize("takes_both_in", [True, False])
def test_a_file_that_is_missing_from_one_version_does_not_come_twice(corpus, takes_both_in):
    lines = corpus.write("a", lines_of("a", 100))
    others = corpus.write("b", lines_of("b", 100))
    corpus.start(20)
    corpus.path("a").unlink()
    corpus.take_in(2) if takes_both_in else corpus.build()
    corpus.write("back", lines)
    corpus.take_in()

    assert len(set(corpus.given)) == len(corpus.given) == 200 - corpus.excluded
    assert set(others) <= set(corpus.given) and (takes_both_in or not corpus.excluded)


def test_equal_copies_are_matched_by_count(corpus):
    corpus.write("a", ["same"] * 30 + ["less"] * 30)
    corpus.start(2)
    corpus.path("a").unlink()
    corpus.write("b", ["less"] * 20 + ["same"] * 37)
    corpus.take_in()
    counts = collections.Counter(corpus.given)
    assert counts["same"] == 37 and 20 <= counts["less"] == 30 - corpus.excluded <= 28


@pytest.mark.slow
def test_equal_tokens_under_another_id_are_another_document(tmp_path, caplog):
    def write(name, ids):
        lines = [json.dumps({"id": each, "text": "same"}) for each in ids]
        (tmp_path / name).write_text("\n".join(lines))

    textmix.set_global_cache_dirs([tmp_path / "cache"])
    write("a.jsonl", [1, 2, 3, "x"])
    source = textmix.JsonlDataSource({"train": tmp_path / "*.jsonl"})
    task = text_task("t", tmp_path / "none").replace(source=source)
    cache_task(task, tmp_path / "cache")
    loader = loader_of(task, batch_size=1, shuffle=False, num_epochs=1)
    next(loader)
    write("a.jsonl", ["y", 3, 2, 1])
    cache_task(task, tmp_path / "cache")

    loader = restored(task, loader.get_state(), True, batch_size=1, shuffle=False, num_epochs=1)
    assert sorted(loader.explain()[0].id for _ in loader) == ["2", "3", "y"]
    assert "1 documents are new, 1 are gone, and 3 have only moved" in caplog.text


@pytest.mark.slow
def test_twenty_versions_stand_side_by_side_and_a_run_hashes_none(corpus, monkeypatch):
    lines = corpus.write("first", lines_of("f", 400))
    corpus.start(1)
    # Nor does a build, while nothing is gone.
    monkeypatch.setattr(contents, "documents", lambda *arguments, **options: pytest.fail())
    for number in range(20):
        lines = lines + corpus.write(f"{number}", lines_of(chr(ord("g") + number), 10))
        corpus.take_in(1)
    bookmark = corpus.loader.get_state()["lanes"]["0"]["tasks"]["t"]["bookmark"]
    assert len(json.loads(bookmark)["additions"]) >= 15

    corpus.read()
    assert sorted(corpus.given) == lines
    corpus.loader.seek(0)
    assert texts(corpus.loader) == corpus.given


def test_only_the_build_hashes_and_only_the_shards_that_differ(corpus, monkeypatch):
    hashed = []
    documents = contents.documents

    def counted(opened, index, **options):
        hashed.append(opened.shards[index].rows)
        return documents(opened, index, **options)

    monkeypatch.setattr(contents, "documents", counted)
    corpus.write("a", lines_of("a", 50))
    corpus.write("b", lines_of("b", 7))
    corpus.start(1)
    corpus.write("b", lines_of("b", 9))
    corpus.take_in()
    assert hashed == [7, 9] and len(corpus.given) == 59


def test_a_version_that_was_not_built_on_the_one_in_use_is_compared_by_the_run(corpus):
    lines = corpus.write("a", lines_of("a", 40))
    before = corpus.start(3)
    present = corpus.write("a", lines[5:] + lines_of("n", 5))
    corpus.build()
    (stored,) = corpus.cache.glob("t/versions/*.serials")
    stored.write_bytes(stored.read_bytes()[:-1])
    with pytest.raises(TextmixError, match=r"serials is damaged.*Delete it"):
        corpus.restart(allow_changes=True)

    stored.unlink()
    assert sorted(corpus.take_in()) == sorted(set(present) - set(before))
    versions.prune(str(corpus.cache / "t"))
    assert not list(corpus.cache.glob("t/versions/1-*"))


@pytest.mark.slow
def test_documents_cannot_leave_a_task_whose_steps_join_them(tmp_path):
    corpus = Corpus(tmp_path, after=[lambda dataset: dataset.batch(1).unbatch()])
    old = corpus.write("a", lines_of("a", 20))
    corpus.start(1)
    new = corpus.write("b", lines_of("b", 8))
    corpus.take_in(1)
    corpus.path("a").unlink()
    with pytest.raises(TextmixError, match=r"20 are gone.*cannot leave.*new name"):
        corpus.take_in()
    corpus.restart()
    corpus.read()
    assert sorted(corpus.given) == old + new


def test_a_cache_of_format_2_takes_in_a_file_after_its_data_has_moved(corpus):
    shutil.copytree(formats.FOLDER / "cache_v2/crops", corpus.cache / "t")
    words = corpus.write("words.txt", (formats.FOLDER / "words.txt").read_text().splitlines())
    corpus.options["batch_size"] = 1
    corpus.start(2)
    assert versions.newest(str(corpus.cache / "t")).format_version == 2
    corpus.write("more.txt", ["new"])
    corpus.take_in()
    assert sorted(corpus.given) == sorted([*(line[:8] for line in words), "new"])


def counted_mixture(corpus, temperature=1.0):
    other = text_task("u", corpus.folder / "u.txt")
    cache_task(other, corpus.cache)

    def rate(task):
        return textmix.mixing_rate_num_tokens(task, temperature=temperature)

    return Mixture("m", [corpus.task, other], rate, rate_unit="tokens")


def rates_in(loader):
    return loader.get_state()["declared"]["mixtures"]["m"]["stages"][0][1]


def test_rates_that_a_function_counted_belong_to_the_run(corpus, caplog):
    (corpus.folder / "u.txt").write_text("uuuu\n" * 100)
    corpus.write("a", lines_of("a", 100))
    corpus.build()
    loader = loader_of(counted_mixture(corpus))
    texts(loader, 2)
    unsteered = loader.get_state()
    wanted_unsteered = texts(loader, 5)
    loader.set_rates({"u": 1})
    state = loader.get_state()
    wanted = texts(loader, 5)

    corpus.write("b", lines_of("b", 300))
    assert textmix.mixing_rate_num_tokens(corpus.task) == 400
    assert "Files wait for `textmix cache`" in caplog.text and "b was added" in caplog.text
    for allow_changes in (False, True):
        assert texts(restored(counted_mixture(corpus), state, allow_changes), 5) == wanted

    corpus.build()
    assert textmix.mixing_rate_num_tokens(corpus.task) == 1600
    kept = restored(counted_mixture(corpus), unsteered)
    assert texts(restored(counted_mixture(corpus), kept.get_state()), 5) == wanted_unsteered
    assert rates_in(kept) == {"t": 400, "u": 400}

    taken_in = restored(counted_mixture(corpus), state, allow_changes=True)
    assert rates_in(taken_in) == {"t": 1600, "u": 400} and texts(taken_in, 5) == wanted
    with pytest.raises(TextmixError, match="the rate of 't' was 400 and is now 40"):
        restored(counted_mixture(corpus, temperature=2.0), state)


@pytest.mark.parametrize("use_cached", [True, False])
def test_a_new_file_takes_no_name_from_another(corpus, use_cached):
    corpus.patterns = ["en/*", "de/*"]
    corpus.exclude = ["de/part-1:1", "de/part-1:2"]
    corpus.options["use_cached"] = use_cached
    english = corpus.write("en/part-0", lines_of("e", 20))
    german = corpus.write("de/part-1", lines_of("d", 20))
    corpus.start(0)
    english += corpus.write("en/part-1", lines_of("n", 20))
    corpus.take_in() if use_cached else corpus.start(None)
    assert sorted(corpus.given) == german[2:] + english


def test_a_cache_keeps_its_folder_through_a_later_pattern_and_a_move(corpus):
    corpus.patterns = ["en/*"]
    corpus.exclude = ["part:1", "../de/part:2"]
    english = corpus.write("en/part", lines_of("e", 20))
    corpus.start(1)
    corpus.patterns = ["de/*", "en/*"]
    german = corpus.write("de/part", lines_of("d", 30))
    corpus.take_in(1)

    corpus.patterns = ["moved/de/*", "moved/en/*"]
    shutil.copytree(corpus.path(""), corpus.folder / "copy")
    (corpus.folder / "copy").rename(corpus.path("moved"))
    german += corpus.write("moved/de/other", lines_of("o", 5))
    corpus.take_in()
    assert set(english + german) - set(corpus.given) == {"e000", "d001"}


@pytest.mark.parametrize("use_cached", [True, False])
def test_a_list_with_short_names_is_an_error_that_gives_the_right_one(corpus, use_cached):
    corpus.patterns = ["en/*", "de/*"]
    corpus.options["use_cached"] = use_cached
    corpus.write("en/a", lines_of("e", 8))
    corpus.write("de/b", lines_of("d", 8))
    corpus.exclude = ["deleted:1"]
    corpus.start(1)

    corpus.exclude = ["b:1"]
    message = "names the file 'b', which the ids call 'de/b'"
    with pytest.raises(TextmixError, match=message):
        corpus.restart(allow_changes=True)
    loader = loader_of(corpus.task, **corpus.options)
    with pytest.raises(TextmixError, match=message):
        next(loader)
    with pytest.raises(Exception, match=message):
        next(iter(corpus.task.get_dataset(use_cached=use_cached)))


@pytest.mark.parametrize("change", ["rename", "pattern"])
def test_a_list_does_not_outlast_the_names_of_files_that_are_not_cached(corpus, change):
    corpus.patterns = ["en/*"]
    corpus.options |= {"use_cached": False, "shuffle": False}
    lines = corpus.write("en/a", lines_of("a", 20))
    corpus.exclude = ["a:20"]
    corpus.start(1)
    if change == "rename":
        corpus.path("en/a").rename(corpus.path("en/b"))
    else:
        corpus.patterns = ["*/*"]

    for corpus.exclude in (["a:20"], ["a:20", "a:19"]):
        with pytest.raises(TextmixError, match="its files have other names"):
            corpus.restart(allow_changes=True)
    corpus.exclude = ["b:20" if change == "rename" else "en/a:20"]
    corpus.restart(allow_changes=True)
    corpus.restart()
    corpus.read()
    assert corpus.given == lines[:19]


@pytest.mark.parametrize(
    ("name", "start", "mended", "message"),
    [
        ("b", 0, ["b:10", "b:11"], r"'a:10' is 'b:10'.*no longer exclude"),
        ("a", 1, ["a:9", "a:10"], r"'a:10' is 'a:9'.*no longer exclude"),
    ],
    ids=["rename", "shifted lines"],
)
def test_a_version_that_moves_excluded_documents_needs_their_new_ids(
    any_corpus, name, start, mended, message
):
    corpus = any_corpus
    corpus.options["shuffle"] = False
    lines = corpus.write("a", lines_of("a", 20))
    corpus.exclude = ["a:10", "a:11"]
    corpus.start(1)
    corpus.path("a").unlink()
    corpus.write(name, lines[start:])
    with pytest.raises(TextmixError, match=message):
        corpus.take_in()

    corpus.exclude = mended
    corpus.loader.save(corpus.folder / "saves")
    loader_of(corpus.task, **corpus.options).restore(corpus.folder / "saves", allow_changes=True)
    corpus.take_in()
    assert corpus.given == lines[:9] + lines[11:]


def test_a_list_that_names_no_file_minds_no_rename(corpus):
    corpus.options["use_cached"] = False
    lines = corpus.write("a", lines_of("a", 20))
    corpus.exclude = ["record:80"]
    corpus.start(1)
    corpus.path("a").rename(corpus.path("b"))
    corpus.restart()
    corpus.read()
    assert sorted(corpus.given) == lines


def test_a_new_list_with_the_names_of_the_old_version_is_an_error(corpus):
    corpus.write("a", lines_of("a", 20))
    corpus.start(1)
    corpus.path("a").rename(corpus.path("b"))
    corpus.exclude = ["a:10"]
    with pytest.raises(TextmixError, match="'a:10' is 'b:10'"):
        corpus.take_in()


def test_the_id_of_a_deleted_line_does_not_pass_to_the_next(corpus):
    lines = corpus.write("a", lines_of("a", 20))
    corpus.exclude = ["a:10"]
    corpus.start(1)
    corpus.write("a", lines[:9] + lines[10:])
    with pytest.raises(TextmixError, match=r"'a:11' is 'a:10'.*wrongly exclude"):
        corpus.take_in()


def test_a_build_brings_the_ids_of_a_renamed_file_up_to_date(corpus):
    lines = corpus.write("a", lines_of("a", 20))
    corpus.exclude = ["a:1"]
    corpus.start(1)
    corpus.path("a").rename(corpus.path("b"))
    assert sorted(texts(loader_of(corpus.task, num_epochs=1))) == lines[1:]

    corpus.exclude = ["b:1"]
    with pytest.raises(TextmixError, match=r"names the file 'b'.*Run `textmix cache`"):
        next(loader_of(corpus.task))
    corpus.build()
    assert sorted(texts(loader_of(corpus.task, num_epochs=1))) == lines[1:]

    corpus.exclude = ["a:1"]
    versions.prune(str(corpus.cache / "t"))
    with pytest.raises(TextmixError, match=r"lacks the version|other names"):
        corpus.restart()


@pytest.mark.slow
def test_a_checkpoint_of_a_dataset_keeps_its_version_and_refuses_other_data(corpus):
    def iterator(path=None, **options):
        elements = iter(textmix.get_dataset(corpus.task, shuffle=True, **options))
        if path:
            tf.train.Checkpoint(data=elements).read(path)
        return elements

    def decoded(elements):
        return [BYTES.decode(example["targets"].numpy()) for example in elements]

    lines = corpus.write("a", lines_of("a", 2000))
    corpus.build()
    before = {}
    paths = {}
    for use_cached in (True, False):
        elements = iterator(use_cached=use_cached)
        before[use_cached] = decoded(itertools.islice(elements, 10))
        checkpoint = tf.train.Checkpoint(data=elements)
        paths[use_cached] = checkpoint.write(str(corpus.folder / f"checkpoint-{use_cached}"))

    with pytest.raises(tf.errors.OpError, match="number of shards was 1 and is now 2"):
        decoded(iterator(paths[True], use_cached=True, shard_info=textmix.ShardInfo(0, 2)))
    corpus.write("0", lines_of("n", 50))
    corpus.build()
    assert sorted(before[True] + decoded(iterator(paths[True], use_cached=True))) == sorted(lines)
    with pytest.raises(tf.errors.OpError, match=r"t was 1 file.* and is now 2 file"):
        decoded(iterator(paths[False]))


def row_map(pairs):
    starts, targets = (np.array(side, np.int64) for side in (list(pairs), list(pairs.values())))
    return RowMap.of(starts, np.ones_like(starts), targets)


def as_dict(mapped):
    rows = mapped.rows(np.arange(12)).tolist()
    return {number: row for number, row in enumerate(rows) if row != NOWHERE}


MAPPINGS = st.tuples(
    st.sets(st.integers(0, 11)), st.permutations(range(4)), st.integers(0, 11)
).map(lambda drawn: {n: (3 * drawn[1][n // 3] + n % 3 + drawn[2]) % 12 for n in drawn[0]})


@given(MAPPINGS, MAPPINGS)
def test_row_maps_are_like_dicts(first, second):
    assert as_dict(row_map(first)) == first
    assert as_dict(row_map(first).inverse) == {row: number for number, row in first.items()}
    composed = {number: second[row] for number, row in first.items() if row in second}
    assert as_dict(row_map(first).then(row_map(second))) == composed
    left = {number: row for number, row in first.items() if row not in second.values()}
    assert as_dict(row_map(first).without(row_map(second))) == left


def test_a_run_restarts_after_the_last_file_of_a_counted_sub_mixture_is_gone(tmp_path, caplog):
    for topic in ("art", "code", "law"):
        records = [{"text": f"{topic}{number}", "topic": topic} for number in range(50)]
        (tmp_path / f"{topic}.jsonl").write_text("\n".join(map(json.dumps, records)))
    web = textmix.add_text_task("web", tmp_path / "*.jsonl", BYTES)
    textmix.set_global_cache_dirs([tmp_path / "cache"])

    def topics(*names):
        subsets = [web.subset(name, where=[("topic", "==", name)]) for name in names]
        return Mixture("_".join(names) + "_by_size", subsets, textmix.mixing_rate_num_tokens)

    mixture = Mixture("all", [topics("art", "code"), topics("law")], 1, rate_unit="tokens")

    def started():
        cache_task(web, tmp_path / "cache")
        return textmix.Loader(mixture, sequence_length=64, batch_size=2, use_cached=True)

    first = started()
    next(first)
    state = first.get_state()
    (tmp_path / "art.jsonl").unlink()
    (tmp_path / "law.jsonl").unlink()
    second = started()
    second.set_state(state)
    assert next(second)["targets"].tolist() == next(first)["targets"].tolist()

    third = started()
    third.set_state(state, allow_changes=True)
    assert caplog.text.count("100 are gone") == 1 and "the task web goes from" in caplog.text
    with pytest.raises(TextmixError, match=r"'law'.* no examples"):
        list(itertools.islice(third, 50))
