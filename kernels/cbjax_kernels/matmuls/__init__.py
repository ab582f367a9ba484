"""The product of activations with a weight, which may be packed."""
