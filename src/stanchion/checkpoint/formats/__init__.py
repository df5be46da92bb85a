"""How checkpoints store a linear module: the encodings, and the methods that choose among them."""
