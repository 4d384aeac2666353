"""TensorFlow's ops, applied to data that arrives in a request."""
