"""What turns a failure on one rank into an error on the others."""
