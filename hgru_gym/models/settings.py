"""The settings of the model and its training."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, get_args

from hgru_gym._support.imports import OWN_BACKBONE, require_import_path
from hgru_gym.errors import InputError, require, require_choice, require_range

Loss = Literal["cross-entropy", "top1", "top1-max", "bpr", "bpr-max"]
Propagation = Literal["init", "all"]


@dataclass(frozen=True)
class ModelSettings:
    """Which model is trained, and how.

    The shape, dropout, optimiser and lanes are HGRU4REC's. Another backbone takes its own settings
    as `init_args`.

    Args:
        hidden_size: Size of the embeddings, the session state and the user state.
        hierarchical: Use a user GRU above the session GRU. Without it, the model is GRU4Rec.
        propagation: Whether the user state only starts a session, or also feeds every event.
        tied_embeddings: Use one embedding for an item as input and as output.
        session_dropout: Dropout on the session state that is scored.
        user_dropout: Dropout on the user state.
        init_dropout: Dropout on a session's initial state.
        embedding_dropout: Dropout on the input embedding.
        loss: The loss per target.
        tanh_scores: Apply tanh to the scores before a TOP1 or BPR loss, as the thesis does.
        bpr_penalty: Weight of BPR-max's score regularisation (lambda).
        negatives: Number of sampled negatives, which all targets of a step share.
        negative_alpha: Negatives are sampled by their event counts to this power.
        in_batch_negatives: Also use the step's other targets as negatives.
        learning_rate: Adagrad's learning rate for the item table.
        layer_share: The other weights' learning rate, as a share of the item table's.
        weight_decay: L2 penalty on the weights that a step touches, added to the summed loss.
        averaging: Decay of the moving average of each epoch's weights. 0 turns averaging off.
        lanes: Users in a step, on each device. Null takes as many as give about 600 events.
        piece_length: Most events that a step takes from one user.
        epochs: Most passes over the sessions.
        patience: Stop after this many epochs in which MRR@20 on `valid` gained less than 0.0003.
            Null never stops early.
        warm_start: Warm-start a run's final model from its first, and train for half as many
            epochs. Without this, and with a backbone of your own, it retrains from scratch for
            the same number of epochs.
        bfloat16: Take training's large products in bfloat16, on a CPU that supports it.
        backbone: The import path of the model's class, or a dict of its `class_path` and
            `init_args`. Naming it here allows its import.
        weights: A file from `hgru_gym.save_backbone`, to use in place of training.
        fine_tune: Train further, starting from `weights`.
    """

    hidden_size: int = 160
    hierarchical: bool = True
    propagation: Propagation = "init"
    tied_embeddings: bool = True
    session_dropout: float = 0.4
    user_dropout: float = 0.25
    init_dropout: float = 0.25
    embedding_dropout: float = 0.35
    loss: Loss = "cross-entropy"
    tanh_scores: bool = False
    bpr_penalty: float = 0.5
    negatives: int = 512
    negative_alpha: float = 0.5
    in_batch_negatives: bool = False
    learning_rate: float = 0.2
    layer_share: float = field(default=0.15, metadata={"if_absent": 1.0})
    weight_decay: float = 0.015
    averaging: float = 0.5
    lanes: int | None = None
    piece_length: int = 16
    epochs: int = 8
    patience: int | None = 2
    warm_start: bool = field(default=True, metadata={"if_absent": False})
    bfloat16: bool = field(default=True, metadata={"speed_only": True})
    backbone: str | dict[str, Any] = field(default=OWN_BACKBONE, hash=False)
    weights: str | None = None
    fine_tune: bool = False

    @property
    def class_path(self) -> str:
        """The import path of the backbone's class."""
        return self.backbone if isinstance(self.backbone, str) else self.backbone["class_path"]

    @property
    def init_args(self) -> dict[str, Any]:
        """The keyword arguments of the backbone's constructor."""
        return {} if isinstance(self.backbone, str) else self.backbone["init_args"]

    @property
    def trains(self) -> bool:
        """Whether the model is trained, and not just loaded from `weights`."""
        return self.weights is None or self.fine_tune

    def __post_init__(self) -> None:
        require_choice("loss", self.loss, get_args(Loss))
        require_choice("propagation", self.propagation, get_args(Propagation))
        require_range(self, "hidden_size piece_length epochs", 1)
        require_range(
            self, "negatives negative_alpha bpr_penalty learning_rate layer_share weight_decay", 0
        )
        require_range(
            self, "session_dropout user_dropout init_dropout embedding_dropout averaging", 0, 0.99
        )
        for name in ("lanes", "patience"):
            if getattr(self, name) is not None:
                require_range(self, name, 1)
        object.__setattr__(self, "backbone", _normalised(self.backbone))
        require(
            self.weights is not None or not self.fine_tune,
            "fine_tune starts from a file: give it as weights.",
        )
        require(
            self.negatives > 0 or self.in_batch_negatives,
            "There are no negatives: set negatives above 0, or in_batch_negatives to true.",
        )
        require(
            not (self.tanh_scores and self.loss == "cross-entropy"),
            "tanh_scores is for the TOP1 and BPR losses: turn it off for cross-entropy.",
        )


def _normalised(backbone: Any) -> str | dict[str, Any]:
    """Return `backbone` as JSON would give it back, so training and loading build one model."""
    given = dict(backbone) if isinstance(backbone, Mapping) else {"class_path": backbone}
    require("class_path" in given, "backbone lacks its class: give it as backbone.class_path.")
    if isinstance(path := given.pop("class_path"), type):
        path = f"{path.__module__}.{path.__qualname__}"
    require_import_path(path)
    try:
        # The parser leaves a flag such as --model.backbone.init_args.layers beside class_path.
        arguments = json.loads(json.dumps({**(given.pop("init_args", None) or {}), **given}))
    except (TypeError, ValueError) as error:
        raise InputError(f"init_args are stored as JSON: give plain values ({error}).") from None
    return {"class_path": path, "init_args": arguments} if arguments else path
