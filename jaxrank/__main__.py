"""`python -m jaxrank`."""

from jaxrank.cli import main

main()
