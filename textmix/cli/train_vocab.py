"""`textmix train-vocab`."""

from collections.abc import Iterator

import pyarrow as pa
from absl import flags

from textmix.cache.build import characters
from textmix.cli import choosing
from textmix.core import columns, providers
from textmix.core.errors import TextmixError
from textmix.core.functions import unwrapped
from textmix.definitions import TaskDefinition, source_pipeline, with_where
from textmix.registry import statistics
from textmix.registry.mixture import Mixture
from textmix.vocabularies.sentencepiece.training import train_sentencepiece


def _texts(task: TaskDefinition, count: int, values: flags.FlagValues) -> Iterator[bytes]:
    """Yields the text of a random sample, from before the first step that needs a vocabulary."""
    features = task.output_features
    start = source_pipeline(task, values.split)
    pipeline = start
    for step in [*task._steps(True, None), *task._steps(False, None)]:
        if unwrapped(step.function) in statistics.TOKENIZERS:
            break
        pipeline = pipeline.apply([step], values.seed)
    pipeline = with_where(task, start, pipeline)
    if not (keys := [key for key in characters.texts(pipeline.schema) if key in features]):
        raise TextmixError(f"{pipeline.label}none of {list(features)} is text before tokenize.")
    for block, _ in pipeline.one_pass(shuffle=True, seed=values.seed).open():
        for key in keys:
            column = block[key].slice(0, count)
            while pa.types.is_large_list(column.type):
                column = columns.values(column)
            yield from column.to_pylist()
        if (count := count - len(block)) <= 0:
            return


def run(values: flags.FlagValues) -> None:
    """Each task of a mixture gives its share of the sample, or all that it has."""
    provider = choosing.provider(values)
    providers.check_split(provider, values.split)
    tasks = [task for task in choosing.tasks(provider) if values.split in task.splits]
    rates = provider.rate_per_task_name if isinstance(provider, Mixture) else {provider.name: 1.0}
    total = sum(rates[task.name] for task in tasks) or 1.0
    counts = {task: round(values.max_examples * rates[task.name] / total) for task in tasks}
    texts = [text for task in tasks if counts[task] for text in _texts(task, counts[task], values)]
    train_sentencepiece(
        texts,
        values.output,
        values.vocab_size,
        values.model_type,
        character_coverage=values.character_coverage,
        byte_fallback=values.byte_fallback,
    )
    print(f"Wrote {values.vocab_size:,} pieces to {values.output}, from {len(texts):,} texts.")
