"""The agents: their networks, how they learn, and how a run stores them."""
