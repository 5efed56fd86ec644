"""Trains a small Transformer on a task or mixture, then evaluates it.

    python examples/train.py --workdir=run

Run the same command again to resume. The run goes on as if it had never stopped.
"""

import json
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from absl import app, flags
from model import Batch, Transformer

import textmix

textmix.define_flags(
    without=["feature_converter", "pack"],
    module_import=["textmix_tasks.demo"],
    mixture_or_task="demo_mix",
    sequence_length={"inputs": 64, "targets": 128},
    batch_size=8,
)
flags.DEFINE_string("workdir", None, "The folder for checkpoints and metrics.", required=True)
flags.DEFINE_integer("steps", 600, "The step at which training ends.", lower_bound=0)
flags.DEFINE_integer("save_every", 100, "The steps between checkpoints.", lower_bound=1)
flags.DEFINE_integer("width", 64, "The size of the model's hidden state.", lower_bound=2)
flags.DEFINE_integer("layers", 2, "The number of Transformer blocks.", lower_bound=1)
flags.DEFINE_float("learning_rate", 3e-3, "Adam's learning rate.", lower_bound=0)
flags.DEFINE_string("eval_split", "validation", "The split to evaluate on.")
flags.DEFINE_integer("eval_examples", 128, "The most examples of each task.", lower_bound=1)
FLAGS = flags.FLAGS


def compile_step(model: Transformer, optimizer: keras.Optimizer) -> Callable[[Batch], tf.Tensor]:
    """Returns the training step. Batches have one shape, so XLA compiles it once."""
    optimizer.build(model.trainable_variables)

    @tf.function(jit_compile=True)
    def step(batch: Batch) -> tf.Tensor:
        count = tf.cast(tf.reduce_sum(batch["decoder_loss_weights"]), tf.float32)
        with tf.GradientTape() as tape:
            loss = tf.math.divide_no_nan(tf.reduce_sum(model.row_losses(batch)), count)
        gradients = tape.gradient(loss, model.trainable_variables)
        optimizer.apply(list(map(tf.convert_to_tensor, gradients)), model.trainable_variables)
        return loss

    return step


def train(model: Transformer, loader: textmix.Loader, workdir: Path) -> None:
    optimizer = keras.optimizers.Adam(FLAGS.learning_rate, global_clipnorm=1.0)
    step = compile_step(model, optimizer)
    checkpoint = tf.train.Checkpoint(
        variables=[variable.value for variable in (*model.variables, *optimizer.variables)]
    )
    manager = tf.train.CheckpointManager(checkpoint, workdir / "model", max_to_keep=2)
    if latest := manager.latest_checkpoint:
        # The model's checkpoint decides. The loader may have saved a later step before a kill.
        loader.restore(workdir / "loader", step=int(latest.rpartition("-")[2]))
        checkpoint.restore(latest).assert_consumed()
        optimizer.learning_rate = FLAGS.learning_rate  # The checkpoint held the old one.
        print(f"Resumed at step {loader.step}.", flush=True)

    def save() -> None:
        loader.save(workdir / "loader")  # First, so that no model is without its loader.
        manager.save(loader.step)

    saved = loader.step
    with open(workdir / "metrics.jsonl", "ab+", buffering=0) as metrics:
        metrics.seek(0)  # The steps after the checkpoint are run again, so their lines go.
        metrics.truncate(sum(map(len, metrics.read().splitlines(keepends=True)[:saved])))
        while loader.step < FLAGS.steps and (batch := next(loader, None)) is not None:
            loss = float(step(batch))
            metrics.write(json.dumps({"step": loader.step, "loss": loss}).encode() + b"\n")
            if loader.step % FLAGS.save_every == 0:
                save()
                saved = loader.step
            if loader.step in (1, saved):
                print(f"Step {loader.step}: loss {loss:.3f}", flush=True)
    if loader.step > saved:
        save()


def full_batches(dataset: tf.data.Dataset) -> Iterator[tuple[np.ndarray, dict[str, np.ndarray]]]:
    """Yields indices and rows. The last batch repeats rows, so that nothing compiles twice."""
    for indices, rows in dataset.batch(FLAGS.batch_size).as_numpy_iterator():
        chosen = np.arange(FLAGS.batch_size) % len(indices)
        yield indices, {key: values[chosen] for key, values in rows.items()}


def generate(
    next_tokens: Callable[..., tf.Tensor], batch: dict[str, np.ndarray], eos_id: int | None
) -> list[list[int]]:
    """Continues each row's prefix greedily, until EOS or the length of the targets."""
    tokens = batch["decoder_input_tokens"]
    known = np.maximum(batch.get("decoder_causal_attention", 0 * tokens).sum(axis=1), 1)
    tokens[np.arange(tokens.shape[1]) >= known[:, None]] = 0  # Hides the right answer.
    outputs: list[list[int]] = [[] for _ in tokens]
    for count in range(FLAGS.sequence_length["targets"]):
        if not (going := [row for row, ids in enumerate(outputs) if ids[-1:] != [eos_id]]):
            break
        chosen = next_tokens(batch, known - 1 + count).numpy()
        for row in going:
            outputs[row].append(int(chosen[row]))
            tokens[row, known[row] + count : known[row] + count + 1] = chosen[row]
    return outputs


def evaluate(model: Transformer, provider: Any, lengths: dict[str, int], step: int) -> None:
    tasks = textmix.get_subtasks(provider)
    if not any(FLAGS.eval_split in t.splits and (t.metric_fns or t.metric_objs) for t in tasks):
        print(f"No evaluation: no task has both metrics and the split {FLAGS.eval_split!r}.")
        return
    evaluator = textmix.Evaluator(
        provider,
        textmix.DecoderFeatureConverter(pack=False),
        FLAGS.eval_split,
        use_cached=FLAGS.use_cached,
        sequence_length=lengths,
        num_examples=FLAGS.eval_examples,
        logger_cls=[textmix.JSONLogger],
        log_dir=Path(FLAGS.workdir, "eval"),
    )
    row_losses = tf.function(model.row_losses, jit_compile=True)
    next_tokens = tf.function(model.next_tokens, jit_compile=True)
    eos_id = provider.output_features["targets"].vocabulary.eos_id

    def for_each_row(function: Callable[..., Any]) -> Callable[[tf.data.Dataset], list[Any]]:
        return lambda dataset: [
            pair
            for indices, batch in full_batches(dataset)
            for pair in zip(indices, function(batch), strict=False)
        ]

    results, _ = evaluator.evaluate(
        compute_metrics=True,
        step=step,
        score_fn=for_each_row(lambda batch: -row_losses(batch).numpy()),
        predict_fn=for_each_row(lambda batch: generate(next_tokens, batch, eos_id)),
    )
    for task, values in results.result().items():
        print(f"{task}: {values}")


def main(arguments: Sequence[str]) -> None:
    if len(arguments) > 1:
        raise app.UsageError(f"Unexpected argument {arguments[1]!r}. Write --name=value.")
    try:
        with textmix.loader_from_flags(
            feature_converter=textmix.DecoderFeatureConverter()
        ) as loader:
            provider = textmix.get_mixture_or_task(FLAGS.mixture_or_task)
            features = provider.output_features
            lengths = {key: n for key, n in FLAGS.sequence_length.items() if key in features}
            vocab_size = max(features[key].vocabulary.vocab_size for key in lengths)
            keras.utils.set_random_seed(FLAGS.seed)
            model = Transformer(vocab_size, sum(lengths.values()), FLAGS.width, FLAGS.layers)
            Path(FLAGS.workdir).mkdir(parents=True, exist_ok=True)
            train(model, loader, Path(FLAGS.workdir))
            for task, counts in loader.stats()["tasks"].items():
                print(f"{task}: {counts['tokens']:,} tokens, {counts['tokens_cut']:,} more cut")
        evaluate(model, provider, lengths, loader.step)
    except textmix.TextmixError as error:
        raise SystemExit(str(error)) from None


if __name__ == "__main__":
    app.run(main)
