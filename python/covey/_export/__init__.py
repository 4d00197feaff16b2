"""`covey.export`: from a PyTorch module to a folder that `covey serve` takes."""
