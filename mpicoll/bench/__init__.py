"""`mpicoll bench`: each collective beside the MPI library's own call, in the same processes."""
