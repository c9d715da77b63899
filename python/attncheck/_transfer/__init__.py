"""Gets a function to a worker process as the caller has set it up. setup.py is the entry."""
