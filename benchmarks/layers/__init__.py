"""Training with learned delays and with convolutions, beside the libraries that people use for them."""
