"""The Group: its count, its bounds and its noise."""
