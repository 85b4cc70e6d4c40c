"""What `hgru simulate` trains, and how it compares those agents with the controls."""

from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, replace
from typing import Any

import torch

from hgru_gym._support.devices import full_precision
from hgru_gym.agents.settings import AgentSettings
from hgru_gym.agents.stored import StoredAgent, agent_settings
from hgru_gym.envs.rewards import SLATE_SIZE
from hgru_gym.envs.settings import SIMULATED_USER, EnvSettings, NameOrCallable, simulator_settings
from hgru_gym.envs.strategies import Reranker, Strategy
from hgru_gym.envs.strategies.residual import CachedResidual, Residual
from hgru_gym.envs.tensor_env import EpisodePool
from hgru_gym.envs.users import UserSettings
from hgru_gym.errors import require_range
from hgru_gym.evaluation.simulated import (
    BEST_RULE,
    LONG_TERM,
    MYOPIC,
    NEUTRAL,
    REPLAY_AGENT,
    by_impatience,
    digests,
)
from hgru_gym.evaluation.statistics import Gain
from hgru_gym.models.trace import Trace
from hgru_gym.runs import Run
from hgru_gym.runs.methods import AGENT, ENVIRONMENT
from hgru_gym.simulation import controls
from hgru_gym.simulation.comparison import (
    EPISODES,
    VALID_EPISODES,
    acting,
    compare_totals,
    play_episodes,
    showing,
    valid_seed,
)

# In the results, `agent` is the long-term one.
_RESULT_NAMES = {LONG_TERM: AGENT, AGENT: REPLAY_AGENT}
_ASSUMPTIONS = ("impatience", "attention", "reward", "user", "slate_size")
_OTHERS_SHARE = 4  # the other impatiences get one episode in this many
# How the learners are tuned for the simulator. Few envs give a value many rounds to spread in.
_SHARED: dict[str, Any] = {"epochs": 3, "rows": 256, "critic_width": 64, "critic_rate": 5e-3}
_GROUPS: dict[str, Any] = {"updates": 2, "group_noise": 0.2, "group_rate": 3e-3}
_DDPG: dict[str, Any] = {"updates": 8, "actor_rate": 3e-4, "noise": 0.4, "tau": 0.05}


@dataclass(frozen=True)
class ExperimentSettings:
    """What is assumed of the user, how the agents are trained, and how much is played.

    Args:
        impatience: After a miss, the user leaves with this probability times the misses in a row.
        other_impatiences: The same policies are also compared at each of these, as in [0,0.05], on
            a quarter of the episodes.
        attention: The probability that the user looks at each position, as in [1,0.5,0.25]. Null
            is 1 / log2(1 + p) at position p.
        reward: What the agents and `best-rule` aim for: `clicks`, `events`, `value`, `novelty`, or
            the import path of a function. Null is `value` if the log has values, and else `clicks`.
        user: The import path of a subclass of `hgru_gym.User`.
        slate_size: The number of items on a slate.
        signals: The agents and `best-rule` read the signals, and start from the scores of the run's
            own agent. Null is on if the run has each event's time.
        gamma: The discount of `long-term`. That of `myopic` is 0.
        group: The number of actions that an agent tries on each decision. 1 is DDPG.
        steps: The number of env steps that each agent trains for.
        episodes: The number of sessions that each policy plays.
        seed: Seeds the training, the episodes and the user's random numbers.

    Examples:
        ```sh
        hgru simulate runs/shop --impatience 0.05 --reward events --signals false
        ```
    """

    impatience: float = UserSettings.impatience
    other_impatiences: tuple[float, ...] = (0.0, 0.01, 0.05)
    attention: tuple[float, ...] | None = None
    reward: NameOrCallable | None = None
    user: str = SIMULATED_USER
    slate_size: int = SLATE_SIZE
    signals: bool | None = None
    gamma: float = 0.99
    group: int = 16
    steps: int = 80_000
    episodes: int = EPISODES
    seed: int = 0

    def __post_init__(self) -> None:
        require_range(self, "episodes", 1)
        require_range(self, "seed", 0, 2**32)
        for impatience in self.other_impatiences:
            UserSettings(impatience=impatience)

    def for_run(self, run: Run) -> "ExperimentSettings":
        """Return the settings with the defaults that depend on the run filled in."""
        return replace(
            self,
            reward=self.reward or ("value" if run.log.has_values else "clicks"),
            signals=run.log.event_times is not None if self.signals is None else self.signals,
        )

    def assumptions(self) -> dict[str, Any]:
        """Return the env's settings that every policy shares."""
        return {name: getattr(self, name) for name in _ASSUMPTIONS}


def twin_agents(run: Run, settings: ExperimentSettings) -> dict[str, AgentSettings]:
    """Return the settings of `long-term` and `myopic`, which differ in their discount alone."""
    has_base = settings.signals and run.has(f"agents/{AGENT}")
    has_base = has_base and isinstance(agent_settings(run, AGENT).env.action_strategy, Reranker)
    agent = AgentSettings(
        simulator_settings("residual", signals=settings.signals, **settings.assumptions()),
        base=AGENT if has_base else None,
        group=settings.group,
        gamma=settings.gamma,
        steps=settings.steps,
        **_SHARED,
        **(_DDPG if settings.group == 1 else _GROUPS),
    )
    return {LONG_TERM: agent, MYOPIC: replace(agent, gamma=0.0)}


@full_precision()
def compare_policies(
    run: Run, settings: ExperimentSettings, device: torch.device, say: Callable[[str], None]
) -> dict[str, Any]:
    """Tune `best-rule` on `valid`, and compare the controls and the stored agents on `test`."""
    trace = Trace(run.load_model(ENVIRONMENT, device), run.log)
    names = [name for name in run.names("agents") if agent_settings(run, name).env.simulated]
    names = [AGENT] * run.has(f"agents/{AGENT}") + names
    agents = {name: StoredAgent.load(run, name, device) for name in names}
    # The controls play in the twins' env, so the rule reads what they read.
    twin = agents[LONG_TERM]
    assert isinstance(twin.strategy, Residual)
    shared = twin.env, CachedResidual(twin.strategy)

    def pool(env: EnvSettings, strategy: Strategy, split: str, **changes: Any) -> EpisodePool:
        own = {name: getattr(env, name) for name in ("carry", "signals", "value_signal")}
        env = simulator_settings(env.strategy, **own | settings.assumptions() | changes)
        return EpisodePool.of(trace, split, env, strategy)

    say(f"Tuning {BEST_RULE} on valid")
    episodes = min(settings.episodes, VALID_EPISODES)
    rule = controls.tune_rule(pool(*shared, "valid"), episodes, valid_seed(settings.seed))
    players = {
        NEUTRAL: (shared, showing(controls.top_slates)),
        "popularity": (shared, showing(controls.popular_slates)),
        "worst": (shared, showing(controls.worst_slates)),
        BEST_RULE: (shared, showing(rule.slates)),
    }
    if twin.base:
        players[REPLAY_AGENT] = shared, acting(None)  # the zero residual shows the base's slates
    for name, agent in agents.items():
        env: Any = shared if name in (LONG_TERM, MYOPIC) else (agent.env, agent.strategy)
        players.setdefault(_RESULT_NAMES.get(name, name), (env, acting(agent.act)))

    def compare_at(impatience: float, episodes: int) -> dict[str, Any]:
        say(f"Comparing the policies at impatience {impatience:g}")
        totals = {
            name: play_episodes(
                pool(*env, "test", impatience=impatience), player, episodes, settings.seed
            )
            for name, (env, player) in players.items()
        }
        against = {
            name: compare_totals(totals[AGENT], totals[name])
            for name in (MYOPIC, BEST_RULE, REPLAY_AGENT)
            if name in totals
        }
        policies = {name: compare_totals(own, totals[NEUTRAL]) for name, own in totals.items()}
        return {"policies": policies, "lead": against[MYOPIC], "against": against}

    others = sorted(set(settings.other_impatiences) - {settings.impatience})
    fewer = -(-settings.episodes // _OTHERS_SHARE)
    return {
        "settings": asdict(settings),
        "sources": digests(run, [f"models/{ENVIRONMENT}", *(f"agents/{name}" for name in names)]),
        "rule": asdict(rule),
        "untrained": [name for name in (LONG_TERM, MYOPIC) if agents[name].best is None],
        **compare_at(settings.impatience, settings.episodes),
        "other_impatiences": {f"{value:g}": compare_at(value, fewer) for value in others},
    }


def simulation_table(results: dict[str, Any]) -> Iterator[str]:
    """Yield the lines of a plain-text table of the results."""
    measures = [name for name in results["lead"] if name != "total_value"]

    def block(title: str, policies: dict[str, Any], mean: str) -> Iterator[str]:
        rows = {f"\n{title:<16}": measures} | {
            f"  {name:<14}": [_cell(figures[measure], mean) for measure in measures]
            for name, figures in policies.items()
        }
        for label, cells in rows.items():
            yield (label + "".join(f"{cell:<36}" for cell in cells)).rstrip()

    yield f"Simulated mean of a session, and gain over neutral [95%]. `agent` is {LONG_TERM}."
    for impatience, policies in by_impatience(results).items():
        yield from block(f"impatience {impatience}", policies, "mean")
    yield f"\nThe lead of {LONG_TERM} at impatience {results['settings']['impatience']:g}"
    yield from block("over", results["against"], "difference")
    for name in results["untrained"]:
        yield f"\nNo checkpoint of {name} beat its starting point on valid, so it adds nothing."
    yield "\nThe user's attention and impatience are assumed. No real user has met these policies."


def _cell(figures: Gain, mean: str) -> str:
    gain = "" if figures["gain"] is None else "{gain:+z.1%}"
    interval = "" if figures["low"] is None else " [{low:+z.1%}, {high:+z.1%}]"
    return f"{figures[mean]:<z7.2f}" + (gain + interval).format_map(figures)
