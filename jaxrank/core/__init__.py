"""Pure JAX functions from judgements to estimates, and the parts of a simulated trial."""
