"""What an action does. To add a strategy, subclass `Strategy` and put one in `STRATEGIES`."""

from hgru_gym.envs.strategies.base import Strategy
from hgru_gym.envs.strategies.boost import Boost
from hgru_gym.envs.strategies.memory import Memory
from hgru_gym.envs.strategies.thesis import Gate, Noise
from hgru_gym.envs.strategies.valued import ValuedBoost

STRATEGIES: dict[str, Strategy] = {
    "noise": Noise(),
    "gate": Gate(),
    "memory": Memory(),
    "boost": Boost(),
}
# Their forms that can also weigh an item's value.
WITH_VALUES: dict[str, Strategy] = {"boost": ValuedBoost()}
