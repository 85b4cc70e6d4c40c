"""Saving a backbone's weights, and transferring weights to a model of another catalogue."""

import json
import warnings
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import safetensors
import safetensors.torch
import torch
from torch import Tensor

from hgru_gym._support.files import local_path, write_bytes
from hgru_gym.data.log import Log
from hgru_gym.errors import InputError, require
from hgru_gym.models.backbone import Backbone
from hgru_gym.models.checker import (
    check_backbone,
    evaluating,
    require_close,
    states_of,
    synthetic_log,
)

_MIN_KNOWN_SHARE = 0.5  # of the events; with fewer, the ids must be those of another catalogue
_NOT_TRANSFERRED = (
    "The backbone gives other states or scores once its weights are copied into a new one. Keep "
    "all that it draws or learns in its state_dict, with a row per item in each item table, after "
    "any extra rows such as padding."
)


def save_backbone(backbone: Backbone, item_ids: Iterable[object], path: str | Path) -> None:
    """Write a trained backbone to a file, for the `weights` setting.

    Args:
        backbone: The trained model. It must pass `check_backbone`.
        item_ids: The log's id for each of its items, in its own order.
        path: The file to write.

    Examples:
        ```python
        from hgru_gym import HGRU4REC, save_backbone
        from hgru_gym.models.settings import ModelSettings

        model = HGRU4REC(n_items=100, settings=ModelSettings(hidden_size=16))
        save_backbone(model, [f"item-{i}" for i in range(100)], "weights.safetensors")
        ```
    """
    check_backbone(backbone)
    ids = [str(item) for item in item_ids]
    n_items = len(backbone.output_bias)
    require(
        len(ids) == len(set(ids)) == n_items,
        f"The backbone has {n_items} items, and there are {len(ids)} ids, {len(set(ids))} of them "
        "distinct: give each item's id once, in order.",
    )
    # safetensors refuses tied weights, so each is copied.
    weights = {name: x.cpu().contiguous().clone() for name, x in backbone.state_dict().items()}
    write_bytes(local_path(path), safetensors.torch.save(weights, {"item_ids": json.dumps(ids)}))


def load_weights(network: Backbone, path: str, log: Log) -> None:
    """Load a file of `save_backbone` into `network`, matching its items to those of `log` by id."""
    try:
        with safetensors.safe_open(local_path(path), "pt") as file:
            ids = json.loads(file.metadata()["item_ids"])
            weights = file.get_tensors()
        numbers = {str(item): number for number, item in enumerate(ids)}
    except (OSError, KeyError, TypeError, ValueError, safetensors.SafetensorError) as error:
        raise InputError(
            f"{path} holds no weights with item ids ({error!r}): write it with "
            "hgru_gym.save_backbone."
        ) from None
    source_items = np.array([numbers.get(item, -1) for item in log.item_ids])
    missing = np.flatnonzero(source_items < 0)
    if len(missing):
        known = np.mean(source_items[log.items] >= 0)
        counts = f"{path} lacks {len(missing):,} of the log's items, {1 - known:.1%} of its events"
        require(
            known >= _MIN_KNOWN_SHARE,
            f"{counts}, such as {log.item_ids[missing[0]]!r}; its own ids are like {ids[:3]}: "
            "save it with the ids that the log has.",
        )
        warnings.warn(f"{counts}. Each starts as its average item.", stacklevel=1)
    transfer_weights(network.restore(len(ids), network.settings, weights), network, source_items)


def transfer_weights(
    source: Backbone, target: Backbone, source_items: np.ndarray | None = None
) -> None:
    """Copy the weights of `source` into `target`, and check that the two then agree.

    Item i of `target` is item `source_items[i]` of `source`, or their mean where that is -1.
    Without `source_items`, the source's items come first, and later items stay as they are.
    """
    n_source = len(source.output_bias)
    n_target = len(target.output_bias)
    weights = source.to(target.output_bias.device).state_dict()
    if source_items is None:
        shared = originals = np.arange(min(n_source, n_target))
    else:
        shared = np.flatnonzero(source_items >= 0)
        originals = source_items[shared]
    tables = {}
    if not n_source == n_target == np.count_nonzero(shared == originals):
        # A constructor that loads its own table may be unable to build a still larger model.
        tables = (source if n_source < n_target else target).item_tables()
    try:
        for name, axis in tables.items():
            old = weights[name].movedim(axis, 0)
            weights[name] = target.state_dict()[name]
            new = weights[name].movedim(axis, 0)
            extra = len(new) - n_target
            if source_items is not None:
                new[extra:] = old[extra:].float().mean(0)
            new[:extra] = old[:extra]
            new[extra + shared] = old[extra + originals]
        target.load_state_dict(weights)
    except (IndexError, RuntimeError) as error:
        raise InputError(_NOT_TRANSFERRED) from error
    require_close(_outputs(target, shared), _outputs(source, originals), _NOT_TRANSFERRED)


def _outputs(network: Backbone, items: np.ndarray) -> Tensor:
    """Return, in one vector, a network's states on a log of `items` and its scores for them."""
    with evaluating(network):
        states = states_of(network, synthetic_log(items, 1, len(network.output_bias)))
        scores = torch.addmv(network.output_bias, network.output_embeddings, states[-1])
        return torch.cat([states.flatten(), scores[items]])
