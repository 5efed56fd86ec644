"""A TFDS dataset and a vocabulary, made from text that every Python has."""

import importlib
import inspect
import io
import os
import platform
import pydoc_data.topics
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock
import platformdirs
import sentencepiece
import tensorflow_datasets as tfds

VOCAB_SIZE = 2000
_MODULES = (
    "argparse ast base64 calendar codecs collections configparser contextlib copy csv dataclasses "
    "datetime difflib doctest email.message email.utils enum fileinput fnmatch fractions ftplib "
    "functools gettext glob gzip heapq http.client http.cookiejar imaplib inspect ipaddress json "
    "locale logging logging.handlers mailbox mimetypes operator optparse os pathlib pdb pickle "
    "pkgutil platform pprint pydoc queue random re shlex shutil smtplib socket socketserver "
    "statistics string subprocess tarfile tempfile textwrap threading timeit tokenize traceback "
    "typing unittest urllib.parse urllib.request uuid warnings weakref xml.etree.ElementTree "
    "zipfile"
)


def folder() -> Path:
    """Returns where the demo keeps its files. The text differs between releases of Python."""
    home = os.environ.get("TEXTMIX_HOME") or platformdirs.user_cache_dir("textmix")
    return Path(home, "demo", platform.python_version())


def _topics() -> Iterator[dict[str, str]]:
    """Yields each paragraph of the topics that `help()` shows."""
    seen = set()
    for topic, page in sorted(pydoc_data.topics.topics.items()):
        for paragraph in page.split("\n\n"):
            if len(text := " ".join(paragraph.split())) >= 80 and text not in seen:
                seen.add(text)
                yield {"name": topic, "text": text}


def _docstrings() -> Iterator[dict[str, str]]:
    """Yields each public function and method with the first paragraph of its docstring."""
    for module in map(importlib.import_module, _MODULES.split()):
        classes = [value for value in vars(module).values() if inspect.isclass(value)]
        members = [value for owner in (module, *classes) for value in vars(owner).values()]
        for function in dict.fromkeys(filter(inspect.isfunction, members)):
            own = function.__module__.startswith(module.__name__)
            if own and function.__doc__ and not function.__name__.startswith("_"):
                arguments = ", ".join(inspect.signature(function).parameters)
                summary = " ".join(function.__doc__.strip().split("\n\n")[0].split())
                name = f"{module.__name__}.{function.__qualname__}({arguments})"
                yield {"name": name, "text": summary}


_TEXTS = {"topics": _topics, "docstrings": _docstrings}


class TextmixDemo(tfds.core.GeneratorBasedBuilder):
    """The documentation of Python's standard library, by the Python Software Foundation."""

    VERSION = tfds.core.Version("1.0.0")
    BUILDER_CONFIGS = [tfds.core.BuilderConfig(name=name) for name in _TEXTS]

    def _info(self) -> Any:
        features = {"name": tfds.features.Text(), "text": tfds.features.Text()}
        return tfds.core.DatasetInfo(builder=self, features=tfds.features.FeaturesDict(features))

    def _split_generators(self, dl_manager: Any) -> dict[str, Any]:
        return {split: self._generate_examples(split) for split in ("train", "validation")}

    def _generate_examples(self, split: str) -> Iterator[tuple[int, dict[str, str]]]:
        for index, example in enumerate(_TEXTS[self.builder_config.name]()):
            if (index % 20 == 0) == (split == "validation"):
                yield index, example


class ModelFile(os.PathLike):
    """The path of the demo's SentencePiece model, which is trained when first asked for."""

    def __fspath__(self) -> str:
        path = folder() / "vocabulary.model"
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            with filelock.FileLock(path.with_suffix(".lock")):
                if not path.exists():
                    (partial := path.with_suffix(".partial")).write_bytes(_trained())
                    partial.replace(path)
        return str(path)


def _trained() -> bytes:
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=(t for make in _TEXTS.values() for each in make() for t in each.values()),
        model_writer=model,
        vocab_size=VOCAB_SIZE,
        character_coverage=1.0,
        pad_id=0,
        eos_id=1,
        unk_id=2,
        bos_id=-1,
        num_threads=2,
        minloglevel=2,
    )
    return model.getvalue()
