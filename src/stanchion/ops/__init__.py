"""The ops that models are written in, and the back ends that supply them."""
