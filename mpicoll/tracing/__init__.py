"""`comm.trace()`: what each call did, as events, a timeline and a summary."""
