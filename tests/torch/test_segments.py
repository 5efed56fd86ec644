"""The bounds of packed segments, and which of transformers' models keep to them."""

import itertools

import hypothesis
import pytest
import torch
import transformers
from hypothesis import strategies
from transformers.models.mixtral import modeling_mixtral

import textmix
from tests import lines
from tests.torch import trainers
from textmix import TextmixError
from textmix.torch import check_packing, cu_seqlens, model_inputs


def test_cumulative_lengths_count_the_padding_at_a_rows_end_as_a_segment():
    edges = cu_seqlens({"segment_ids": [[1, 1, 2, 0], [1, 1, 1, 1], [0, 0, 0, 0]]})
    assert (edges.tolist(), edges.dtype) == ([0, 2, 3, 4, 8, 12], torch.int32)


def test_a_gap_belongs_to_the_segment_before_it():
    assert cu_seqlens({"segment_ids": [[1, 0, 2, 2, 2, 0, 0, 0]]}).tolist() == [0, 2, 6, 8]
    assert cu_seqlens({"segment_ids": [[1, 1, 1, 0, 0, 0, 0, 0]]}, align=4).tolist() == [0, 4, 8]


def test_a_size_fixes_the_length_and_never_cuts():
    batch = {"segment_ids": [[1, 1, 2, 0]]}
    assert cu_seqlens(batch, size=6).tolist() == [0, 2, 3, 4, 4, 4]
    assert cu_seqlens(batch, size=4).tolist() == [0, 2, 3, 4]
    with pytest.raises(TextmixError, match="has 4 cumulative lengths, but size is 3"):
        cu_seqlens(batch, size=3)


@pytest.mark.parametrize("strategy", ["best_fit", "in_order", "concat"])
def test_aligned_rows_have_aligned_bounds_and_compile_once(tmp_path, strategy):
    lines.write(tmp_path)
    loader = lines.loader(pack=textmix.Packing(strategy, max_segments=3, align=8), num_epochs=1)
    graphs = []

    def counting_backend(graph, _):
        graphs.append(graph)
        return graph

    torch.compiler.reset()

    @torch.compile(backend=counting_backend)
    def step(cu_seq_lens_q, max_length_q, **_):
        return cu_seq_lens_q.diff() * max_length_q

    for batch in textmix.torch.Dataset(loader):
        assert not (cu_seqlens(batch, align=8) % 8).any()
        inputs = model_inputs(batch, size=6 * (3 + 1) + 1)
        is_token = batch["segment_ids"] > 0
        assert (inputs["labels"][inputs["position_ids"] == 0] == -100).all()
        assert inputs["seq_idx"][is_token].equal(batch["segment_ids"][is_token].int() - 1)
        step(**inputs)
    assert len(graphs) == 1


@hypothesis.given(
    strategies.lists(strategies.lists(strategies.integers(1, 4), max_size=3), min_size=1)
)
def test_model_inputs_describe_the_segments_from_which_rows_were_made(rows):
    segment_ids = []
    lengths = []
    for row in rows:
        ids = [number for number, size in enumerate(row, 1) for _ in range(size)]
        segment_ids.append(ids + [0] * (12 - len(ids)))
        lengths.append([size for size in [*row, 12 - len(ids)] if size])

    hypothesis.assume(max(map(len, rows)) > 1)
    inputs = model_inputs(dict.fromkeys(["input_ids", "labels", "segment_ids"], segment_ids))
    flat = list(itertools.chain(*lengths))
    assert inputs["cu_seq_lens_q"].tolist() == [0, *itertools.accumulate(flat)]
    assert inputs["max_length_q"] == max(flat)
    assert inputs["position_ids"].flatten().tolist() == [at for size in flat for at in range(size)]
    assert inputs["seq_idx"].dtype == torch.int32
    assert inputs["seq_idx"].tolist() == [
        [index for index, size in enumerate(row) for _ in range(size)] for row in lengths
    ]


ATTENTION = {"intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 2}
MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 16, "mamba_d_state": 8, "mamba_chunk_size": 8}
SOUND = ("llama", "gpt2", "mixtral")
FAMILIES = {
    "llama": ATTENTION,
    "gpt2": {"n_head": 2},
    "mixtral": ATTENTION,
    "lfm2": ATTENTION | {"layer_types": ["conv", "full_attention"]},
    "granitemoehybrid": ATTENTION | MAMBA | {"layer_types": ["mamba", "attention"]},
    "falcon_h1": ATTENTION | MAMBA | {"mamba_d_ssm": 64},
    "mamba": {"state_size": 4},
    "bloom": {"n_head": 2},
    "mpt": {"n_heads": 2},
}


def tiny(family):
    torch.manual_seed(0)
    sizes = {"vocab_size": 64, "hidden_size": 32, "num_hidden_layers": 2}
    config = transformers.AutoConfig.for_model(family, **sizes, **FAMILIES[family])
    return transformers.AutoModelForCausalLM.from_config(config)


def inputs_of(tokens, segment_ids):
    return model_inputs({"input_ids": [tokens], "labels": [tokens], "segment_ids": [segment_ids]})


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("family", SOUND)
def test_check_packing_accepts_a_sound_model_and_leaves_it_as_it_was(family, dtype):
    model = tiny(family).eval()
    packed = model(**inputs_of([3, 4, 5, 7, 8], [1, 1, 1, 2, 2])).logits[:, 3:]
    torch.testing.assert_close(packed, model(torch.tensor([[7, 8]])).logits)

    model.to(dtype).train()
    model.get_input_embeddings().eval()
    random_state = torch.get_rng_state()
    check_packing(model)
    assert model.training and not model.get_input_embeddings().training
    assert torch.get_rng_state().equal(random_state)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("family", sorted(FAMILIES.keys() - SOUND))
def test_check_packing_refuses_a_model_that_leaks_and_rows_of_one_example_work(family, dtype):
    """The hybrids would heed `seq_idx`, but only in kernels that need a GPU."""
    model = tiny(family).eval()
    padded = model(**inputs_of([3, 4, 5, 0, 0], [1, 1, 1, 0, 0])).logits[:, :3]
    torch.testing.assert_close(padded, model(torch.tensor([[3, 4, 5]]), use_cache=False).logits)

    with pytest.raises(TextmixError, match=r"does not keep packed examples apart.*pack=False"):
        check_packing(model.to(dtype))


def test_flat_rows_leave_out_the_padding_unless_they_have_a_size():
    tokens = [[3, 4, 5, 0], [0, 0, 0, 0], [6, 7, 0, 0]]
    segment_ids = [[1, 1, 2, 0], [0, 0, 0, 0], [1, 1, 0, 0]]
    batch = {"input_ids": tokens, "labels": tokens, "segment_ids": segment_ids}

    inputs = model_inputs(batch, flat=True)
    assert inputs["input_ids"].tolist() == [[3, 4, 5, 6, 7]]
    assert inputs["labels"].tolist() == [[-100, 4, -100, -100, 7]]
    assert inputs["position_ids"].tolist() == [[0, 1, 0, 0, 1]]
    assert inputs["seq_idx"].tolist() == [[0, 0, 1, 2, 2]]
    assert (inputs["cu_seq_lens_q"].tolist(), inputs["max_length_q"]) == ([0, 2, 3, 5], 2)

    fixed = model_inputs(batch, flat=True, size=8)
    assert fixed["input_ids"].shape == (1, 12)
    assert fixed["cu_seq_lens_q"].tolist() == [0, 2, 3, 4, 8, 10, 12, 12]


def test_a_balancing_loss_does_not_count_the_padding(tmp_path):
    lines.write(tmp_path)
    model = tiny("mixtral")
    model.resize_token_embeddings(259, mean_resizing=False)

    def balancing_loss(inputs):
        return model(**inputs, output_router_logits=True).aux_loss.item()

    # The reference runs each example alone, and gives transformers' loss all their router logits.
    (packed,) = lines.loader("short", num_epochs=1, batch_size=24)
    (padded,) = lines.loader("short", num_epochs=1, batch_size=24, pack=False)
    examples = [torch.tensor(row[row > 0])[None] for row in padded["input_ids"] if row.any()]
    routed = [model(tokens, output_router_logits=True).router_logits for tokens in examples]
    by_layer = tuple(torch.cat(layer) for layer in zip(*routed, strict=True))
    expected = modeling_mixtral.load_balancing_loss_func(by_layer, 8, 2).item()

    assert balancing_loss(model_inputs(padded)) == pytest.approx(expected, rel=1e-5)
    assert balancing_loss(model_inputs(packed, flat=True)) == pytest.approx(expected, rel=1e-5)
    assert balancing_loss(model_inputs(packed)) != pytest.approx(expected, rel=1e-2)


@pytest.mark.parametrize("flat", [False, True])
def test_a_batch_of_mere_padding_gives_finite_gradients(flat):
    """A finite run may end with one, on some of its ranks."""
    zeros = torch.zeros(2, 4, dtype=torch.long)
    batch = {"input_ids": zeros, "labels": zeros - 100, "segment_ids": zeros}
    model = tiny("mixtral")
    inputs = model_inputs(batch, flat=flat)
    model(**inputs, output_router_logits=True, num_items_in_batch=5).loss.backward()
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())


class TakesOneRow(torch.nn.Module):
    """Refuses cumulative lengths for several rows, as flash-linear-attention does on a GPU."""

    def __init__(self):
        super().__init__()
        self.model = trainers.llama()

    def forward(self, input_ids, **inputs):
        if "cu_seq_lens_q" in inputs and len(input_ids) != 1:
            raise ValueError("The batch size must be 1 with cu_seqlens.")
        return self.model(input_ids, **inputs)


@pytest.mark.parametrize("make_model", [trainers.deepseek, TakesOneRow])
def test_a_model_that_takes_one_row_passes_only_with_flat_rows(make_model):
    model = make_model()
    check_packing(model, flat=True)
    with pytest.raises(TextmixError, match="only in a single row"):
        check_packing(model)


def test_flat_rows_do_not_hide_a_leak():
    with pytest.raises(TextmixError, match="does not keep packed examples apart"):
        check_packing(tiny("mamba"), flat=True)
