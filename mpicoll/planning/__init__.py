"""Strategies, costs and the planner. Everything but `replay` is pure, and runs without MPI.

A function is traced (`capture`), each op's rule lists the ways to cut it (`options`), and these are priced (`costs`)
as one problem of linked choices (`space`, `problem`). The solver (`bounds`, `program`, `search`) knows nothing of
arrays. Its picks become a list of actions, which `replay` runs and `table` shows.
"""
