"""An exam for the verdicts: known faults in others' models, asked about through each interface."""
