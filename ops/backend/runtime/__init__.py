"""What runs on the host around a kernel: argument checks, call plans, the disk cache and the driver."""
