"""What `recordfeed inspect` finds, and how it is shown."""
