"""The kinds of file that hold tensors by name, each as a `WeightFile`."""
