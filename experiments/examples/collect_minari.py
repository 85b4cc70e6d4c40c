"""Record a random policy in the simulator as a Minari dataset, and replay what was stored."""

import os
import tempfile
import warnings

import gymnasium as gym
import minari
import numpy as np

DATASET_ID = "hgru4rec/random-v0"
EPISODES = 20

# Minari asks for an author and a link, which a dataset that is not published can do without.
warnings.filterwarnings("ignore", message=r"`\w+` is set to None")

with tempfile.TemporaryDirectory() as folder:
    os.environ["MINARI_DATASETS_PATH"] = folder
    env = minari.DataCollector(gym.make("hgru_gym:HGRU4REC-Sim-v1"), record_infos=True)
    for _ in range(EPISODES):
        env.reset()  # Minari stores a seed, which fixes the session and the user's choices
        terminated = False
        while not terminated:
            _, _, terminated, _, _ = env.step(env.action_space.sample())
    env.create_dataset(DATASET_ID, algorithm_name="random", description="Uniform actions")
    env.close()

    dataset = minari.load_dataset(DATASET_ID)
    assert dataset.total_episodes == EPISODES
    env = dataset.recover_environment()
    seeds = [one["seed"] for one in dataset.storage.get_episode_metadata(range(EPISODES))]
    for episode, seed in zip(dataset.iterate_episodes(), seeds, strict=True):
        _, info = env.reset(seed=int(seed))
        assert info["session"] == episode.infos["session"][0]
        observations, rewards, terminations, _, _ = zip(
            *map(env.step, episode.actions), strict=True
        )
        np.testing.assert_array_equal(observations, episode.observations[1:])
        np.testing.assert_array_equal(rewards, episode.rewards)
        np.testing.assert_array_equal(terminations, episode.terminations)
    print(f"Replayed {dataset.total_steps} steps of {EPISODES} episodes exactly.")
