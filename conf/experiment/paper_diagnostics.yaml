# @package _global_
# The paper's Figures 1 and 2, for diagnose or measure. The smallest models come first.
experiment: paper_diagnostics
hydra:
  sweeper:
    params:
      reference: gemma3_1b,llama3_2_1b,gemma2_2b,llama3_2_3b,mistral_7b,llama3_1_8b,gemma2_9b
      diagnose.sequences: 64  # the default suits a CPU, and leaves λ noisy
