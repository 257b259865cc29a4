"""Ways to time a call on a device, and the rounds in which impls take turns."""
