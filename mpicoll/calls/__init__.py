"""The one path of a call: describe it, agree, move the data, finish.

Each rank describes its call as a `Call`. All ranks' calls together decide a plan, and the hash of them all is the
plan's digest. A rank runs the plan that its own call led to last time, and the first step of every plan compares
digests. If they are all equal, every rank's call is the one in that plan, so the plan is right. If not, every rank
sees that, and they exchange their calls and make the plan, or all raise the same error.
"""
