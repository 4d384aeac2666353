"""The web layer and the command line: validate, call the pipeline, send."""
