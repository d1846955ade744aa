kind: hub
path: HuggingFaceFW/fineweb-edu
subset: sample-10BT
