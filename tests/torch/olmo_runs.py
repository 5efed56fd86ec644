"""OLMo-core's own `Trainer`, with a tiny model. None of its callbacks here reaches a service."""

import dataclasses
import functools
import itertools
from unittest import mock

import torch
from olmo_core.distributed.parallel import DataParallelType
from olmo_core.nn.attention.backend import TorchAttentionBackend
from olmo_core.nn.transformer import TransformerConfig
from olmo_core.optim import AdamWConfig, ConstantScheduler
from olmo_core.train import Duration, TrainerConfig, callbacks, train_module

import textmix.torch
from tests import lines
from textmix import preprocessors
from textmix.torch.olmo_core import DataLoader

ROW = 32
_causal_attention = TorchAttentionBackend.forward


def _attention_within_documents(self, qkv, cu_doc_lens=None, max_doc_len=None, **_):
    """Does on a CPU what flash attention does with the bounds that OLMo-core gives it."""
    if cu_doc_lens is None:
        return _causal_attention(self, qkv)
    shape = qkv[0].shape
    flat = [part.flatten(0, 1)[None] for part in qkv]
    assert cu_doc_lens[-1] == flat[0].shape[1] and cu_doc_lens.diff().max() == max_doc_len
    documents = [
        _causal_attention(self, tuple(part[:, start:stop] for part in flat))
        for start, stop in itertools.pairwise(cu_doc_lens.tolist())
    ]
    return torch.cat(documents, dim=1).reshape(shape)


with_document_masks = functools.partial(
    mock.patch.object, TorchAttentionBackend, "forward", _attention_within_documents
)


@dataclasses.dataclass
class Recorder(callbacks.Callback):
    rows: dict = dataclasses.field(default_factory=dict)
    losses: dict = dataclasses.field(default_factory=dict)

    def pre_step(self, batch):
        self.rows[self.step] = batch["input_ids"].tolist()

    def log_metrics(self, step, metrics):
        if "train/CE loss" in metrics:
            self.losses[step] = metrics["train/CE loss"]


def even_loader(**options):
    """Every row has as many labels, as OLMo-core's loss is a mean of the ranks' means."""
    records = [{"targets": f"line {number:04d}"} for number in range(600)]
    task = textmix.Task(
        "even",
        textmix.InMemoryDataSource({"train": records}),
        {"targets": textmix.Feature(textmix.ByteVocabulary())},
        [preprocessors.tokenize_and_append_eos],
    )
    return textmix.Loader(
        task,
        sequence_length={"targets": ROW},
        feature_converter=textmix.CausalLMFeatureConverter(),
        batch_size=2,
        shard_info=textmix.torch.shard_info(),
        **options,
    )


def make_module():
    config = TransformerConfig.llama_like(
        d_model=32, vocab_size=259, n_layers=1, n_heads=2, hidden_size_multiple_of=32
    )
    is_distributed = torch.distributed.is_initialized()
    data_parallel = train_module.TransformerDataParallelConfig(name=DataParallelType.ddp)
    return train_module.TransformerTrainModuleConfig(
        rank_microbatch_size=ROW,
        max_sequence_length=ROW,
        optim=AdamWConfig(lr=1e-2),
        scheduler=ConstantScheduler(),
        dp_config=data_parallel if is_distributed else None,
    ).build(config.build(init_device="meta"))


def fit(folder, loader, duration, load_path=None, doubles_at=None, module=None, saves=()):
    """Returns the trainer, once it has ended."""
    recorder = Recorder()
    config = TrainerConfig(
        save_folder=str(folder),
        load_path=load_path and str(load_path),
        max_duration=duration,
        metrics_collect_interval=1,
    )
    saver = callbacks.CheckpointerCallback(
        fixed_steps=list(saves),
        pre_train_checkpoint=False,
        max_checkpoints=None,
        enabled=bool(saves),
        # A background save adds a metric when it ends. With steps this short, the ranks may get it
        # at different steps, and then reduce different metrics.
        save_async=False,
    )
    config.add_callbacks({"checkpointer": saver, "recorder": recorder})
    if doubles_at:
        schedule = [Duration.steps(0), Duration.steps(doubles_at)]
        scheduler = callbacks.BatchSizeSchedulerCallback([2 * ROW, 4 * ROW], schedule)
        config.add_callback("batch sizes", scheduler)

    module = module or make_module()
    if duration.unit == "epochs":
        module.scheduler = None  # It would need the number of steps.
    trainer = config.build(module, DataLoader(loader, group=module.dp_process_group))
    with with_document_masks():
        trainer.fit()
    return trainer


def recorded(trainer):
    """Returns the rows and the losses of the steps, in lists."""
    recorder = trainer.callbacks["recorder"]
    return {"rows": list(recorder.rows.values()), "losses": list(recorder.losses.values())}


def on_two_ranks():
    growing = fit("growing", even_loader(), Duration.steps(7), doubles_at=3, saves=[2, 3, 4])
    # Its only batch leaves the second rank with mere padding.
    options = {"use_cached": True, "num_epochs": 1, "shard_info": textmix.torch.shard_info()}
    loader = lines.loader("short", batch_size=24, **options)
    module = growing.train_module  # A process can build only one.
    finite = fit("finite", loader, Duration.epochs(2), module=module)
    weights = finite.train_module.model.parameters()
    is_finite = all(bool(weight.isfinite().all()) for weight in weights)
    return {"growing": recorded(growing), "finite": recorded(finite), "is finite": is_finite}
