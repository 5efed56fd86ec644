"""Lets a transformers `Trainer` read a loader's batches as they are, and resume them."""

import json
import os
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

import torch

from textmix import files
from textmix.core.errors import TextmixError
from textmix.core.shards import ShardInfo
from textmix.loader import saves
from textmix.loader.loader import Loader
from textmix.torch import ranks
from textmix.torch.dataset import Dataset, as_tensors
from textmix.torch.leaks import check_packing, needs_flat_rows
from textmix.torch.segments import kept_positions, model_inputs
from textmix.torch.task_losses import TaskLosses

_STATE_FILE = "textmix_state.json"

State = dict[str, Any]


class _UpdateStart(NamedTuple):
    """Where the loader was before it gave the batches of the update that follows `global_step`."""

    global_step: int
    state: State


class _LastTraining(NamedTuple):
    """Where a call of `train` found the loader, and where it left it."""

    before: State
    after: State


class _Batches:
    """Stands for a `DataLoader`, which would draw from PyTorch's random state at each loop."""

    def __init__(self, dataset: Dataset, is_flat: Callable[[Loader], bool]):
        self.dataset = dataset
        self._is_flat = is_flat

    def __iter__(self) -> Iterator[dict[str, Any]]:
        flat = self._is_flat(self.dataset.loader)
        for batch in map(as_tensors, self.dataset.loader):
            inputs = model_inputs(batch, flat=flat)
            if "task_ids" in batch:  # The step takes them out again, before it calls the model.
                task_ids = batch["task_ids"]
                if flat:
                    task_ids = task_ids[kept_positions(batch["segment_ids"])].unsqueeze(0)
                inputs["task_ids"] = task_ids
            yield inputs


def _packs(loader: Loader) -> bool:
    converter = loader.feature_converter
    return converter is None or bool(converter.pack)


class TrainerMixin:
    """Makes a `transformers.Trainer` train and evaluate on a `textmix.torch.Dataset`.

        class Trainer(textmix.torch.TrainerMixin, transformers.Trainer):
            pass

    The loaders need `CausalLMFeatureConverter` and this rank's `shard_info`. Their `batch_size`
    replaces the sizes in `TrainingArguments`, and an update takes `gradient_accumulation_steps`
    batches. Training ends at `max_steps`, or when the loader does. Each checkpoint holds the
    loader's state, and resumes on any number of ranks that divides the batch size.

    If a loader has `task_ids=True`, the logs also have `loss/<task>` or `eval_loss/<task>`.

    Attributes:
      flat_rows: Whether the model gets `model_inputs(batch, flat=True)`. By default it does if it
        takes packed examples in no other way.
    """

    flat_rows: bool | None = None

    model_wrapped: Any
    args: Any
    accelerator: Any
    state: Any
    control: Any
    train_dataset: Any
    eval_dataset: Any

    _takes_flat_rows: bool | None = None  # Known once the model has passed the check of packing.
    _saved_step = 0
    _update_start: _UpdateStart | None = None
    _last_training: _LastTraining | None = None
    # Those of the training's Dataset, or of one that is being evaluated.
    _task_losses: TaskLosses | None = None
    # While a Dataset is evaluated: the sum of its losses times their weights, and of the weights.
    _evaluation_sums: torch.Tensor | None = None

    def __init_subclass__(cls, **kwargs: Any):
        super().__init_subclass__(**kwargs)
        for base in cls.__mro__[: cls.__mro__.index(TrainerMixin)]:
            if hasattr(base, "train") and not issubclass(base, TrainerMixin):
                raise TextmixError(
                    f"TrainerMixin must come first: class {cls.__name__}"
                    f"(textmix.torch.TrainerMixin, {base.__name__})."
                )

    @property
    def _base(self) -> Any:
        return super()

    def _checked_batches(self, dataset: Dataset) -> _Batches:
        """Returns a dataset's batches, if they suit the way in which the ranks share the model."""
        launched = ranks.shard_info().num_shards
        if self.args.world_size == 1 and launched > 1:
            raise TextmixError(
                f"{launched} ranks were launched, but the Trainer has not joined them. On CPUs, it "
                "needs TrainingArguments(use_cpu=True)."
            )
        if self.args.n_gpu > 1:
            raise TextmixError(
                f"This process sees {self.args.n_gpu} GPUs, and DataParallel would cut the "
                "segments' bounds apart. Start a process for each GPU, as torchrun does."
            )

        layout = getattr(self.accelerator, "parallelism_config", None)
        if layout and layout.sp_size > 1:
            raise TextmixError(
                "TrainerMixin does not support DeepSpeed's sequence parallelism, which would train "
                "on a batch once for each of its ranks. Use context parallelism (cp_size), with "
                "CausalLMFeatureConverter(pack=False)."
            )
        ranks_per_row = layout.cp_size if layout else 1
        if ranks_per_row > 1 and (_packs(dataset.loader) or self.flat_rows):
            raise TextmixError(
                "The Trainer's context parallelism is not given the segments' bounds. Use "
                "CausalLMFeatureConverter(pack=False), and no flat rows."
            )

        # The ranks that share a batch's rows are neighbours, in accelerate's meshes.
        ranks_per_shard = ranks_per_row * self._base.get_tp_size()
        shard = ShardInfo(
            self.args.process_index // ranks_per_shard, self.args.world_size // ranks_per_shard
        )
        if dataset.loader.shard_info != shard:
            raise TextmixError(
                f"Rank {self.args.process_index} must read {shard}, but its Loader has "
                f"{dataset.loader.shard_info}. Make it with shard_info=textmix.torch.shard_info(), "
                "or with that of the data-parallel group if ranks share the model."
            )

        self._run_states(dataset.loader.get_state())
        return _Batches(dataset, self._is_flat)

    def _run_states(self, state: State) -> list[State]:
        """Returns the whole run's states, or raises if the ranks disagree."""
        return ranks.run_states(state, self._group)

    @property
    def _group(self) -> Any:
        return ranks.everyone() if self.args.world_size > 1 else None

    def _is_flat(self, loader: Loader) -> bool:
        """Returns whether to flatten a loader's rows, or raises if the model would mix them up.

        A sharded model can only run once the Trainer has wrapped it, so this waits for a batch.
        """
        if not _packs(loader) and not self.flat_rows:
            return False
        if self._takes_flat_rows is None:
            if self.flat_rows is None:
                self._takes_flat_rows = needs_flat_rows(self.model_wrapped)
            else:
                check_packing(self.model_wrapped, flat=self.flat_rows)
                self._takes_flat_rows = self.flat_rows
        return self._takes_flat_rows

    def get_train_dataloader(self) -> Any:
        if not isinstance(self.train_dataset, Dataset):
            return self._base.get_train_dataloader()
        return self._checked_batches(self.train_dataset)

    def get_total_train_batch_size(self, args: Any) -> int:
        if not isinstance(self.train_dataset, Dataset):
            return self._base.get_total_train_batch_size(args)
        return self.train_dataset.loader.batch_size * args.gradient_accumulation_steps

    def get_batch_samples(self, *args: Any, **kwargs: Any) -> Any:
        """As the Trainer's, but once the loader has ended, training ends as at `max_steps`."""
        if not isinstance(self.train_dataset, Dataset):
            return self._base.get_batch_samples(*args, **kwargs)

        # A checkpoint may be written inside the update, as after SIGTERM, and must not skip it.
        position = self.train_dataset.loader.get_state()
        self._update_start = _UpdateStart(self.state.global_step, position)

        batches, label_count = self._base.get_batch_samples(*args, **kwargs)
        if not batches:
            is_saved = self.state.global_step == self._saved_step
            self.control.should_save = self.args.save_strategy != "no" and not is_saved
            self.control.should_training_stop = True
        return batches, label_count

    def training_step(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        if self._task_losses is None:
            return self._base.training_step(model, inputs, *args, **kwargs)
        with self._task_losses.measuring(inputs) as inputs:
            return self._base.training_step(model, inputs, *args, **kwargs)

    def compute_loss(
        self, model: Any, inputs: Any, return_outputs: bool = False, *args: Any, **kwargs: Any
    ) -> Any:
        if self._task_losses is None or not self._task_losses.awaits_logits:
            return self._base.compute_loss(model, inputs, return_outputs, *args, **kwargs)

        loss, outputs = self._base.compute_loss(model, inputs, True, *args, **kwargs)
        self._task_losses.take_logits(getattr(outputs, "logits", None))
        return (loss, outputs) if return_outputs else loss

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        # Only the training loop's own entries are sure to come on every rank.
        if self._task_losses is not None and logs.keys() >= {"loss", "learning_rate"}:
            logs.update(self._task_losses.collect("loss", self._group, self.args.device))
        self._base.log(logs, *args, **kwargs)

    def train(
        self,
        resume_from_checkpoint: Any = None,
        *args: Any,
        ignore: Collection[str] = (),
        allow_changes: bool = False,
        **kwargs: Any,
    ) -> Any:
        """As `Trainer.train`. `ignore` and `allow_changes` are those of `Loader.set_state`.

        A further call trains on the same data again, unless the loader has been moved in between.
        """
        if not isinstance(self.train_dataset, Dataset):
            return self._base.train(resume_from_checkpoint, *args, **kwargs)

        loader = self.train_dataset.loader
        if self._last_training and self._last_training.after == loader.get_state():
            loader.set_state(self._last_training.before)
        before = loader.get_state()

        self.args.ignore_data_skip = True  # The loader's state replaces reading it all again.
        self._saved_step = 0
        self._takes_flat_rows = None  # model_init may make another kind of model.
        self._task_losses = TaskLosses(loader)
        try:
            if checkpoint := self._checkpoint_folder(resume_from_checkpoint):
                self._restore_loader(checkpoint, ignore, allow_changes)
            return self._base.train(resume_from_checkpoint, *args, **kwargs)
        finally:  # A search for hyperparameters ends a poor trial with an exception.
            self._last_training = _LastTraining(before, loader.get_state())
            self._update_start = None
            self._task_losses = None

    def _checkpoint_folder(self, resume_from_checkpoint: Any) -> Any:
        if resume_from_checkpoint is not True:
            return resume_from_checkpoint
        from transformers.trainer_utils import get_last_checkpoint

        return get_last_checkpoint(self.args.output_dir)

    def _restore_loader(
        self, checkpoint: str, ignore: Collection[str], allow_changes: bool
    ) -> None:
        loader = self.train_dataset.loader
        path = os.path.join(checkpoint, _STATE_FILE)
        if not os.path.isfile(path):
            if loader.step:  # The caller has restored it.
                return
            raise TextmixError(
                f"{path} does not exist, so the data would start again. If the checkpoint was "
                "saved without TrainerMixin, restore the Loader before you call train."
            )

        try:
            states = json.loads(files.read(path))
        except json.JSONDecodeError as error:
            raise TextmixError(f"{path} is damaged: {error}.") from None
        loader.set_state(states, **self.train_dataset._leniency(ignore, allow_changes))

    def _position_of_global_step(self) -> State:
        """Returns the loader's state after the batches that the weights have learnt from."""
        if self._update_start and self._update_start.global_step == self.state.global_step:
            return self._update_start.state
        return self.train_dataset.loader.get_state()

    def _save_checkpoint(self, model: Any, trial: Any, **kwargs: Any) -> None:
        # No callback would do: they run after older checkpoints are deleted, and a kill at that
        # moment would leave none with a loader's state.
        if isinstance(self.train_dataset, Dataset):
            states = self._run_states(self._position_of_global_step())
            if self.args.should_save:
                run_folder = self._base._get_output_dir(trial=trial)
                path = os.path.join(run_folder, f"checkpoint-{self.state.global_step}", _STATE_FILE)
                saves.write_file(path, json.dumps(states).encode())
        self._base._save_checkpoint(model, trial, **kwargs)
        self._saved_step = self.state.global_step

    def _evaluation_batches(self, dataset: Dataset) -> _Batches:
        if not dataset.loader.may_end:
            raise TextmixError("Evaluation would never end. Make its Loader with num_epochs=1.")
        if self.args.batch_eval_metrics:
            raise TextmixError(
                "batch_eval_metrics needs a DataLoader of accelerate. Leave it off, and shrink "
                "the logits with preprocess_logits_for_metrics."
            )
        dataset.loader.seek(0)
        return self._checked_batches(dataset)

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        dataset = eval_dataset
        if dataset is None:
            dataset = self.eval_dataset
        elif isinstance(dataset, str):
            dataset = self.eval_dataset[dataset]

        if not isinstance(dataset, Dataset):
            return self._base.get_eval_dataloader(eval_dataset)
        return self._evaluation_batches(dataset)

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        if not isinstance(test_dataset, Dataset):
            return self._base.get_test_dataloader(test_dataset)
        return self._evaluation_batches(test_dataset)

    def prediction_step(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        if self._evaluation_sums is None or self._task_losses is None:
            return self._base.prediction_step(model, inputs, *args, **kwargs)

        # The weight is the number of labels by which the Trainer divides this loss.
        weight = self._base._get_num_items_in_batch([inputs], self.args.device)
        if weight is None:
            weight = (inputs["labels"] >= 0).sum().to(self.args.device)

        with self._task_losses.measuring(inputs) as inputs:
            loss, logits, labels = self._base.prediction_step(model, inputs, *args, **kwargs)
        if loss is not None and weight > 0:
            self._evaluation_sums += torch.stack([loss * weight, weight.to(loss.dtype)])
        return loss, logits, labels

    def evaluation_loop(self, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        """As the Trainer's, but the loss is the mean over all labels, and not over batches."""
        if not isinstance(dataloader, _Batches):
            return self._base.evaluation_loop(dataloader, *args, **kwargs)

        training_losses = self._task_losses
        task_losses = self._task_losses = TaskLosses(dataloader.dataset.loader)
        self._evaluation_sums = torch.zeros(2, device=self.args.device)
        try:
            output = self._base.evaluation_loop(dataloader, *args, **kwargs)
            total_loss, total_weight = self.accelerator.reduce(self._evaluation_sums, "sum")
        finally:
            self._evaluation_sums = None
            self._task_losses = training_losses

        key = f"{kwargs.get('metric_key_prefix', 'eval')}_loss"
        output.metrics[key] = float(total_loss / total_weight)
        output.metrics.update(task_losses.collect(key, self._group, self.args.device))
        return output
