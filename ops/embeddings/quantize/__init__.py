"""Row-wise quantisation to 8, 4 and 2 bits."""
