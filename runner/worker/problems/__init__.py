"""The inputs, baselines and candidates of problem files, as the functions of an op."""
