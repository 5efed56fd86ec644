import json

import pytest

import textmix
from textmix import preprocessors

STEPS = (preprocessors.tokenize, preprocessors.append_eos_after_trim)


@pytest.fixture
def add(tmp_path):
    """Returns a function that registers a task over a JSON Lines file, a token a byte."""

    def register(name, examples, steps=STEPS, features=None, split="train"):
        examples = [{"targets": each} if isinstance(each, str) else each for each in examples]
        path = tmp_path / f"{len(textmix.TaskRegistry.names())}.jsonl"
        path.write_text("".join(json.dumps(each) + "\n" for each in examples))
        feature = textmix.Feature(textmix.ByteVocabulary())
        features = features or dict.fromkeys(examples[0], feature)
        source = textmix.JsonlDataSource({split: path})
        return textmix.TaskRegistry.add(name, source, features, list(steps))

    return register
