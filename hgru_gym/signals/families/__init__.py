"""The four sources of evidence: the user's past, this session, the crowd and what is live."""
