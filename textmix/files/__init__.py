"""The one file layer, for local paths and for URLs such as `s3://...`."""

from textmix.files.access import (
    File,
    PathLike,
    Patterns,
    as_patterns,
    exists,
    home,
    is_remote,
    join,
    list_files,
    locate,
    map_requests,
    match,
    open_file,
    read,
    remove,
    replacing,
    require,
    write,
)
