"""A minimal Llama and its engine."""
