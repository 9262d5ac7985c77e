"""Ask/tell optimizers, batched over independent runs. Nothing here knows about security."""
