"""What each part of a model does to a metric."""
