"""The one file layer, for local paths and for URLs such as `s3://...`.

Every function here retries passing faults, raises a `StorageError` that names the path and the
cause, and never reports a failure as a missing file.
"""

from textmix.files.access import open_file, read, remove, replacing, write
from textmix.files.failures import AccessDeniedError, MissingFileError, StorageError, retried
from textmix.files.listing import (
    Listed,
    exists,
    is_file,
    list_files,
    match,
    names_in,
    pinned,
    require,
)
from textmix.files.paths import (
    DescribedFile,
    File,
    PathLike,
    Patterns,
    as_patterns,
    base_name,
    home,
    is_remote,
    join,
    locate,
)
from textmix.files.stores import map_requests, time_written
