"""Baselines that learn weights between items: item kNN, SLIM and matrix factorisation.

Each scores the weighted sum of the session's items, and is refitted as events arrive.
"""

from dataclasses import dataclass, replace
from itertools import islice

import numpy as np
import torch
from scipy.sparse import csr_array, vstack
from torch import Tensor
from torch.nn import functional

from hgru_gym._support.compiled import compiled
from hgru_gym._support.sparse import from_rows, keep_top_k
from hgru_gym.baselines.base import Algorithm, Predictor, refitted_scores
from hgru_gym.baselines.history import LONGEST_CONTEXT, History, context_matrix, events_before
from hgru_gym.data.log import Log, chunks
from hgru_gym.models.ranking import DEPTH, Catalogue

_CHUNK_PAIRS = 1 << 23
_BATCH_TARGETS = 1024
_NEGATIVES = 128


@dataclass(frozen=True)
class ItemKNN(Algorithm):
    """Scores an item by its summed cosine to the session's items, over the sessions they share.

    Args:
        window: How many of the session's last events are read.
        decay: An event weighs this times the next one.
        neighbours: How many similar items each item keeps.
        shrinkage: Added to the cosine's denominator, against the chance meetings of rare items.
    """

    window: int = 4
    decay: float = 0.6
    neighbours: int = 100
    shrinkage: float = 20.0

    def scores(self, history: History, targets: np.ndarray) -> csr_array:
        context = context_matrix(history.log, targets, self.window, self.decay)
        # The weights do not depend on these settings, so trials that vary them share one fit.
        model = replace(self, window=1, decay=1, repeats=1, repeats_in_past=False)
        return refitted_scores(history, targets, context, model)

    def fit(self, log: Log) -> Predictor:
        weights = self.weights(baskets(log))
        return lambda context: context @ weights

    def weights(self, by_basket: csr_array) -> csr_array:
        """Return [items, items], in which row i holds what item i adds to the other items."""
        by_item = by_basket.T.tocsr()
        norms = np.sqrt(np.diff(by_item.indptr))
        pairs = np.minimum(by_item @ np.diff(by_basket.indptr), len(norms)).astype(np.int64)
        blocks = []
        for rows in chunks(pairs, _CHUNK_PAIRS):
            block = by_item[rows] @ by_basket
            items = np.arange(rows.start, rows.stop).repeat(np.diff(block.indptr))
            block.data /= norms[items] * norms[block.indices] + self.shrinkage
            block.data[items == block.indices] = 0
            block.eliminate_zeros()
            blocks.append(keep_top_k(block, self.neighbours))
        return vstack(blocks, format="csr")


def baskets(log: Log) -> csr_array:
    """Return the sessions as a binary matrix. A long one is cut up, as pairs cost its square."""
    starts = events_before(log, np.arange(len(log.items))) % LONGEST_CONTEXT == 0
    places = starts.cumsum() - 1, log.items
    return csr_array((np.ones(len(starts), np.float32), places)).sign()


@dataclass(frozen=True)
class Slim(ItemKNN):
    """Learns the weights between neighbouring items by a non-negative elastic net.

    For each item j it minimises `|x_j - X w|^2 / 2 + l1 sum(w) + l2 |w|^2 / 2`, where X holds the
    baskets, in `sweeps` passes of coordinate descent.
    """

    l1: float = 0.1
    l2: float = 100.0
    sweeps: int = 5

    def weights(self, by_basket: csr_array) -> csr_array:
        by_item = by_basket.tocsc()
        weights = super().weights(by_basket)
        weights.data = _coordinate_descent(
            by_item.indptr,
            by_item.indices,
            weights.indptr,
            weights.indices,
            self.l1,
            self.l2,
            self.sweeps,
        )
        weights.eliminate_zeros()
        return weights.T.tocsr()


@compiled()
def _coordinate_descent(
    basket_offsets: np.ndarray,
    item_baskets: np.ndarray,
    candidate_offsets: np.ndarray,
    candidates: np.ndarray,
    l1: float,
    l2: float,
    sweeps: int,
) -> np.ndarray:
    """Return SLIM's weight for each candidate neighbour of each item."""
    weights = np.zeros(len(candidates), np.float32)
    residuals = np.zeros(item_baskets.max() + 1)
    for item in range(len(basket_offsets) - 1):
        residuals[item_baskets[basket_offsets[item] : basket_offsets[item + 1]]] = 1
        first = candidate_offsets[item]
        others = candidates[first : candidate_offsets[item + 1]]
        for _ in range(sweeps):
            for entry, other in enumerate(others, first):
                held_by = item_baskets[basket_offsets[other] : basket_offsets[other + 1]]
                unexplained = len(held_by) * weights[entry]
                for basket in held_by:
                    unexplained += residuals[basket]
                change = max(unexplained - l1, 0.0) / (len(held_by) + l2) - weights[entry]
                if change:
                    weights[entry] += change
                    for basket in held_by:
                        residuals[basket] -= change
        # Clearing only what was touched keeps an item's cost independent of the log's size.
        for other in np.append(others, item):
            residuals[item_baskets[basket_offsets[other] : basket_offsets[other + 1]]] = 0
    return weights


@dataclass(frozen=True)
class Factorisation(Algorithm):
    """Scores item i by `q_i . sum_j y_j + b_i`, over the session's weighted items j.

    q and y are fitted to the next item by sampled softmax. b is the log of the rate at which an
    item is drawn as a negative, so the sampling needs no other correction. `window` and `decay`
    are as in `ItemKNN`, and `max_steps` keeps a large log affordable.
    """

    window: int = 8
    decay: float = 0.3
    factors: int = 64
    learning_rate: float = 0.1
    epochs: int = 5
    max_steps: int = 10_000
    seed: int = 0

    def scores(self, history: History, targets: np.ndarray) -> csr_array:
        context = context_matrix(history.log, targets, self.window, self.decay)
        model = replace(self, repeats=1, repeats_in_past=False)
        return refitted_scores(history, targets, context, model)

    def fit(self, log: Log) -> Predictor:
        rates = np.sqrt(np.bincount(log.items) + 1, dtype=np.float32)
        inputs, outputs = self.embeddings(log, rates / rates.sum())
        catalogue = Catalogue(outputs, torch.tensor(rates).log())

        def predict(context: csr_array) -> csr_array:
            states = _embed(context, inputs)
            # Twice the depth leaves room for the items that are dropped as repeats.
            best = catalogue.top_k(states, min(2 * DEPTH, log.n_items))
            probs = catalogue.scores(states[:, None], best).softmax(-1).numpy().ravel()
            lengths = np.full(len(best), best.shape[1])
            return from_rows(probs, best.numpy().ravel(), lengths, log.n_items)

        return predict

    @torch.enable_grad()
    def embeddings(self, log: Log, negative_probs: np.ndarray) -> list[Tensor]:
        """Train y and q, each [items, factors], with Adagrad."""
        generator = np.random.default_rng(self.seed)
        initial = 0.05 * generator.standard_normal((2, log.n_items, self.factors), np.float32)
        inputs, outputs = (torch.tensor(table, requires_grad=True) for table in initial)
        optimizer = torch.optim.Adagrad([inputs, outputs], self.learning_rate)
        targets = log.targets(np.arange(len(log.session_lengths)))
        batches = (
            batch.numpy()
            for _ in range(self.epochs)
            for batch in torch.tensor(generator.permutation(targets)).split(_BATCH_TARGETS)
        )
        for batch in islice(batches, self.max_steps):
            states = _embed(context_matrix(log, batch, self.window, self.decay), inputs)
            positives = torch.tensor(log.items[batch])
            negatives = torch.tensor(generator.choice(log.n_items, _NEGATIVES, p=negative_probs))
            right = (states * functional.embedding(positives, outputs, sparse=True)).sum(1)
            wrong = states @ functional.embedding(negatives, outputs, sparse=True).T
            wrong = wrong.masked_fill(positives[:, None] == negatives, -torch.inf)
            optimizer.zero_grad()
            (-torch.column_stack([right, wrong]).log_softmax(1)[:, 0].sum()).backward()
            with torch.sparse.check_sparse_tensor_invariants(False):  # torch warns unless told
                optimizer.step()
        return [inputs.detach(), outputs.detach()]


def _embed(context: csr_array, table: Tensor) -> Tensor:
    """Return `context @ table`, with a sparse gradient."""
    return functional.embedding_bag(
        torch.tensor(context.indices),
        table,
        torch.tensor(context.indptr[:-1]),
        mode="sum",
        sparse=True,
        per_sample_weights=torch.tensor(context.data),
    )
