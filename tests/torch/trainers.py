"""A tiny `Trainer` on the mixture of `tests.lines`."""

import torch
import transformers

import textmix.torch
from tests import lines


class Trainer(textmix.torch.TrainerMixin, transformers.Trainer):
    pass


def llama(**options):
    transformers.set_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=259, num_hidden_layers=1, **sizes, **options)
    return transformers.LlamaForCausalLM(config)


def deepseek():
    """Its indexer takes the cumulative lengths of one row only."""
    transformers.set_seed(0)
    config = transformers.DeepseekV32Config(
        vocab_size=259,
        hidden_size=32,
        intermediate_size=32,
        num_hidden_layers=1,
        num_attention_heads=2,
        num_key_value_heads=2,
        q_lora_rank=16,
        kv_lora_rank=16,
        qk_rope_head_dim=8,
        qk_nope_head_dim=8,
        v_head_dim=8,
        index_n_heads=2,
        index_head_dim=16,
        index_topk=32,
    )
    return transformers.DeepseekV32ForCausalLM(config)


def loss_of_examples_alone(model, texts):
    """Returns the mean loss of some lines, each run alone and with no padding."""
    loss_sum = 0.0
    label_count = 0
    for line in texts:
        tokens = torch.tensor([[*textmix.ByteVocabulary().encode(line), 1]])
        with torch.no_grad():
            loss_sum += float(model(input_ids=tokens, labels=tokens).loss) * len(line)
        label_count += len(line)
    return loss_sum / label_count


def dataset(**options):
    options = {"use_cached": True, "shard_info": textmix.torch.shard_info()} | options
    return textmix.torch.Dataset(lines.loader(**options))


def make(folder, model=None, data=None, **arguments):
    """Its evaluation ends in a batch that leaves the second of two ranks without labels."""
    defaults = {
        "max_steps": 6,
        "gradient_accumulation_steps": 2,
        "learning_rate": 1e-2,
        "logging_steps": 1,
        "save_steps": 3,
        "eval_strategy": "steps",
        "eval_steps": 2,
        "use_cpu": True,
        "disable_tqdm": True,
    }
    return Trainer(
        model or llama(),
        transformers.TrainingArguments(str(folder), **defaults | arguments),
        train_dataset=data or dataset(),
        eval_dataset=dataset(num_epochs=1, batch_size=8, task_ids=True),
    )


def logged(trainer, key):
    return [entry[key] for entry in trainer.state.log_history if key in entry]
