"""Tokenizer folders whose configuration departs from their `tokenizer.json`."""

import dataclasses
import json
import shutil

GENERIC = {"tokenizer_class": "PreTrainedTokenizerFast"}


def token(content, **flags):
    plain = dict.fromkeys(["lstrip", "rstrip", "normalized", "single_word"], False)
    return {"content": content, "special": True, **plain, **flags}


_PIECES = ["<unk>", "<s>", "</s>", "▁", "[", "I", "]", "▁["]
LLAMA = {
    "version": "1.0",
    "added_tokens": [token(piece, id=index) for index, piece in enumerate(_PIECES[:3])],
    "normalizer": {
        "type": "Sequence",
        "normalizers": [
            {"type": "Prepend", "prepend": "▁"},
            {"type": "Replace", "pattern": {"String": " "}, "content": "▁"},
        ],
    },
    "model": {
        "type": "BPE",
        "unk_token": "<unk>",
        "vocab": {piece: index for index, piece in enumerate(_PIECES)},
        "merges": ["▁ ["],
    },
}
_LLAMA_CONFIG = {"tokenizer_class": "LlamaTokenizer", "eos_token": "</s>"}


@dataclasses.dataclass
class Case:
    """JSON files by name, beside SmolLM2's tokenizer if they have none, and what they must give."""

    files: dict
    text: str
    ids: list
    eos_id: int | None

    def written(self, folder, smol):
        shutil.copyfile(smol / "tokenizer.json", folder / "tokenizer.json")
        for name, content in self.files.items():
            (folder / f"{name}.json").write_text(json.dumps(content))
        return folder


def _configured(**config):
    return {"tokenizer_config": GENERIC | config}


CASES = {
    "an EOS only in added_tokens_decoder": Case(
        _configured(eos_token="<|eot|>", added_tokens_decoder={"49152": token("<|eot|>")}),
        "a<|eot|>",
        [81, 49152],
        49152,
    ),
    "an EOS in special_tokens_map": Case(
        _configured(eos_token="<|endoftext|>")
        | {"special_tokens_map": {"eos_token": "<|im_end|>"}},
        "a",
        [81],
        2,
    ),
    "tokens that are only named": Case(
        _configured(pad_token="<x>", eos_token="<|eot|>", additional_special_tokens=["<y>"]),
        "<x><|eot|><y>",
        [49153, 49152, 49154],
        49152,
    ),
    "added_tokens.json": Case(
        _configured() | {"added_tokens": {"<y>": 49153, "<x>": 49152}}, "<y>", [49153], None
    ),
    "a token that strips": Case(
        _configured(added_tokens_decoder={"2": token("<|im_end|>", rstrip=True)}),
        "a<|im_end|> b",
        [81, 2, 82],
        None,
    ),
    "Llama without its legacy space": Case(
        {"tokenizer": LLAMA, "tokenizer_config": _LLAMA_CONFIG | {"legacy": False}},
        "[<s>[I]",
        [7, 1, 4, 5, 6],
        2,
    ),
    "Llama with it": Case(
        {"tokenizer": LLAMA, "tokenizer_config": _LLAMA_CONFIG | {"legacy": True}},
        "[<s>[I]",
        [7, 1, 7, 5, 6],
        2,
    ),
    "Llama with no space at all": Case(
        {"tokenizer": LLAMA, "tokenizer_config": _LLAMA_CONFIG | {"add_prefix_space": False}},
        "[<s>[I]",
        [4, 1, 4, 5, 6],
        2,
    ),
}


def like_llama(folder, smol, **config):
    """Writes SmolLM2's tokenizer, made to start each text with BOS (id 3) as Llama's does."""
    spec = json.loads((smol / "tokenizer.json").read_text())
    bos = {"SpecialToken": {"id": "<repo_name>", "type_id": 0}}
    first, second = ({"Sequence": {"id": name, "type_id": 0}} for name in "AB")
    template = {
        "type": "TemplateProcessing",
        "single": [bos, first],
        "pair": [bos, first, bos, second],
        "special_tokens": {
            "<repo_name>": {"id": "<repo_name>", "ids": [3], "tokens": ["<repo_name>"]}
        },
    }
    byte_level = {"type": "ByteLevel", "add_prefix_space": True, "trim_offsets": False}
    spec["post_processor"] = {"type": "Sequence", "processors": [byte_level, template]}
    config = GENERIC | {"bos_token": "<repo_name>", "eos_token": "<|endoftext|>"} | config
    (folder / "tokenizer.json").write_text(json.dumps(spec))
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder
