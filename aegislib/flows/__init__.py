"""From flow files to one labelled, time-ordered dataset, and the features that detectors see."""
