"""What users pass to a call, described for the other ranks and laid out for the transports."""
