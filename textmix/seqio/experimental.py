"""The names of `seqio.experimental`."""

from textmix import FewshotDataSource, fewshot_preprocessor

__all__ = ["FewshotDataSource", "fewshot_preprocessor"]
