"""From an impl's description to something that can be called."""
