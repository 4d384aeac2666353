"""Each module here has a function, or a Typer group, of its own name: one subcommand."""
