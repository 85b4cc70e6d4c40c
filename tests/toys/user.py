"""A user from outside the library."""

import hgru_gym


class Follower(hgru_gym.User):
    """Wants whatever most often followed their last item, and leaves after eight events."""

    def respond(self, sessions, slate, draws):
        rules = sessions.source.model.rules
        last = sessions.latest_items(1)[:, 0].clip(0, len(rules.after_items) - 1)
        wanted = rules.after_items[last].gather(1, rules.after_counts[last].argmax(1, True))[:, 0]
        return hgru_gym.Feedback(wanted, clicked=slate[:, 0] == wanted, left=sessions.length >= 7)
