"""A cached task "a" with the tokens of `numbered`, whose files change at random."""

import itertools

import pyarrow as pa
import pyarrow.parquet as pq

import textmix
from tests.helpers import feature
from tests.loader.numbered import SPAN
from textmix.cache.format import versions


class ChangingFiles:
    """It adds the tokens of each document that it makes to `documents`, by the document's name."""

    def __init__(self, chance, folder, documents):
        self.has_ids = chance.random() < 0.5
        self._chance = chance
        self._folder = folder
        self._documents = documents
        self._longest = chance.choice([5, 60])
        self._most = chance.choice([4, 15, 50])
        self._indices = itertools.count()
        self._files = {}  # From each path to the names of its documents.
        self._deleted = []

        (folder / "a").mkdir()
        self._add()
        self._add()
        steps = [textmix.CacheDatasetPlaceholder()]
        if chance.random() < 0.25:  # It is then streamed.
            steps.append(textmix.preprocessors.filter_python(bool))
        source = textmix.ParquetDataSource({"train": folder / "a/*"})
        self._task = textmix.TaskRegistry.add("a", source, {"targets": feature()}, steps)
        textmix.cache_task(self._task, folder / "cache")

    @property
    def present(self):
        return set(itertools.chain(*self._files.values()))

    def _new_documents(self, count):
        names = []
        for index in itertools.islice(self._indices, count):
            names.append(f"a-{index}")
            size = self._chance.randint(1, self._longest)
            self._documents[names[-1]] = [(index + 1) * SPAN + position for position in range(size)]
        return names

    def _new_path(self):
        return self._folder / "a" / f"{self._chance.randrange(10**9)}.parquet"

    def _write(self, path, names, compression="none"):
        fields = {"targets": pa.array(map(self._documents.get, names), pa.list_(pa.int32()))}
        if self.has_ids:
            fields["id"] = names
        pq.write_table(pa.table(fields), path, compression=compression)
        self._files[path] = names

    def _taken_out(self):
        path = self._chance.choice(sorted(self._files))
        path.unlink()
        return path, self._files.pop(path)

    def _add(self):
        self._write(self._new_path(), self._new_documents(self._chance.randint(1, self._most)))

    def _edit(self):
        path, names = self._taken_out()
        start = self._chance.randint(0, len(names))
        self._write(path, [*names[:start], *self._new_documents(2), *names[start + 3 :]])

    def _rename(self):
        path = self._chance.choice(sorted(self._files))
        self._files[path.rename(self._new_path())] = self._files.pop(path)

    def _recompress(self):
        self._write(*self._taken_out(), self._chance.choice(["gzip", "zstd"]))

    def _cut(self):
        _, names = self._taken_out()
        for part in filter(None, [names[::2], names[1::2]]):
            self._write(self._new_path(), part)

    def _delete(self):
        if len(self._files) > 1:
            self._deleted.append(self._taken_out())

    def _put_back(self):
        if self._deleted:
            self._write(*self._deleted.pop())

    def change_and_build(self):
        changes = [self._add, self._edit, self._rename, self._recompress, self._cut]
        for change in self._chance.sample([*changes, self._delete, self._put_back], 2):
            change()
        textmix.cache_task(self._task, self._folder / "cache")

    def prune(self):
        versions.prune(str(self._folder / "cache" / "a"))
