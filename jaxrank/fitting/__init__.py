"""The labelled interface: validate a request, run the core, and attach the labels."""
