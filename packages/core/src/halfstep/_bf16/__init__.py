"""Updates for weights that are kept in bf16: computed in fp32, and rounded stochastically."""
