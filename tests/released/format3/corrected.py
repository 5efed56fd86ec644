"""Runs whose data or BOS the release of format 3 gave otherwise, each saved after 9 steps.

`python -P -m tests.released.format3.corrected`, on that release as `generate.py` describes, writes
their states.
"""

import functools
import json
import pathlib
import tempfile

import huggingface_hub
import numpy as np

import textmix
from tests import chats, stored, tokenizer_folders
from tests.stored import E
from textmix import Feature, Task, preprocessors

STATES = pathlib.Path(__file__).parents[2] / "fixtures/released/format3/corrected.json"
IDS = textmix.PassThroughVocabulary(1 << 16, eos_id=E)  # Even a header passes for its ids.
STEPS = 9
COUNT = 40  # Example n starts with the id 100 + n.


def tokens_of(batch):
    (key,) = batch.keys() & {"decoder_target_tokens", "chosen_input_ids", "input_ids"}
    return batch[key][0].tolist()


def _ids(source, steps, length):
    task = Task("ids", source, {"targets": Feature(IDS)}, steps)
    return stored.loader(task, length, textmix.LMFeatureConverter(), shuffle=True)


def false_eos_in_rows(folder):
    np.save(folder / "a.npy", np.array([[100 + n, 1, 2, 3] for n in range(COUNT)], np.uint16))
    return _ids(textmix.TokenArrayDataSource(folder / "a.npy"), [preprocessors.append_eos], 4)


def rows_with_a_spare_token(folder):
    np.save(folder / "a.npy", np.array([[9, 100 + n, 1, 2, 3] for n in range(COUNT)], np.uint16))
    return _ids(textmix.TokenArrayDataSource(folder / "a.npy"), [], 4)


def second_eos(folder):
    records = [{"targets": [100 + n, 1, 2, E]} for n in range(COUNT)]
    return _ids(textmix.InMemoryDataSource({"train": records}), [preprocessors.append_eos], 4)


def llmc_header(folder):
    ids = np.array([[100 + n, 1, 2, E] for n in range(COUNT)], np.uint16)
    header = np.zeros(256, np.int32)
    header[:3] = 20240520, 1, ids.size
    (folder / "a.bin").write_bytes(header.tobytes() + ids.tobytes())
    return _ids(textmix.TokenArrayDataSource(folder / "a.bin", dtype="uint16", eos_id=E), [], 8)


def equal_pairs(folder):
    records = []
    for n in range(COUNT):
        records.append({"prompt": "!", "chosen": "a", "rejected": "a"})
        records.append({"prompt": chr(n + 40), "chosen": "a", "rejected": "b"})
    features = {}
    for side in ("chosen", "rejected"):
        features[side] = Feature(chats.BYTES)
        features[f"{side}_loss_mask"] = textmix.ContinuousFeature(aligned_with=side)
    source = chats.json_lines(folder / "a.jsonl", records)
    task = Task("pairs", source, features, [preprocessors.preference])
    return stored.loader(task, {"chosen": 4, "rejected": 4}, textmix.PreferenceFeatureConverter())


def texts_without_bos(folder, hub_file):
    vocabulary = textmix.HuggingFaceVocabulary(
        tokenizer_folders.like_llama(folder, chats.smol_folder(hub_file))
    )
    source = textmix.InMemoryDataSource({"train": [{"targets": "Hi"}] * COUNT})
    steps = [preprocessors.tokenize_and_append_eos]
    return stored.loader(Task("texts", source, {"targets": Feature(vocabulary)}, steps))


if __name__ == "__main__":
    runs = [false_eos_in_rows, rows_with_a_spare_token, second_eos, llmc_header, equal_pairs]
    makers = {run.__name__: run for run in runs}
    download = huggingface_hub.hf_hub_download
    makers["texts_without_bos"] = functools.partial(texts_without_bos, hub_file=download)

    saved = {}
    for name, make in makers.items():
        with tempfile.TemporaryDirectory() as folder, make(pathlib.Path(folder)) as loader:
            tokens = [tokens_of(next(loader)) for _ in range(STEPS)]
            saved[name] = {"state": loader.get_state(), "tokens": tokens}
    assert saved["second_eos"]["state"]["format_version"] == 3
    STATES.write_text(json.dumps(saved) + "\n")
