"""What the Triton back ends of all the ops share.

In kernels, a parameter in capitals is fixed at compile time. Every offset into a tensor is computed
in 64 bits, and all arithmetic is in fp32.
"""
