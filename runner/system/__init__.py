"""What the operating system offers: the machine's description, its allocator, its load and its signals."""
