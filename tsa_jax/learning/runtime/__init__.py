"""The data of a fit of pairs: validation, the held-out split, batches and noise levels."""
