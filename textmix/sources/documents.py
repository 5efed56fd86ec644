"""Has a split's listing say which document each record is."""

import dataclasses
import functools
from collections.abc import Callable, Mapping

import numpy as np
import pyarrow as pa
from absl import logging

from textmix import files
from textmix.core.blocks import DOCUMENT, Block
from textmix.core.projection import Projection
from textmix.formats import id_fields
from textmix.readers import document_ids
from textmix.readers.chunks import ChunkReader, Listing, Location, changed_chunks


@functools.cache
def _warn_of_absence(field: str) -> None:
    logging.warning(
        "The records have no text or whole number in the id_field %r, so documents are named by "
        "their file and line.",
        field,
    )


class Documents:
    """The documents of one split.

    Args:
      listing: The split, with all its fields.
      id_field: The name or dotted path of the field with the ids.
      names: Gives the name of each file, by its path. It is called if a record states no id.
      in_order: Whether the chunks are read one after another.
    """

    def __init__(
        self,
        listing: Listing,
        id_field: str,
        names: Callable[[], Mapping[str, str]],
        in_order: bool,
    ):
        self._listing = listing
        self._names = functools.cache(names)
        self._in_order = in_order
        self._path = id_fields.path_in(listing.spec, id_field)
        self._reader = id_fields.IdReader(listing, self._path) if self._path else None
        if self._path is None and id_field != "id":
            _warn_of_absence(id_field)

    def _name_of(self, path: str) -> str:
        return self._names().get(path) or files.base_name(path)

    def with_stated_ids(self, wanted: Projection | None, may_recut: bool) -> Listing:
        """Returns the listing for a demand, with `Records.ids` if the records have the field."""
        if self._path is None:
            return self._listing.narrowed(wanted)
        return id_fields.with_ids(self._listing, wanted, self._path, may_recut)

    def namer(self, listing: Listing) -> document_ids.Namer:
        return document_ids.Namer(listing.chunks, self._name_of, self._in_order)

    def identified(self, wanted: Projection | None, may_recut: bool) -> Listing:
        """Returns the listing for a demand, which stamps its blocks and locates with ids."""
        listing = self.with_stated_ids(wanted, may_recut)
        namer = self.namer(listing)

        def stamp(block: Block, number: int, rows: np.ndarray, stated: pa.Array | None) -> None:
            block.meta[:, DOCUMENT] = document_ids.hashes(namer.ids(number, rows, stated))

        def where(number: int, chunk: ChunkReader, row: int) -> Location:
            rows = np.array([row])
            stated = self._reader.ids(number, rows) if self._reader else None
            text = namer.ids(number, rows, stated)[0].as_py()
            return chunk.where(row)._replace(id=text.decode(errors="backslashreplace"))

        def with_ids(number: int, chunk: ChunkReader) -> ChunkReader:
            return dataclasses.replace(chunk, where=functools.partial(where, number, chunk))

        chunks = changed_chunks(listing.chunks, with_ids)
        return dataclasses.replace(listing, chunks=chunks, stamp=stamp)
