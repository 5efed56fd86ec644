"""A released run that was taking in a version by file goes on by document."""

import collections
import itertools
import pathlib

import pytest

from tests.released.format3 import data, playing, runs


def lines_of(version, folder):
    """Returns the text of each line of a version, by its file's name and its number."""
    (folder / str(version)).mkdir()
    data.write_growing(version, folder / str(version))
    return {
        (path.name, number): line
        for path in (folder / str(version)).iterdir()
        for number, line in enumerate(path.read_bytes().splitlines(), 1)
    }


def sizes_in_first_epoch(loader, steps, lines):
    sizes = collections.Counter()
    for _ in itertools.islice(loader, steps):
        for segment in loader.explain():
            if segment.epoch == 0:
                line = lines[pathlib.Path(segment.path).name, segment.line]
                sizes[line] += segment.stop - segment.start
    return sizes


@pytest.mark.parametrize("name", ["version_with_edits_being_taken", "version_twice_being_taken"])
def test_nothing_is_lost_or_repeated_and_what_is_gone_leaves(
    name, released_store, tmp_path, caplog
):
    run = runs.RUNS[name]
    first, second, newest = (lines_of(version, tmp_path) for version in (1, 2, 3))
    with playing.Player(run, released_store, run.saving_provider) as player:
        player.restore(data.FOLDER / "states" / name)
        (loader,) = player.loaders
        saved_step = loader.step
        after = sizes_in_first_epoch(loader, 5, newest)
        loader.set_state(loader.get_state())
        after += sizes_in_first_epoch(loader, 40, newest)
        loader.seek(0)
        before = sizes_in_first_epoch(loader, saved_step, newest | second | first)

    assert caplog.text.count("now counts by document") == 1
    wanted = collections.Counter()
    for line in newest.values():
        wanted[line] += len(line) + 1
    assert {line: before[line] + after[line] for line in wanted} == wanted
    assert after.keys() <= wanted.keys() and before.keys() - wanted.keys()
