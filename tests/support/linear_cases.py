"""The counts of tokens, and the layouts of activations, that every product must take."""

# One token, a few, and a prompt: every target changes kernel between them.
TOKEN_COUNTS = [1, 3, 19]
VIEWS = {
    "batch_of_single_tokens": lambda make: make(3, 1, 96),
    "batch_of_sequences": lambda make: make(2, 5, 96),
    "vector": lambda make: make(96),
    "transposed": lambda make: make(96, 3).T,
    "swapped_batch": lambda make: make(5, 2, 96).transpose(0, 1),
    "last_token_of_each": lambda make: make(3, 4, 96)[:, -1:],
    "sliced_batch": lambda make: make(2, 7, 96)[:, 1:6],
    "every_other_token": lambda make: make(20, 96)[::2],
    "every_other_column": lambda make: make(3, 192)[:, ::2],
    "odd_row_stride": lambda make: make(3, 99)[:, :96],
    "odd_storage_offset": lambda make: make(97)[1:],
    "broadcast": lambda make: make(1, 96).expand(3, 96),
}
