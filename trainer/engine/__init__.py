"""Build, encode, step and sample: the code that a run executes and preflight traces. It reads no values."""
