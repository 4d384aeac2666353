"""Where files live, and how a pattern finds them."""
