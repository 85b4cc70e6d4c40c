"""A read is a weighted sum of item directions: added to a state, it raises those items' scores."""

import numpy as np
import torch
from torch import Tensor

from hgru_gym.data.log import chunks, offsets
from hgru_gym.envs.memory.names import FEATURES, READS
from hgru_gym.envs.memory.past import read_past
from hgru_gym.envs.memory.present import read_rules, read_session
from hgru_gym.envs.memory.reading import Reading
from hgru_gym.envs.memory.timeline import MEMORY_SIZE, Timeline
from hgru_gym.model.trace import Trace

_BOUNDS = np.array(list(FEATURES.values()), np.float32).T
_TIMELINE_EVENTS = 1 << 19


def read_sessions(trace: Trace, sessions: np.ndarray, skipped: np.ndarray) -> dict[str, Tensor]:
    """After each event of the sorted `sessions`, but for the first `skipped` of each: the
    `states` [events, H], `reads` [events, reads, H] and `features` [events, features]."""
    log, model, size = trace.log, trace.model, trace.model.hidden_size
    bounds = offsets(log.session_lengths[sessions] - skipped)
    shapes = {"states": [size], "reads": [len(READS), size], "features": [len(FEATURES)]}
    tables = {name: model.zeros().new_empty(bounds[-1], *shape) for name, shape in shapes.items()}
    users = log.session_users[sessions]
    past = log.session_offsets[sessions] - log.session_offsets[log.user_offsets[users]]
    # A user's consecutive sessions share most of their memory.
    unshared = np.minimum(past, np.diff(log.session_offsets[sessions], prepend=0))
    for part in chunks(np.minimum(unshared, MEMORY_SIZE) + np.diff(bounds), _TIMELINE_EVENTS):
        timeline = Timeline(trace, sessions[part])
        for spans in timeline.spans(skipped[part]):
            reading = Reading(model, timeline, spans)
            for read in (read_past, read_session, read_rules):
                read(reading)
            for name, found in (
                ("states", reading.states),
                ("reads", torch.stack([reading.reads[name] for name in READS], 2)),
                ("features", torch.stack([reading.features[name] for name in FEATURES], 2)),
            ):
                real = found.flatten(0, 1).index_select(0, spans.real)
                tables[name].index_copy_(0, spans.rows + bounds[part.start], real)
    tables["features"].clamp_(*model.tensor(_BOUNDS))
    return tables
