"""Model families. Each is a package that lists its `Family` subclasses as FAMILIES. They share `parts`."""
