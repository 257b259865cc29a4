"""Whether an impl's result is right."""
