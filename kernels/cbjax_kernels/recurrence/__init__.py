"""The gated delta rule: linear attention that keeps a state of fixed size for each sequence."""
