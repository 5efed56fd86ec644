from . import batching as batching
from . import metrics as metrics
from . import preprocessors as preprocessors
from . import testing as testing
from . import utils as utils
from .cache.build.tasks import cache_task as cache_task
from .cache.directories import add_global_cache_dirs as add_global_cache_dirs
from .cache.directories import get_global_cache_dirs as get_global_cache_dirs
from .cache.directories import set_global_cache_dirs as set_global_cache_dirs
from .converters.base import FeatureConverter as FeatureConverter
from .converters.causal import CausalLMFeatureConverter as CausalLMFeatureConverter
from .converters.causal import PreferenceFeatureConverter as PreferenceFeatureConverter
from .converters.datasets import trim_and_pack_dataset as trim_and_pack_dataset
from .converters.datasets import trim_and_pad_dataset as trim_and_pad_dataset
from .converters.datasets import trim_dataset as trim_dataset
from .converters.decoder import DecoderFeatureConverter as DecoderFeatureConverter
from .converters.decoder import LMFeatureConverter as LMFeatureConverter
from .converters.decoder import PrefixLMFeatureConverter as PrefixLMFeatureConverter
from .converters.decoder import PrefixSuffixLMFeatureConverter as PrefixSuffixLMFeatureConverter
from .converters.encoder import EncDecFeatureConverter as EncDecFeatureConverter
from .converters.encoder import EncoderFeatureConverter as EncoderFeatureConverter
from .converters.prepacked import PassThroughFeatureConverter as PassThroughFeatureConverter
from .converters.prepacked import PrePackedEncDecFeatureConverter as PrePackedEncDecFeatureConverter
from .converters.prepacked import PrePackedLMFeatureConverter as PrePackedLMFeatureConverter
from .converters.prepacked import (
    PrePackedPrefixLMFeatureConverter as PrePackedPrefixLMFeatureConverter,
)
from .converters.shifting import make_autoregressive_inputs as make_autoregressive_inputs
from .core.errors import TextmixError as TextmixError
from .core.seeds import map_seed_manager as map_seed_manager
from .core.shards import ShardInfo as ShardInfo
from .evaluation.evaluator import Evaluator as Evaluator
from .evaluation.loggers import JSONLogger as JSONLogger
from .evaluation.loggers import Logger as Logger
from .evaluation.loggers import PyLoggingLogger as PyLoggingLogger
from .evaluation.loggers import TensorBoardLogger as TensorBoardLogger
from .loader.flags import dataset_from_flags as dataset_from_flags
from .loader.flags import define_flags as define_flags
from .loader.flags import loader_from_flags as loader_from_flags
from .loader.loader import Loader as Loader
from .loader.loss_meter import LossMeter as LossMeter
from .loader.tracing import Segment as Segment
from .preprocessors.mapping import map_over_dataset as map_over_dataset
from .preprocessors.mapping import set_preprocessor_seed as set_preprocessor_seed
from .preprocessors.placeholder import CacheDatasetPlaceholder as CacheDatasetPlaceholder
from .registry.batches import get_dataset as get_dataset
from .registry.fewshot import FewshotDataSource as FewshotDataSource
from .registry.fewshot import fewshot_preprocessor as fewshot_preprocessor
from .registry.helpers import TruncatedDatasetProvider as TruncatedDatasetProvider
from .registry.helpers import mixture_or_task_with_new_vocab as mixture_or_task_with_new_vocab
from .registry.helpers import (
    mixture_or_task_with_truncated_data as mixture_or_task_with_truncated_data,
)
from .registry.helpers import (
    mixture_with_missing_task_splits_removed as mixture_with_missing_task_splits_removed,
)
from .registry.mixture import Mixture as Mixture
from .registry.rates import mixing_rate_num_characters as mixing_rate_num_characters
from .registry.rates import mixing_rate_num_examples as mixing_rate_num_examples
from .registry.rates import mixing_rate_num_tokens as mixing_rate_num_tokens
from .registry.ready import add_chat_task as add_chat_task
from .registry.ready import add_text_task as add_text_task
from .registry.ready import add_token_task as add_token_task
from .registry.registries import MixtureRegistry as MixtureRegistry
from .registry.registries import TaskRegistry as TaskRegistry
from .registry.registries import get_mixture_or_task as get_mixture_or_task
from .registry.registries import get_subtasks as get_subtasks
from .registry.task import Task as Task
from .registry.unimax import unimax_rates as unimax_rates
from .schedule.options import Packing as Packing
from .sources.base import DataSource as DataSource
from .sources.csv import CsvDataSource as CsvDataSource
from .sources.function import FileDataSource as FileDataSource
from .sources.function import FunctionDataSource as FunctionDataSource
from .sources.huggingface import HuggingFaceDataSource as HuggingFaceDataSource
from .sources.jsonl import JsonlDataSource as JsonlDataSource
from .sources.memory import InMemoryDataSource as InMemoryDataSource
from .sources.parallel import ParallelTextDataSource as ParallelTextDataSource
from .sources.parquet import ParquetDataSource as ParquetDataSource
from .sources.records import ProtoDataSource as ProtoDataSource
from .sources.records import TFExampleDataSource as TFExampleDataSource
from .sources.text import TextLineDataSource as TextLineDataSource
from .sources.text_files import TextFileDataSource as TextFileDataSource
from .sources.tfds import TfdsDataSource as TfdsDataSource
from .sources.tokens import MegatronDataSource as MegatronDataSource
from .sources.tokens import TokenArrayDataSource as TokenArrayDataSource
from .tfdata.tfds_loader import LazyTfdsLoader as LazyTfdsLoader
from .tfdata.tfds_loader import TfdsSplit as TfdsSplit
from .tfdata.tfds_loader import set_tfds_data_dir_override as set_tfds_data_dir_override
from .tfdata.tfds_loader import set_tfds_read_config_override as set_tfds_read_config_override
from .vocabularies.base import Vocabulary as Vocabulary
from .vocabularies.byte import ByteVocabulary as ByteVocabulary
from .vocabularies.feature import ContinuousFeature as ContinuousFeature
from .vocabularies.feature import Feature as Feature
from .vocabularies.huggingface import HuggingFaceVocabulary as HuggingFaceVocabulary
from .vocabularies.passthrough import PassThroughVocabulary as PassThroughVocabulary
from .vocabularies.sentencepiece import SentencePieceVocabulary as SentencePieceVocabulary
from .vocabularies.unigram import UnigramVocabulary as UnigramVocabulary
