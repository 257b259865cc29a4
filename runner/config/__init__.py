"""From the command line and YAML to a list of cases. Nothing here imports torch."""
