"""Methods for partly wrong labels, each usable in a user's own training loop."""
