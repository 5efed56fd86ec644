"""Lets a transformers `Trainer` read a loader's batches as they are, and resume them."""

import json
import os
from collections.abc import Collection, Iterator
from typing import Any

import torch

from textmix import files
from textmix.core.errors import TextmixError
from textmix.core.shards import ShardInfo
from textmix.loader import saves
from textmix.loader.loader import Loader
from textmix.torch import ranks
from textmix.torch.dataset import Dataset, as_tensors
from textmix.torch.leaks import check_packing
from textmix.torch.segments import model_inputs

_STATE_FILE = "textmix_state.json"


class _Batches:
    """Stands for a `DataLoader`, which would draw from PyTorch's random state at each loop."""

    def __init__(self, dataset: Dataset):
        self.dataset = dataset

    def __iter__(self) -> Iterator[dict[str, Any]]:
        for batch in self.dataset.loader:
            yield model_inputs(as_tensors(batch))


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
    """

    args: Any
    accelerator: Any
    state: Any
    control: Any
    train_dataset: Any
    eval_dataset: Any

    _has_packed_rows = False
    _is_packing_checked = False
    _saved_step = 0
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
        ranks_per_row = layout.cp_size * layout.sp_size if layout else 1
        if ranks_per_row > 1 and _packs(dataset.loader):
            raise TextmixError(
                "The Trainer's context and sequence parallelism are not given the segments' "
                "bounds. Use CausalLMFeatureConverter(pack=False)."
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

        self._run_states(dataset.loader)
        self._has_packed_rows |= _packs(dataset.loader)
        return _Batches(dataset)

    def _run_states(self, loader: Loader) -> list[dict[str, Any]]:
        """Returns the whole run's states, or raises if the ranks disagree."""
        if self.args.world_size == 1:
            return [loader.get_state()]
        return ranks.run_states(loader, torch.distributed.group.WORLD)

    def _check_packing_once(self, model: Any) -> None:
        """A sharded model can only run once the Trainer has wrapped it, so this comes late."""
        if self._has_packed_rows and not self._is_packing_checked:
            check_packing(model)
            self._is_packing_checked = True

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
        batches, label_count = self._base.get_batch_samples(*args, **kwargs)
        if not batches and isinstance(self.train_dataset, Dataset):
            is_saved = self.state.global_step == self._saved_step
            self.control.should_save = self.args.save_strategy != "no" and not is_saved
            self.control.should_training_stop = True
        return batches, label_count

    def training_step(self, model: Any, *args: Any, **kwargs: Any) -> Any:
        self._check_packing_once(model)
        return self._base.training_step(model, *args, **kwargs)

    def train(
        self,
        resume_from_checkpoint: Any = None,
        *args: Any,
        ignore: Collection[str] = (),
        allow_changes: bool = False,
        **kwargs: Any,
    ) -> Any:
        """As `Trainer.train`. `ignore` and `allow_changes` are those of `Loader.set_state`."""
        if isinstance(self.train_dataset, Dataset):
            self.args.ignore_data_skip = True  # The loader's state replaces reading it all again.
            checkpoint = resume_from_checkpoint
            if checkpoint is True:
                from transformers.trainer_utils import get_last_checkpoint

                checkpoint = get_last_checkpoint(self.args.output_dir)
            if checkpoint:
                self._restore_loader(checkpoint, ignore, allow_changes)
        return self._base.train(resume_from_checkpoint, *args, **kwargs)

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
        loader.set_state(states, ignore=ignore, allow_changes=allow_changes)

    def _save_checkpoint(self, model: Any, trial: Any, **kwargs: Any) -> None:
        # No callback would do: they run after older checkpoints are deleted, and a kill at that
        # moment would leave none with a loader's state.
        if isinstance(self.train_dataset, Dataset):
            states = self._run_states(self.train_dataset.loader)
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
        if self._evaluation_sums is None:
            return self._base.prediction_step(model, inputs, *args, **kwargs)

        self._check_packing_once(model)
        # The weight is the number of labels by which the Trainer divides this loss.
        weight = self._base._get_num_items_in_batch([inputs], self.args.device)
        if weight is None:
            weight = (inputs["labels"] >= 0).sum().to(self.args.device)

        loss, logits, labels = self._base.prediction_step(model, inputs, *args, **kwargs)
        if loss is not None and weight > 0:
            self._evaluation_sums += torch.stack([loss * weight, weight.to(loss.dtype)])
        return loss, logits, labels

    def evaluation_loop(self, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        """As the Trainer's, but the loss is the mean over all labels, and not over batches."""
        if not isinstance(dataloader, _Batches):
            return self._base.evaluation_loop(dataloader, *args, **kwargs)

        self._evaluation_sums = torch.zeros(2, device=self.args.device)
        try:
            output = self._base.evaluation_loop(dataloader, *args, **kwargs)
            total_loss, total_weight = self.accelerator.reduce(self._evaluation_sums, "sum")
        finally:
            self._evaluation_sums = None

        prefix = kwargs.get("metric_key_prefix", "eval")
        output.metrics[f"{prefix}_loss"] = float(total_loss / total_weight)
        return output
