"""The Python calls, which `runner` exports."""
