"""The rules, and NumPy's functions in terms of them. Importing this package registers them all."""

from mpicoll.sharding.ops import elementwise, indexing, joining, products, reductions, shapes, statistics, taking

__all__ = ["elementwise", "indexing", "joining", "products", "reductions", "shapes", "statistics", "taking"]
