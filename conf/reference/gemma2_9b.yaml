source: google/gemma-2-9b
