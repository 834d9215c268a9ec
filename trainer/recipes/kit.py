"""All that a recipe may use beyond the public names. Each is imported on first use, so a config needs no torch."""

from typing import TYPE_CHECKING

from trainer.first_use import import_on_first_use

if TYPE_CHECKING:
    from trainer.causal.generation import CachedLogits
    from trainer.causal.model_trial import REFUSALS, choose_batches, shortened
    from trainer.causal.packing import CausalBatches, Example, count_targets
    from trainer.checkpoint.adapter import with_adapter_files
    from trainer.checkpoint.export import in_memory
    from trainer.checkpoint.manifest import ADAPTER_CONFIG
    from trainer.checkpoint.tensor_file import TensorFile, write_tensors
    from trainer.config import FIXED, FREE, SHAPE, OptimizerName, Schedule, flag, settings
    from trainer.data.examples import SeededTransform, WholeBatches
    from trainer.data.fingerprint import digest
    from trainer.data.holdout import HOLDOUT_SHARE, hold_out, holdout_indices, scored_indices
    from trainer.data.indexed import Rows, Selection
    from trainer.data.placement import to_device
    from trainer.data.records import Tally
    from trainer.devices import hub_kernels
    from trainer.devices.cpu import is_native
    from trainer.devices.device import default_device, free_memory
    from trainer.devices.precision import computes_in_bf16, require_bf16
    from trainer.errors import BadRecord, DataChanged, listing, refuse_other_names, require, suggestion
    from trainer.formats.conversations import entries_for, reader_for
    from trainer.lazy import deferred
    from trainer.lazy.deferred import real
    from trainer.lazy.deferred_models import make_whole
    from trainer.lazy.stored import Stored, whole
    from trainer.messages import quiet, say, tallies, warn
    from trainer.parallel.blocks import repeated_blocks
    from trainer.parallel.ranks import Ranks
    from trainer.predict.classes import (
        Numbering,
        class_numbers,
        class_predictions,
        classification_sums,
        confusion_counts,
        folded,
        guesses_in,
        label_sets,
        label_text,
        macro_f1,
        sorted_classes,
        warn_of_variants,
    )
    from trainer.predict.exact_match import ExactMatch, compiled, examples_in
    from trainer.predict.export.exporter import TRIAL_TEXTS, Exporter, OnnxInputs, prepend_nodes
    from trainer.predict.export.stock import lines_that_generate, lines_that_load, reader_of, stock_logits, stock_model
    from trainer.predict.predictor import (
        Encoded,
        Field,
        Form,
        Generating,
        OnePass,
        Predictor,
        PromptTooLong,
        Question,
        Questions,
        Value,
    )
    from trainer.predict.recipe_file import inherited, read_recipe, write_recipe
    from trainer.predict.sampling import NextLogits, Sampling
    from trainer.private.modules import Norm
    from trainer.private.tensors import outside_dispatch_modes
    from trainer.process.host import filter_warnings
    from trainer.process.launcher import asked_strategy
    from trainer.report.flops import counting_flops
    from trainer.rules import current_rules
    from trainer.run.folder import RunFolder
    from trainer.run.warm_start import weights_at
    from trainer.scoped import replaced, setting
    from trainer.seeding import derive, seed_globals
    from trainer.sources import limits
    from trainer.sources.images import SURVEYED_IMAGES, Levels, image_reference, levels_of, open_image
    from trainer.sources.layouts import MESSAGE_COLUMNS, first_column, first_pair, usual_columns
    from trainer.sources.locate import Located, walk
    from trainer.sources.numbers import is_code, is_missing_number, readings
    from trainer.sources.options import DataConfig, TextDataConfig
    from trainer.sources.prepared import Prepared, PreparedRows, in_groups, prepared
    from trainer.sources.pretrained import from_pretrained, peft, transformers
    from trainer.sources.rows import (
        CONTINUES,
        WHERE,
        Row,
        as_text,
        cell,
        choose_column,
        column_key,
        columns_of,
        find_column,
        text_cell,
        tidy,
    )
    from trainer.sources.source import Source
    from trainer.sources.splits import Splits, open_sources, open_splits, sources_by_name
    from trainer.sources.tokens import enough_of, ids_in_pieces, in_batches
    from trainer.speed.head import IGNORED, Head
    from trainer.storage.cache import cached, cached_json
    from trainer.storage.disk import read_json
    from trainer.storage.files import File, files_fingerprint, format_of
    from trainer.storage.locations import location
    from trainer.task import Earlier, Hints, RecipeTask
    from trainer.training.deferred_init import deferring, is_worth_deferring
    from trainer.training.evaluation import evaluation_mode
    from trainer.training.wrappers import plain_layer, unadapted, without_cache
else:
    __getattr__ = import_on_first_use(__name__, __file__)
