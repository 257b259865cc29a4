"""Has cases measured, in this process, in a worker or on a cluster, and keeps their rows."""
