import gzip

import pytest
import tensorflow as tf
from hypothesis import example, given, settings
from hypothesis import strategies as st

import textmix
from textmix import TextmixError
from textmix.service import graphs


def lines_in_graph(source):
    graph = graphs.graph_of(source, "train")(0)
    records = graph.records(tf.constant(0, tf.int64))
    return list((records.map(graph.decode) if graph.decode else records).as_numpy_iterator())


@settings(max_examples=15)
@given(
    st.lists(st.sampled_from(["a", "é", "\n", "\r\n", "\r", "\ufeff", "\uffff", "\U0001f600"])),
    st.sampled_from([0, 1, 2]),
    st.booleans(),
    st.integers(0, 1),
)
@example([], 0, True, 0)
@example(["\ufeff"], 0, False, 0)
@example(["\ufeff", "\ufeff", "\n", "\ufeff", "\uffff", "\ufffe", "\x00", "\r"], 0, True, 0)
@example(["a", "\r\n", "é", "\n"], 1, False, 1)
@example(["a", "\n"], 0, False, 1)
@pytest.mark.slow
def test_lines_in_a_graph_are_those_of_the_local_reader(
    tmp_path_factory, parts, header, packed, long
):
    data = (("x" * 63 + "\n") * 4095 + "y" * 62) * long + "".join(parts)  # Up to a block's edge.
    path = tmp_path_factory.mktemp("lines") / ("text.gz" if packed else "text")
    path.write_bytes(gzip.compress(data.encode()) if packed else data.encode())
    source = textmix.TextLineDataSource({"train": path}, header)
    if "\r" in data and "\n" not in data:
        with pytest.raises(TextmixError, match="end in CR alone"):
            lines_in_graph(source)
    else:
        expected = list(source.get_dataset(shuffle=False).as_numpy_iterator())
        assert lines_in_graph(source) == expected
