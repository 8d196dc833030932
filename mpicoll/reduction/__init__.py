"""What it means to reduce: the op table, the type rules, and the kernels made from them."""
