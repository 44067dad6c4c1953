"""Array types, errors, file writing and parallel execution."""
