"""One device: loading, the persistent batch, graphs and the step itself."""
