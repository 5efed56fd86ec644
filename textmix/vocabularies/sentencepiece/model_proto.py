"""The fields of a SentencePiece model file that textmix reads or changes.

sentencepiece's own generated module needs a newer protobuf than Beam allows, so the fields are
declared here. Those left out pass through unchanged.
"""

from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

UNIGRAM = 1
BPE = 2
NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)

_Field = descriptor_pb2.FieldDescriptorProto

# Each field is (name, number, type, default).
_MESSAGES: dict[str, list[tuple[str, int, str, str | None]]] = {
    "Piece": [
        ("piece", 1, "BYTES", None),
        ("score", 2, "FLOAT", None),
        ("type", 3, "INT32", "1"),
    ],
    "TrainerSpec": [
        ("model_type", 3, "INT32", "1"),
        ("treat_whitespace_as_suffix", 24, "BOOL", None),
        ("byte_fallback", 35, "BOOL", None),
    ],
    "NormalizerSpec": [
        ("name", 1, "STRING", None),
        ("precompiled_charsmap", 2, "BYTES", None),
        ("add_dummy_prefix", 3, "BOOL", "true"),
        ("remove_extra_whitespaces", 4, "BOOL", "true"),
        ("escape_whitespaces", 5, "BOOL", "true"),
    ],
    "Model": [
        ("pieces", 1, "Piece", None),
        ("trainer_spec", 2, "TrainerSpec", None),
        ("normalizer_spec", 3, "NormalizerSpec", None),
    ],
}


def _declare() -> descriptor_pool.DescriptorPool:
    file = descriptor_pb2.FileDescriptorProto(name="model.proto", syntax="proto2")
    for message_name, fields in _MESSAGES.items():
        message = file.message_type.add(name=message_name)
        for name, number, kind, default in fields:
            label = _Field.LABEL_REPEATED if name == "pieces" else _Field.LABEL_OPTIONAL
            field = message.field.add(name=name, number=number, label=label, default_value=default)
            if kind in _MESSAGES:
                field.type = _Field.TYPE_MESSAGE
                field.type_name = f".{kind}"
            else:
                field.type = getattr(_Field, f"TYPE_{kind}")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return pool


_POOL = _declare()
Model: Any = message_factory.GetMessageClass(_POOL.FindMessageTypeByName("Model"))
NormalizerSpec: Any = message_factory.GetMessageClass(_POOL.FindMessageTypeByName("NormalizerSpec"))
