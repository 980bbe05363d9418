"""Notes, during the forward pass, what autograd does not: the inputs, and the ops on them."""
