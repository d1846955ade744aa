"""From a corpus to batches.

`sources` turns the settings into a `Source`: local `files`, or a dataset that is `streaming`.
`readers` give its records, and `documents` puts each on the training, validation or probe side.
`text` stores the held-out sides, and `tokens` the tokenizer and the `shards` of ids. A `corpus`
serves those ids, or the user's own `token_files`, as batches in the `order` of a seed.
"""
