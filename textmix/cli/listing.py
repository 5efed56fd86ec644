"""`textmix list`."""

from absl import flags

from textmix.core import providers
from textmix.core.functions import function_name
from textmix.definitions import TaskDefinition, tasks_of


def run(values: flags.FlagValues) -> None:
    print(f"Tasks ({len(providers.TASKS)})")
    for name, task in sorted(providers.TASKS.items()):
        source = task.source if isinstance(task, TaskDefinition) else task
        print(f"  {name}: {', '.join(task.output_features)} from {type(source).__name__}")
        if isinstance(task, TaskDefinition):
            steps = " > ".join(map(function_name, task.preprocessors))
            print(f"      {steps}" + (" (cached)" if task.cache_dir else ""))
    print(f"Mixtures ({len(providers.MIXTURES)})")
    for name, mixture in sorted(providers.MIXTURES.items()):
        names = [task.name for task in tasks_of(mixture)]
        more = f" and {len(names) - 8} more" if len(names) > 8 else ""
        print(f"  {name}: {', '.join(names[:8])}{more}")
