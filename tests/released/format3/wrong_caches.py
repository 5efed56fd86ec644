"""Tasks of which the release of format 3 cached wrong examples, and others that look like them.

`python -P -m tests.released.format3.wrong_caches`, on that release as `generate.py` describes,
writes their caches.
"""

import functools
import json
import pathlib
import shutil
import tempfile

import textmix
from textmix import Feature, Task, preprocessors

ARCHIVE = pathlib.Path(__file__).parents[2] / "fixtures/released/format3/wrong_caches.tar.xz"
BYTES = textmix.ByteVocabulary()
TEMPLATE = "{% for m in messages %}{{ m.role }}:{{ m.content }}</s>{% endfor %}"
TEMPLATE += "{% if add_generation_prompt %}assistant:{% endif %}"


def _masked(*keys):
    masks = {key: "loss_mask" if key == "targets" else f"{key}_loss_mask" for key in keys}
    features = {key: Feature(BYTES) for key in keys}
    return features | {masks[key]: textmix.ContinuousFeature(aligned_with=key) for key in keys}


def _task(name, records, features, *steps):
    source = textmix.InMemoryDataSource({"train": records})
    return Task(name, source, features, [*steps, textmix.CacheDatasetPlaceholder()])


def _completions(name, written):
    prompt = written([{"role": "user", "content": "Hi"}])
    completion = written([{"role": "assistant", "content": "Yo"}])
    step = functools.partial(preprocessors.completion, template=TEMPLATE)
    return _task(name, [{"prompt": prompt, "completion": completion}], _masked("targets"), step)


def _pairs(name, *rejected):
    records = [{"prompt": "Hi", "chosen": "a", "rejected": text} for text in rejected]
    return _task(name, records, _masked("chosen", "rejected"), preprocessors.preference)


def _column(name, ids):
    return _task(name, [{"targets": ids}], {"targets": Feature(BYTES)}, preprocessors.append_eos)


def wrong():
    return [
        _completions("json_text", json.dumps),
        _pairs("equal_pairs", "b", "a"),
        _column("second_eos", [5, 6, 1]),
    ]


def right():
    return [_completions("messages", list), _pairs("pairs", "b", "c"), _column("one_eos", [5, 6])]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        for task in wrong() + right():
            textmix.cache_task(task, folder)
        shutil.make_archive(str(ARCHIVE).removesuffix(".tar.xz"), "xztar", folder)
