"""What several methods measure: metrics, gradients, activations and generated text."""
