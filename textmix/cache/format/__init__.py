"""The files of a cache: manifests, shards, ledgers and versions."""
