"""DDPG: actors, critic, replay, exploration and the update."""
