"""`geoalloc VERB` is `python -m geoalloc.VERB`."""

import sys

from geoalloc.logs import outlive_readers

VERBS = {
    "train": "Train one rule, size and seed; with -m, a sweep of them.",
    "search": "Find the best FFN shape, and confirm it on fresh seeds.",
    "prepare": "Fetch and build all that a run or an experiment needs, so that it runs offline.",
    "measure": "Measure a reference model's work profile.",
    "allocate": "Show a rule's widths without training.",
    "diagnose": "Test the method's assumptions on a reference model.",
    "calibrate": "Fit each layer's error-width curve, and test a rule's widths without training.",
    "status": "Show what is done, running or failed, the time left, and the disk used.",
    "evaluate": "Score finished runs on other text, on tasks or for speed.",
    "report": "Compare the finished runs, seed by seed.",
    "export": "Write a run's model for transformers or llama.cpp.",
    "bench": "Time the training step on this machine, and check it.",
}


def main() -> None:
    outlive_readers()
    verb = sys.argv[1] if len(sys.argv) > 1 else "--help"
    if verb in ("-h", "--help"):
        print("usage: geoalloc VERB [KEY=VALUE ...]\n")
        for name, about in VERBS.items():
            print(f"  {name:<11}{about}")
        print("\n`geoalloc VERB --help` lists the settings.")
    elif verb in VERBS:
        from geoalloc.cli.command import run_verb

        run_verb(verb, sys.argv[2:])
    else:
        sys.exit(f"Error: Unknown verb {verb!r}. Choose from {', '.join(VERBS)}.")


if __name__ == "__main__":
    main()
