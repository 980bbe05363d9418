"""LSTM, GRU and RNN layers whose weights are each used once, on all time steps together.

Torch's fused layers hide the gates' gradients, and an unrolled one uses each weight T times. Here
the input's product is one Linear, the scan over time is one node, and a node that computes nothing
stands for the hidden state's products. So each weight's norm is one Gram norm over time.
"""
