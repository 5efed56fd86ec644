"""OLMo-core's `Trainer` on a loader's batches."""

import pytest
import torch
from olmo_core.data.utils import get_labels
from olmo_core.train import Duration

import textmix
from tests import lines
from tests.torch import olmo_runs
from tests.torch.olmo_runs import even_loader, fit, recorded
from tests.torch.on_ranks import launched
from textmix import TextmixError
from textmix.torch.olmo_core import DataLoader


@pytest.fixture(autouse=True)
def files(tmp_path):
    lines.write(tmp_path)


@pytest.mark.slow
def test_two_ranks_double_the_batch_and_one_resumes_with_the_unbroken_losses(tmp_path):
    first, second = launched(tmp_path, "olmo_core", 2)
    rows = lines.joined([first["growing"]["rows"], second["growing"]["rows"]])
    losses = first["growing"]["losses"]
    assert list(map(len, rows)) == [2, 2, 2, 4, 4, 4, 4]
    assert losses[-1] < losses[0] - 1

    # Before the change, at it, and after it, when the learning rate must be scaled again.
    for step in (2, 3, 4):
        checkpoint = tmp_path / f"growing/step{step}"
        resumed = fit(tmp_path / f"from{step}", even_loader(), Duration.steps(7), checkpoint, 3)
        assert recorded(resumed)["rows"] == rows[step:]
        assert recorded(resumed)["losses"] == pytest.approx(losses[step:], rel=1e-4)
        assert resumed.global_train_tokens_seen == 22 * olmo_runs.ROW

    assert lines.texts(second["finite"]["rows"]) == []
    assert len(lines.texts(first["finite"]["rows"])) == 2 * lines.LINES
    assert first["is finite"] and second["is finite"]


@pytest.mark.parametrize("pack", [True, textmix.Packing(align=4), False])
def test_each_document_has_the_losses_that_it_has_alone(pack):
    model = olmo_runs.make_module().model
    batch = next(iter(DataLoader(lines.loader(pack=pack))))

    @torch.no_grad()
    def losses(batch):
        labels = get_labels(batch)
        bounds = {key: batch[key] for key in ("doc_lens", "max_doc_lens") if key in batch}
        with olmo_runs.with_document_masks():
            logits = model(batch["input_ids"], **bounds)
        return torch.nn.functional.cross_entropy(logits.mT, labels, reduction="none")[labels >= 0]

    texts = lines.texts(lines.rows([batch]))
    documents = [torch.tensor([[*textmix.ByteVocabulary().encode(text), 1]]) for text in texts]
    alone = torch.cat([losses({"input_ids": document}) for document in documents])
    torch.testing.assert_close(losses(batch), alone)

    unmasked = next(iter(DataLoader(lines.loader(pack=pack), document_masks=False)))
    assert torch.allclose(losses(unmasked), alone, atol=1e-4) == (pack is False)


def test_an_epoch_is_a_pass_over_a_finite_loader_wherever_the_run_resumes(tmp_path):
    def fit_epochs(folder, **options):
        loader = lines.loader("short", batch_size=4, num_epochs=1)
        return recorded(fit(tmp_path / folder, loader, Duration.epochs(2), **options))

    epoch_steps = len(lines.rows(lines.loader("short", batch_size=4, num_epochs=1)))
    saves = [epoch_steps, epoch_steps + 1]
    unbroken = fit_epochs("unbroken", saves=saves)
    texts = lines.texts(unbroken["rows"])
    first_epoch = texts[: lines.LINES]
    second_epoch = texts[lines.LINES :]
    assert sorted(first_epoch) == sorted(second_epoch) and first_epoch != second_epoch

    for step in saves:
        resumed = fit_epochs(f"from{step}", load_path=tmp_path / f"unbroken/step{step}")
        assert resumed["rows"] == unbroken["rows"][step:]
        assert resumed["losses"] == pytest.approx(unbroken["losses"][step:])


def test_other_data_another_converter_and_a_batch_of_half_a_row_are_refused():
    state = DataLoader(lines.loader()).state_dict()
    with pytest.raises(TextmixError, match="seed was 0 and is now 1"):
        DataLoader(lines.loader(seed=1)).load_state_dict(state)
    with pytest.raises(TextmixError, match="load_trainer_state=False"):
        DataLoader(lines.loader()).load_state_dict({"tokens_processed": 0})
    with pytest.raises(TextmixError, match="no whole number of rows of 32"):
        DataLoader(lines.loader()).global_batch_size = 48
    with pytest.raises(TextmixError, match="CausalLMFeatureConverter"):
        DataLoader(textmix.Loader("lines", sequence_length={"targets": 32}, batch_size=2))
