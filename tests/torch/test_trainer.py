"""`TrainerMixin` in one process."""

import os
import signal
import time

import accelerate
import pytest
import torch
import transformers

import textmix.torch
from tests import lines
from tests.torch import trainers
from textmix import ShardInfo, TextmixError


@pytest.fixture(autouse=True)
def files(tmp_path):
    lines.write(tmp_path)


def test_a_resumed_trainer_ends_with_the_weights_of_an_unbroken_one_even_with_dropout(tmp_path):
    def make(folder):
        return trainers.make(tmp_path / folder, trainers.llama(attention_dropout=0.5), max_steps=5)

    unbroken = make("run")
    unbroken.train()
    assert unbroken.train_dataset.loader.step == 10

    (tmp_path / "run/checkpoint-5").rename(tmp_path / "lost")
    resumed = make("run")
    resumed.train(resume_from_checkpoint=True)
    assert resumed.train_dataset.loader.step == 10
    weights = [trainer.model.state_dict() for trainer in (resumed, unbroken)]
    torch.testing.assert_close(*weights, rtol=0, atol=0)


def test_accumulated_batches_give_the_update_of_one_large_batch(tmp_path):
    accumulated = trainers.make(tmp_path / "a")
    large = trainers.make(
        tmp_path / "b", data=trainers.dataset(batch_size=12), gradient_accumulation_steps=1
    )
    for trainer in (accumulated, large):
        trainer.train()
    assert trainers.logged(accumulated, "loss") == pytest.approx(
        trainers.logged(large, "loss"), rel=1e-4
    )


@pytest.mark.parametrize("accepts_loss_kwargs", [True, False])
def test_the_evaluation_loss_is_the_mean_over_all_labels_every_time(tmp_path, accepts_loss_kwargs):
    trainer = trainers.make(tmp_path)
    trainer.train()
    trainer.model_accepts_loss_kwargs = accepts_loss_kwargs

    (everything,) = trainers.dataset(num_epochs=1, batch_size=64)
    with torch.no_grad():
        expected = float(trainer.model(**textmix.torch.model_inputs(everything)).loss)
    named = trainer.evaluate({"held_out": trainers.dataset(num_epochs=1, batch_size=5)})
    predicted = trainer.predict(trainer.eval_dataset)
    assert [
        trainer.evaluate()["eval_loss"],
        named["eval_held_out_loss"],
        predicted.metrics["test_loss"],
    ] == pytest.approx([expected] * 3, rel=1e-5)
    assert (predicted.label_ids >= 0).sum() == (everything["labels"] >= 0).sum()


def test_training_ends_and_saves_when_the_loader_does(tmp_path):
    batch_count = len(lines.rows(trainers.dataset(num_epochs=1)))
    trainer = trainers.make(
        tmp_path, data=trainers.dataset(num_epochs=1), max_steps=10**9, save_steps=100
    )
    trainer.train()
    last_step = -(-batch_count // 2)
    assert trainer.state.global_step == last_step
    assert (tmp_path / f"checkpoint-{last_step}/textmix_state.json").exists()


def test_a_checkpoint_of_other_data_or_with_no_state_is_refused(tmp_path):
    trainers.make(tmp_path, max_steps=3).train()
    changed = trainers.make(tmp_path, data=trainers.dataset(batch_size=4), save_strategy="no")
    with pytest.raises(TextmixError, match="batch_size was 6 and is now 4"):
        changed.train(resume_from_checkpoint=True)
    changed.train(resume_from_checkpoint=True, allow_changes=True)
    assert changed.train_dataset.loader.step == 12

    (tmp_path / "checkpoint-3/textmix_state.json").unlink()
    with pytest.raises(TextmixError, match="the data would start again"):
        trainers.make(tmp_path).train(resume_from_checkpoint=True)


def test_a_model_that_leaks_trains_only_on_rows_that_are_not_packed(tmp_path):
    config = transformers.BloomConfig(vocab_size=259, hidden_size=32, n_layer=1, n_head=2)
    model = transformers.BloomForCausalLM(config)
    with pytest.raises(TextmixError, match="BloomForCausalLM does not keep packed examples apart"):
        trainers.make(tmp_path, model).train()

    trainer = trainers.make(tmp_path, model, trainers.dataset(pack=False), eval_strategy="no")
    assert trainer.train().global_step == 6


def test_mistakes_that_would_train_or_evaluate_wrongly_are_refused(tmp_path):
    with pytest.raises(TextmixError, match="Rank 0 must read"):
        trainers.make(tmp_path, data=trainers.dataset(shard_info=ShardInfo(0, 2))).train()
    with pytest.raises(TextmixError, match="num_epochs=1"):
        trainers.make(tmp_path).evaluate(trainers.dataset())
    with pytest.raises(TextmixError, match="must come first"):
        type("Wrong", (transformers.Trainer, textmix.torch.TrainerMixin), {})

    arguments = transformers.TrainingArguments(str(tmp_path), max_steps=1, use_cpu=True)
    with pytest.raises(TextmixError, match=r"use textmix\.torch\.TrainerMixin"):
        transformers.Trainer(trainers.llama(), arguments, train_dataset=trainers.dataset()).train()


def test_a_trainer_that_has_not_joined_the_launched_ranks_is_refused(tmp_path, monkeypatch):
    trainer = trainers.make(tmp_path)
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("RANK", "1")
    with pytest.raises(TextmixError, match="use_cpu=True"):
        trainer.train()


def of_task(texts, task):
    return [text for text in texts if text.startswith(task)]


@pytest.mark.parametrize("make_model", [trainers.llama, trainers.deepseek])
def test_the_loss_of_each_task_is_that_of_its_examples_alone(tmp_path, make_model):
    """DeepSeek gets flat rows, which nobody has asked for."""
    data = trainers.dataset(task_ids=True)
    trainer = trainers.make(tmp_path, make_model(), data, max_steps=2, eval_steps=1)
    trainer.train()

    first_update = lines.texts(lines.rows(trainers.dataset(), 2))
    everything = lines.texts(lines.rows(trainers.dataset(num_epochs=1)))
    named = trainer.evaluate({"held_out": trainer.eval_dataset})
    for task in lines.NAMES:
        expected = trainers.loss_of_examples_alone(make_model(), of_task(first_update, task))
        first, second = trainers.logged(trainer, f"loss/{task}")
        assert first == pytest.approx(expected, rel=1e-5)
        assert second < first

        expected = trainers.loss_of_examples_alone(trainer.model, of_task(everything, task))
        evaluated = trainers.logged(trainer, f"eval_loss/{task}")[-1]
        assert [evaluated, named[f"eval_held_out_loss/{task}"]] == pytest.approx([expected] * 2)


def test_a_model_that_gives_no_logits_trains_without_the_losses_of_tasks(tmp_path):
    def as_a_fused_loss(model, arguments, output):
        output.logits = output.logits if output.loss is None else None

    model = trainers.llama()
    model.register_forward_hook(as_a_fused_loss)
    trainer = trainers.make(tmp_path, model, trainers.dataset(task_ids=True), eval_strategy="no")
    assert trainer.train().global_step == 6
    assert trainers.logged(trainer, "loss/short") == []


def test_flat_rows_can_be_asked_for_and_give_the_same_losses(tmp_path):
    shapes = set()
    in_rows = trainers.make(tmp_path / "rows", max_steps=2)
    flat = trainers.make(tmp_path / "flat", max_steps=2)
    flat.flat_rows = True
    flat.model.lm_head.register_forward_pre_hook(lambda _, given: shapes.add(len(given[0])))
    for trainer in (in_rows, flat):
        trainer.train()
    assert shapes == {1}
    for key in ("loss", "eval_loss"):
        assert trainers.logged(flat, key) == pytest.approx(trainers.logged(in_rows, key), rel=1e-5)


@pytest.mark.parametrize(
    ("event", "saved_step"), [("on_log", 2), ("on_substep_end", 2), ("on_optimizer_step", 3)]
)
def test_a_checkpoint_after_sigterm_holds_the_position_of_its_step(tmp_path, event, saved_step):
    """The Trainer saves as an update begins, before its optimizer steps, or as it ends."""
    options = {"max_steps": 4, "save_steps": 100, "eval_strategy": "no"}
    killed = trainers.make(tmp_path / "run", enable_jit_checkpoint=True, **options)
    (manager,) = (
        callback.jit_manager
        for callback in killed.callback_handler.callbacks
        if hasattr(callback, "jit_manager")
    )
    manager.kill_wait = 0

    def send_sigterm(args, state, control, **kwargs):
        if state.global_step == 2:
            os.kill(os.getpid(), signal.SIGTERM)
            while not manager.is_checkpoint_requested:
                time.sleep(0.01)
            setattr(sender, event, lambda *args, **kwargs: None)

    sender = transformers.TrainerCallback()
    setattr(sender, event, send_sigterm)
    killed.add_callback(sender)
    handler = manager._original_sigterm_handler
    try:
        killed.train()
    finally:
        signal.signal(signal.SIGTERM, handler)

    resumed = trainers.make(tmp_path / "run", **options)
    resumed.train(resume_from_checkpoint=str(tmp_path / f"run/checkpoint-{saved_step}"))
    unbroken = trainers.make(tmp_path / "unbroken", **options)
    unbroken.train()
    assert resumed.train_dataset.loader.step == 8
    weights = [trainer.model.state_dict() for trainer in (resumed, unbroken)]
    torch.testing.assert_close(*weights, rtol=0, atol=0)


@pytest.mark.parametrize("num_epochs", [None, 1])
def test_each_trial_of_a_search_trains_on_the_same_data(tmp_path, num_epochs):
    class Prunes(transformers.TrainerCallback):
        def on_step_end(self, *args, **kwargs):
            trainer.train_dataset.loader.set_rates({"short": 1})
            raise InterruptedError

    data = trainers.dataset(num_epochs=num_epochs)
    trainer = trainers.make(tmp_path, data=data, max_steps=2, eval_strategy="no")
    trainer.model_init = lambda: trainers.llama()
    trainer.train()
    first = trainers.logged(trainer, "loss")

    trainer.add_callback(Prunes)
    with pytest.raises(InterruptedError):
        trainer.train()
    trainer.remove_callback(Prunes)

    trainer.train()
    assert trainers.logged(trainer, "loss") == first
    assert len(first) == 2


def test_a_loader_that_was_moved_between_two_trainings_stays_where_it_is(tmp_path):
    trainer = trainers.make(tmp_path, max_steps=1)
    trainer.train()
    trainer.train_dataset.loader.seek(10)
    trainer.train()
    assert trainer.train_dataset.loader.step == 12


def test_deepspeeds_sequence_parallelism_is_refused_even_without_packing(tmp_path, monkeypatch):
    trainer = trainers.make(tmp_path, data=trainers.dataset(pack=False))
    layout = accelerate.ParallelismConfig(sp_size=2, sp_backend="deepspeed")
    monkeypatch.setattr(trainer.accelerator.state, "parallelism_config", layout)
    with pytest.raises(TextmixError, match="does not support DeepSpeed's sequence parallelism"):
        trainer.get_train_dataloader()
