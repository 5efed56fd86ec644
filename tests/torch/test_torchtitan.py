"""torchtitan's parts on a loader's microbatches. Its whole trainer needs a GPU."""

import itertools
import json

import pytest
import torch

import textmix
from tests import lines
from tests.torch.on_ranks import launched
from tests.torch.titan_runs import ROW, DataLoader, build, checkpointer, rows_of_steps
from textmix import TextmixError

# isort: split
from torchtitan.components.loss import CrossEntropyLoss
from torchtitan.config import ParallelismConfig
from torchtitan.distributed import ParallelismContext
from torchtitan.models import llama3
from torchtitan.models.common.attention import create_varlen_metadata_for_document


@pytest.fixture(autouse=True)
def files(tmp_path):
    lines.write(tmp_path)


def test_a_microbatch_is_flat_with_shifted_labels_and_positions_that_restart():
    records = [{"inputs": [7], "targets": [3, 4]}, {"inputs": [8], "targets": [5]}]
    feature = textmix.Feature(textmix.PassThroughVocabulary(9), add_eos=False)
    features = {"inputs": feature, "targets": feature}
    config = DataLoader.Config(
        name=textmix.Task("pairs", textmix.InMemoryDataSource({"train": records}), features),
        num_tokens_per_train_step=14,
        sequence_length={"inputs": 3, "targets": 4},
        shuffle=False,
        repeat=False,
    )
    assert json.loads(json.dumps(config.to_dict()))["num_tokens_per_train_step"] == 14

    sizes = {"max_context_length": 7, "num_tokens_per_microbatch": 14}
    (microbatch,) = config.build(dp_world_size=1, dp_rank=0, tokenizer=None, **sizes)
    assert microbatch.input.tolist() == [7, 3, 4, 8, 5, 0, 0] + [0] * 7
    assert microbatch.labels.tolist() == [3, 4, -100, 5] + [-100] * 10
    assert microbatch.positions.tolist() == [0, 1, 2, 0, 1, 0, 1, *range(7)]
    assert microbatch.padding_mask.tolist() == [False] * 5 + [True] * 9
    assert (microbatch.loss_token_counts, microbatch.routing_token_counts.tolist()) == (3, [5])


@pytest.fixture
def one_rank(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setattr("torchtitan.distributed.parallelism_context.device_type", "cpu")
    store = torch.distributed.HashStore()
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    yield
    torch.distributed.destroy_process_group()


def test_its_model_and_loss_give_each_document_the_loss_that_it_has_alone(one_rank):
    parallelism = ParallelismConfig()
    degrees = dict.fromkeys(["dp_replicate", "dp_shard", "cp", "tp", "pp", "ep", "world_size"], 1)
    context = ParallelismContext(**degrees, enable_sequence_parallel=False)
    config = llama3.build_model_config(
        "debugmodel", parallelism=parallelism, seq_len=ROW, attn_backend="flex"
    )
    del config.layers[1:]
    torch.manual_seed(0)
    model = config.build()
    model.init_states()
    loss_function = CrossEntropyLoss.Config().build()

    @torch.no_grad()
    @torch.compiler.set_stance("force_eager")
    def summed_loss(inputs):
        tokens, labels, options, _ = model.preprocess_inputs(
            inputs, parallelism_context=context, parallelism=parallelism
        )
        return float(loss_function(model(tokens, **options), labels)[0])

    microbatch = next(iter(build()))
    texts = lines.texts([[microbatch.input.tolist()]])
    alone = 0.0
    for text in texts:
        tokens = torch.tensor([*textmix.ByteVocabulary().encode(text), 1])
        positions = torch.arange(len(text))
        alone += summed_loss({"input": tokens[:-1], "labels": tokens[1:], "positions": positions})

    assert len(texts) > 2
    assert microbatch.loss_token_counts == sum(map(len, texts))
    assert summed_loss(microbatch.to_input_dict("cpu")) == pytest.approx(alone, rel=1e-5)


@pytest.mark.parametrize("packing", [textmix.Packing(), textmix.Packing("concat", align=4)])
def test_no_microbatch_has_more_documents_than_cuda_graphs_have_room_for(packing):
    loader = build(max_num_documents=5, packing=packing, num_mtp_layers=1)
    for microbatch in itertools.islice(loader, 20):
        metadata = create_varlen_metadata_for_document(
            microbatch.positions,
            padding_mask=microbatch.padding_mask,
            max_num_documents=loader.max_num_documents,
            max_context_length=ROW,
        )
        starts = (microbatch.positions == 0).nonzero().flatten().tolist()
        assert metadata.cu_seq_q.unique().tolist() == [*starts, 2 * ROW]
        assert microbatch.loss_token_counts.shape == (2,)


@pytest.mark.slow
def test_its_checkpoint_resumes_on_another_number_of_ranks(tmp_path):
    alone = build()
    rows_of_steps(alone, 3)
    checkpointer(alone, tmp_path / "one rank").save(3)

    first, second = launched(tmp_path, "torchtitan", 2)
    assert lines.joined([first["from one"], second["from one"]]) == rows_of_steps(alone, 4)
    assert first["tensor parallel"] == second["tensor parallel"]

    unbroken = {
        "data parallel": lines.joined([first["data parallel"], second["data parallel"]]),
        "tensor parallel": first["tensor parallel"],
    }
    for layout, expected in unbroken.items():
        resumed = build(microbatch_rows=4)
        assert checkpointer(resumed, tmp_path / layout).load()
        assert rows_of_steps(resumed, 4) == expected


def test_sizes_that_do_not_fit_the_trainers_are_refused():
    with pytest.raises(TextmixError, match="a multiple of 192, which is a microbatch for each"):
        build(rank_count=3)
    with pytest.raises(TextmixError, match="max_num_documents is 1, but a microbatch has 2 rows"):
        build(max_num_documents=1)
    with pytest.raises(TextmixError, match="but a row has 32"):
        build(sequence_length={"targets": 16})

    loader = build()
    next(iter(loader))
    with pytest.raises(TextmixError, match="the trainer's num_tokens_per_train_step"):
        loader.state_dict()
