"""Weights that go into a model of another catalogue: a file's, or an earlier model's."""

import json
import warnings
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import safetensors
import safetensors.torch

from hgru_gym._support.files import local_path, write_bytes
from hgru_gym.data.log import Log
from hgru_gym.errors import InputError, require
from hgru_gym.model.backbone import Backbone
from hgru_gym.model.checker import are_close, check_backbone, evaluating, made_up_users, states_of

_CHECKED_ITEMS = 4096
_LEAST_KNOWN = 0.5  # of the events; with fewer, the ids are of another kind or catalogue


def save_backbone(backbone: Backbone, item_ids: Iterable[object], path: str | Path) -> None:
    """Write a trained backbone for the `weights` setting. `item_ids` are the log's ids of its
    items 0, 1, 2 and so on."""
    check_backbone(backbone)
    ids, n_items = list(map(str, item_ids)), len(backbone.output_bias)
    require(
        len(ids) == len(set(ids)) == n_items,
        f"The backbone has {n_items} items, and there are {len(ids)} ids, {len(set(ids))} of them "
        "distinct: give each item's id once, in order.",
    )
    # Copies, since safetensors refuses weights that are tied.
    weights = {name: x.cpu().contiguous().clone() for name, x in backbone.state_dict().items()}
    write_bytes(local_path(path), safetensors.torch.save(weights, {"item_ids": json.dumps(ids)}))


def load_weights(network: Backbone, path: str, log: Log) -> None:
    """Fill `network`, which has the items of `log`, from a file of `save_backbone`."""
    try:
        with safetensors.safe_open(local_path(path), "pt") as file:
            ids = json.loads((file.metadata() or {})["item_ids"])
            weights = file.get_tensors()
        numbers = {str(item): number for number, item in enumerate(ids)}
    except (OSError, KeyError, TypeError, ValueError, safetensors.SafetensorError) as error:
        raise InputError(
            f"{path} holds no weights with item ids ({error!r}): write it with "
            "hgru_gym.save_backbone."
        ) from None
    rows = np.array([numbers.get(item, -1) for item in log.item_ids])
    known, lacking = (rows >= 0)[log.items].mean(), np.flatnonzero(rows < 0)
    if len(lacking):
        counts = f"{path} lacks {len(lacking):,} of the log's items, {1 - known:.1%} of its events"
        require(
            known >= _LEAST_KNOWN,
            f"{counts}, such as {log.item_ids[lacking[0]]!r}; its own ids are like "
            f"{list(numbers)[:3]}: save it with the ids that the log has.",
        )
        warnings.warn(f"{counts}. Each starts as its average item.", stacklevel=1)
    carry(network.restore(len(ids), network.settings, weights), network, rows, fill=True)


def carry(old: Backbone, new: Backbone, rows: np.ndarray | None = None, fill: bool = False) -> None:
    """Give `new` the weights of `old`. Its item i is `rows[i]` there, or -1 if `old` lacks it; by
    default the old items come first. With `fill` a new item is the old ones' mean."""
    n_old, n_new = len(old.output_bias), len(new.output_bias)
    if rows is None:
        rows = np.where(np.arange(n_new) < n_old, np.arange(n_new), -1)
    kept, weights = np.flatnonzero(rows >= 0), old.to(new.output_bias.device).state_dict()
    # A model of another catalogue's size shows which of the weights go by item.
    moved = n_old == n_new and (rows != np.arange(n_new)).any()
    resized = new.build(n_new + 1, new.settings, 0).state_dict() if moved else weights
    for name, weight in new.state_dict().items():
        axes = np.flatnonzero(np.not_equal(weight.shape, resized[name].shape))
        if not len(axes):
            weight.copy_(weights[name])
            continue
        into, source = (one.movedim(int(axes[0]), 0) for one in (weight, weights[name]))
        extra = len(into) - n_new
        _require_carried(len(axes) == 1 and 0 <= extra == len(source) - n_old)
        if fill:
            into[extra:] = source[extra:].float().mean(0)
        into[:extra], into[extra + kept] = source[:extra], source[extra + rows[kept]]
    kept = kept[:: -(-len(kept) // _CHECKED_ITEMS)]
    users = made_up_users(len(kept))
    with evaluating(old), evaluating(new):
        found, expected = (
            [
                states_of(network, [[items[session] for session in user] for user in users]),
                network.output_embeddings[items],
                network.output_bias[items],
            ]
            for network, items in ((new, kept), (old, rows[kept]))
        )
        _require_carried(all(map(are_close, found, expected)))


def _require_carried(condition: bool) -> None:
    require(
        condition,
        "The backbone gives other states or scores once its weights are copied into a new one. "
        "Keep all that it draws or learns in its state_dict, with a row per item in each item "
        "table, after any extra rows such as padding.",
    )
