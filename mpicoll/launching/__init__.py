"""Starting jobs: the launcher on one side, and MPI's start-up in each rank on the other."""
