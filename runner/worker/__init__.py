"""The process that checks and times. It alone imports torch and runs the code that YAML names."""
