"""Load a run, and recommend in the log's own ids."""

from hgru_gym.recommender.queries import Query, UnknownItemsWarning, UnknownUsersWarning
from hgru_gym.recommender.serving import Recommender

__all__ = ["Query", "Recommender", "UnknownItemsWarning", "UnknownUsersWarning"]
