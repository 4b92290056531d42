"""Linear models of one step of a controlled system, `Ψ' ≈ AΨ + Bu`, from second moments alone."""
