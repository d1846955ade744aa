# @package _global_
# AdamW, a cosine schedule and a Llama with tied embeddings: the defaults, at each size's own rate.
