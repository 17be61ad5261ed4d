"""What runs any experiment. You need not open it to understand a method.

These are the names that the scripts take from it.
"""

from harness.device import embed, to_device
from harness.embeddings import Embedding, describe_clusters, finish_cluster_run, report_clusters
from harness.encoder import Encoder, remembering
from harness.episodes import Episode, Episodes
from harness.image_runs import (
    DATASET_HELP,
    dataset_name,
    draw_attention,
    finish_image_run,
    load_model,
    presets_for_loading,
    run_on_images,
)
from harness.image_sets import read_image_set
from harness.messages import UserError, run_command, say
from harness.runs import Record, Run, run_once
from harness.settings import RunSettings, flag, read_flags, refuse
from harness.speedups import adam, anneal, graphed
from harness.text_runs import (
    Prefetched,
    TaskLog,
    meta_aug_presets,
    predict_texts,
    prepare_synonyms,
    refuse_without,
    run_on_texts,
    text_checkpoint,
)
from harness.text_sets import TextSettings, read_text_sets, require_wordnet, text_presets
