"""Hooks that find, read and perturb the FFNs of any torch language model.

In each block, H is the output and Z is the output with the FFN at zero.

    sites        finds the FFNs: by a known layout (layouts), or by experiment (discovery)
    capture      reads Z and H on one sequence
    survey       turns them into a profile
    sensitivity  lowers an FFN's rank, for `diagnose`
    narrowing    removes an FFN's neurons, for `calibrate`
"""
