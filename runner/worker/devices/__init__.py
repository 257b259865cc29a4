"""Each kind of device: its identity, its memory, and how to wait for it."""
