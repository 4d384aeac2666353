"""Where files live, and how their bytes become checked records."""
