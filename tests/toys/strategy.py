"""A strategy from outside the library."""

from hgru_gym.envs.strategies import Perturbation


class Echo(Perturbation):
    """Pushes the state towards what most often followed the last item."""

    actions = {"echo": "the last item's usual successor"}
    features = {"evidence": (0.0, 10.0)}

    def read(self, sessions):
        model = sessions.source.model
        last = sessions.latest_items(1)[:, 0].clip(0, model.n_items - 1)
        counts, best = model.rules.after_counts[last].max(1, keepdim=True)
        push = model.directions[model.rules.after_items[last].gather(1, best)[:, 0]]
        return {"features": counts.log1p(), "push": push}

    def perturb(self, sessions, actions):
        return sessions.state[:, None] + actions * sessions["push"][:, None]
