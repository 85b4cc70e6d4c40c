"""Slow, plain versions of the fast paths, written from the method alone."""

import math
from collections import Counter, defaultdict

import torch


def rank(scores, target, cutoff=20):
    if target >= len(scores):
        return cutoff + 1
    rivals = sum(score >= scores[target] for item, score in enumerate(scores) if item != target)
    return min(1 + int(rivals), cutoff + 1)


def scores(network, state):
    weights = network.output_embeddings.double()
    return ((weights * state.double()).sum(1) + network.output_bias.double()).tolist()


def gru(weights, x, state):
    input_weight, state_weight, input_bias, state_bias = weights
    from_input = (input_weight @ x + input_bias).chunk(3)
    from_state = (state_weight @ state + state_bias).chunk(3)
    reset = torch.sigmoid(from_input[0] + from_state[0])
    keep = torch.sigmoid(from_input[1] + from_state[1])
    return (1 - keep) * torch.tanh(from_input[2] + reset * from_state[2]) + keep * state


def step(network, item, state, user):
    if item >= len(network.items):
        return state
    size, settings = network.hidden_size, network.settings
    x = network.items[item, :size] if settings.tied_embeddings else network.items[item, size + 1 :]
    if settings.hierarchical and settings.propagation == "all":
        x = torch.cat([x, user])
    return gru(list(network.session_gru.parameters()), x, state)


def next_start(network, state, user):
    """The next session's first state and user state."""
    if not network.settings.hierarchical:
        return torch.zeros_like(state), user
    user = gru(list(network.user_gru.parameters()), state, user)
    return torch.tanh(network.session_init.weight @ user + network.session_init.bias), user


def trace(network, sessions, pasts=None):
    """Each of one user's sessions as (first state, user state, state after each event). If they
    overlap, `pasts` says how many had ended before each one started."""
    result, starts = [], [(torch.zeros(network.hidden_size),) * 2]
    for session, past in zip(sessions, pasts or range(len(sessions)), strict=True):
        first, user = starts[past]
        state, states = first, []
        for item in session:
            state = step(network, item, state, user)
            states.append(state)
        result.append((first, user, states))
        any_known = min(session) < len(network.items)
        starts.append(next_start(network, state, starts[-1][1]) if any_known else starts[-1])
    return result


def loss(name, p, negatives, penalty=0.5):
    """One target's loss, from its score and its (unmasked) negatives' scores."""
    if not len(negatives):
        return p * 0
    w = negatives.softmax(0)
    top1 = torch.sigmoid(negatives - p) + torch.sigmoid(negatives**2)
    return {
        "top1": lambda: top1.mean(),
        "top1-max": lambda: (w * top1).sum(),
        "bpr": lambda: -torch.sigmoid(p - negatives).log().mean(),
        "bpr-max": lambda: (
            -(w * torch.sigmoid(p - negatives)).sum().log() + penalty * (w * negatives**2).sum()
        ),
        "cross-entropy": lambda: -(p.exp() / (p.exp() + negatives.exp().sum())).log(),
    }[name]()


def memory(model, sessions, t, memory_size=1024, window=256, popular=1024, pasts=None):
    """The reads and the unclipped features after event `t` (from 0) of the last of `sessions`."""
    sessions = [[int(item) for item in session] for session in sessions]
    states = [one[2] for one in trace(model.network, sessions, pasts)]
    now, state = sessions[-1][: t + 1], states[-1][t]
    entries = [
        (states[s][i - 1], session[i - 1], session[i], len(sessions) - 2 - s)
        for s, session in enumerate(sessions[:-1])
        for i in range(1, len(session))
    ][-memory_size:]
    items, ages = [entry[2] for entry in entries], [entry[3] for entry in entries]
    raw = scores(model.network, state)
    known = len(raw)  # an item beyond these has no chance, direction or rule
    raw += [-100.0] * max(map(max, sessions))
    normalised = set(range(min(popular, known))) | set(items)
    total = math.log(sum(math.exp(raw[item]) for item in normalised))
    score = [value - total for value in raw]

    def cosine(other):
        return float(torch.cosine_similarity(state, other, dim=0))

    def softmax(logits):
        top = max(logits.values(), default=0)
        masses = {key: math.exp(value - top) for key, value in logits.items()}
        return {key: mass / sum(masses.values()) for key, mass in masses.items()}

    def read(weights, item_of):
        keys = (key for key in weights if item_of[key] < known)
        terms = (weights[key] * model.directions[item_of[key]] for key in keys)
        return sum(terms, torch.zeros_like(state))

    def log_mass(items):
        return math.log(sum(math.exp(score[item]) for item in items)) / 5 if items else -math.inf

    every = range(len(entries))
    fresh = [m for m in every if items[m] not in now]
    cosines = [cosine(entry[0]) for entry in entries]
    held = defaultdict(set)
    for item, age in zip(items, ages, strict=True):
        held[min(age, 63)].add(item)
    decays = [0.7**lag for lag in range(min(8, len(now)))]
    overlaps = [
        sum(d * (now[-1 - lag] in held[min(age, 63)]) for lag, d in enumerate(decays)) / sum(decays)
        for age in ages
    ]
    own = {
        m: 1 / (1 + math.exp(-score[items[m]] - 3.5)) for m in fresh if items[m] not in items[:m]
    }
    after = {m: (1 + ages[m]) ** -0.5 for m in every if entries[m][1] == now[-1]}
    weights = {
        "similar": softmax({m: 15 * cosines[m] for m in every}),
        "recent": softmax(
            {m: 4 * cosines[m] + 0.5 * score[items[m]] - 1.5 * math.log1p(ages[m]) for m in fresh}
        ),
        "kindred": softmax({m: 4 * overlaps[m] + 0.7 * score[items[m]] for m in fresh}),
        "own": {m: w / max(1, math.hypot(*own.values())) for m, w in own.items()},
        "own_after": {m: w / (0.5 + sum(after.values())) for m, w in after.items()},
    }
    reads = {name: read(weight, items) for name, weight in weights.items()}
    features = {f"{name}_peak": max(w.values(), default=0) for name, w in weights.items()}
    for name in ("similar", "recent", "kindred"):
        terms = [w * score[items[m]] / 5 for m, w in weights[name].items()]
        features[f"{name}_score"] = sum(terms) if terms else -math.inf

    visible = range(max(0, len(now) - window), len(now))
    own_cosines = {i: cosine(states[-1][i - 1]) for i in visible[1:]}
    reads["session"] = read(softmax({i: score[now[i]] for i in visible}), now)
    reads["session_after"] = read(softmax({i: 15 * c for i, c in own_cosines.items()}), now)

    rules = model.rules
    for name, table, source, banned in (
        ("rules", rules[:2], now[-1:], ()),
        ("rules_before", rules[2:], now[-1:], now),
        ("rules_previous", rules[:2], now[-2:-1], now),
    ):
        source = [item for item in source if item < known]
        pairs = [pair for i in source for pair in zip(*(x[i].tolist() for x in table), strict=True)]
        counts = {item: count**1.5 for item, count in pairs if count and item not in banned}
        weight = {item: count / (1 + sum(counts.values())) for item, count in counts.items()}
        reads[name] = read(weight, range(len(raw)))
        features[f"{name}_count"] = math.log1p(sum(counts.values())) / 3
        features[f"{name}_peak"] = max(weight.values(), default=0)

    size = max(len(items), 1)
    features |= {
        "log_step": math.log(len(now)) / 3,
        "top_score": max(score[item] for item in normalised) / 5,
        "last_score": score[now[-1]] / 5,
        "last_in_memory": now[-1] in items,
        "last_is_repeat": now[-1] in now[:-1],
        "in_memory_share": sum(item in items for item in now) / len(now),
        "repeat_share": 1 - len(set(now)) / len(now),
        "last_two_equal": len(now) > 1 and now[-1] == now[-2],
        "memory_size": math.log1p(len(items)) / 3,
        "memory_repeats": (len(items) - len(set(items))) / size,
        "memory_session_repeats": (len(items) - len(Counter(zip(items, ages, strict=True)))) / size,
        "memory_mass": log_mass(items),
        "memory_cosine": max(cosines, default=-math.inf),
        "recent_cosine": sum(w * cosines[m] for m, w in weights["recent"].items()),
        "kindred_overlap": max(overlaps, default=0),
        "own_after_count": math.log1p(sum(after.values())) / 3,
        "session_mass": log_mass([now[i] for i in visible]),
        "session_cosine": max(own_cosines.values(), default=-math.inf),
    }
    return reads, features


def opening_ranks(trace, sessions, cutoff=20):
    """The frozen model's rank of each session's first item."""
    firsts = trace.log.items[trace.log.session_offsets[sessions]]
    pairs = zip(trace.starts(sessions)[0], firsts, strict=True)
    return torch.tensor([rank(scores(trace.model.network, x), item, cutoff) for x, item in pairs])
